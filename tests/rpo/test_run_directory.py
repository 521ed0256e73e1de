import pytest

import rpo
from rpo.run_directory import RunDirectory


@pytest.mark.parametrize("name", ["config.json", "cache_scopes.json"])
@pytest.mark.parametrize(
    "content", ["[" * 100_000, "[" * 200 + "]" * 200, "[1]", "{"], ids=range(4)
)
def test_corrupt_file_is_named(serve, doubling, build_model, tmp_path, name, content):
    llm = serve(build_model()).llm()
    rpo.evaluate(doubling, llm, out=tmp_path / "run", quiet=True)
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(rpo.RpoError, match=f"{name} is corrupt"):
        rpo.evaluate(doubling, llm, out=tmp_path / "run", quiet=True)


def test_failed_write_names_its_file(tmp_path):
    (tmp_path / "episodes.jsonl").mkdir()
    for write in RunDirectory(tmp_path).append_record, RunDirectory(tmp_path).write_file:
        with pytest.raises(rpo.RpoError, match=r"Can't write .*episodes\.jsonl"):
            write("episodes.jsonl", {})


def test_locked_run_is_not_resumed_by_default(tmp_path):
    first, second = (RunDirectory(None, prefix=f"{tmp_path}/run") for _ in range(2))
    with first.open_run({"models": {}}), second.open_run({"models": {}}):
        assert (first.path.name, second.path.name) == ("run-1", "run-2")
