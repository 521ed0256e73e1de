"""`.importlinter` checks the imports between modules. This checks one name, which it cannot."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "bilevel_jax"
LOWER_LAYERS = "algorithms", "collectors", "policies", "reasoners", "execution", "models"


def uses_config(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = {node.name for node in nodes if isinstance(node, ast.alias)}
    return "Config" in names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_nothing_below_the_builder_imports_the_whole_config():
    paths = [PACKAGE / "selection.py", PACKAGE / "types.py"]
    for layer in LOWER_LAYERS:
        paths += [PACKAGE / layer / "__init__.py", *(PACKAGE / layer).rglob("*.py")]
    assert uses_config(PACKAGE / "builder.py")
    assert not list(filter(uses_config, paths))
