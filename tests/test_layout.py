"""What keeps the tree easy to read and to upgrade, checked on its source."""

import ast
from pathlib import Path

import mgpu

ROOT = Path(mgpu.__file__).parent
TOP = {"__init__", "__main__", "model", "errors", "files", "units", "limits"}
PRIVATE = ("tensorflow.python.", "tensorflow.core.", "tensorflow.compiler.", "keras.src.", "tf.__internal__.")
NODES = [
    (path, node)
    for path in sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))
    for node in ast.walk(ast.parse((ROOT / path).read_text()))
]


def names(node):
    """The dotted names that a node imports or reads."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []


def users(prefixes):
    """The files that use a name with one of these starts."""
    return {str(path) for path, node in NODES for name in names(node) if f"{name}.".startswith(prefixes)}


def test_only_compat_uses_private_modules_of_tensorflow_and_keras():
    found = users(PRIVATE)
    assert "compat/tensorflow.py" in found
    assert {path for path in found if not path.startswith("compat/")} == set()


def test_the_product_does_not_use_unittest():
    assert users("unittest.") == set()


def test_every_public_class_has_a_docstring():
    classes = [(path, node) for path, node in NODES if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    assert [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_no_module_lies_loose_at_the_top():
    assert {path.stem for path in ROOT.glob("*.py")} == TOP
