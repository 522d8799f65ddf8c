"""A framework's private APIs may change in any release, so each framework has one file that uses them."""

import ast
import re
from pathlib import Path

import pytest

import tensorweld

PRIVATE_MODULE = re.compile(
    r"(torch|jax|jaxlib|tensorflow)(\.\w+)*\._[^_]|torch\.fx\.experimental|tensorflow\.(python|compiler|core)"
)


def private_uses(text):
    """Imports of a framework's private modules, and private attributes of anything but `self` and ATen."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_MODULE.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and re.match("_(?!_|replace$|asdict$|fields$)", node.attr):
            if not re.search(r"\b(self|aten)$", ast.unparse(node.value)):
                yield node.attr
        elif isinstance(node, ast.Call) and re.search("attr(getter)?$|methodcaller$", ast.unparse(node.func)):
            names = (x.value for x in node.args if isinstance(x, ast.Constant) and isinstance(x.value, str))
            yield from (name for name in names if re.match("_[^_]", name))


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_a_frameworks_private_apis_are_all_in_one_file(framework):
    package = Path(tensorweld.__file__).parent
    files = {path.relative_to(package).as_posix(): path for path in (package / framework).rglob("*.py")}
    found = {name: uses for name, path in files.items() if (uses := list(private_uses(path.read_text())))}
    assert found.pop(f"{framework}/private.py")
    assert found == {}
