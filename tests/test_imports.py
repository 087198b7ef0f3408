import ast
from pathlib import Path

import mgpu

ROOT = Path(mgpu.__file__).parent
LAYERS = [
    "errors",
    "compat",
    "units files limits run.loss_scale",
    "run.tensor_files worker.job comm recipe.settings recipe.syntax data.sources",
    "model run.traces worker.device_setup worker.heartbeat",
    "data layers recipe worker.failures",
    "run.checkpoints",
    "run engine",
    "inference plan",
    "frontends.python",
    "models cluster report",
    "frontends doctor",
    "worker cli",
    "__main__",
]
PLACES = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def part(module):
    """The longest start of a dotted name that has a place."""
    return max((name for name in PLACES if f"{module}.".startswith(f"mgpu.{name}.")), key=len)


def imports(node):
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "mgpu":
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_a_part_imports_only_from_those_below_it():
    pairs = {
        (part(".".join(path.relative_to(ROOT.parent).with_suffix("").parts)), part(imported))
        for path in ROOT.rglob("*.py")
        for imported in imports(ast.parse(path.read_text()))
    }
    assert ("engine", "comm") in pairs
    assert {(user, used) for user, used in pairs if user != used and PLACES[user] <= PLACES[used]} == set()
