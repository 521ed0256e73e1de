import jax

from bilevel_jax.execution import compute

SCRIPT = """
import pathlib, sys, jax
from bilevel_jax.execution.compilation import enable_compilation_cache

enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def count_cache_hits():
    events.clear()
    jax.clear_caches()
    assert jax.jit(lambda x: 2 * x)(3).item() == 6
    return events.count("/jax/compilation_cache/cache_hits")

counts = [count_cache_hits()]
for size in (100, 0):
    (entry,) = pathlib.Path(sys.argv[1]).rglob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:size])
    counts += [count_cache_hits(), count_cache_hits()]
print(counts)
"""


def test_a_truncated_cache_entry_is_replaced(start_python, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    output = start_python("-c", SCRIPT, tmp_path).communicate()[0]
    assert output.strip() == "[0, 0, 1, 0, 1]"


def test_xla_knows_the_options_for_a_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        options = compute.get_compiler_options()
    assert options and jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    assert not compute.get_compiler_options()
