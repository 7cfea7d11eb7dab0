"""What the package says of itself: its stubs and its docstrings."""

import ast
from pathlib import Path

import latentkv
from latentkv import _native


def public_names(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


def test_the_stub_declares_all_that_the_native_module_has():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text(encoding="utf-8"))
    definitions = [node for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert {node.name for node in definitions} | {"version"} == public_names(_native)
    for node in definitions:
        if isinstance(node, ast.ClassDef):
            methods = {method.name for method in node.body if isinstance(method, ast.FunctionDef)}
            assert methods == public_names(getattr(_native, node.name))


def test_every_public_name_has_a_docstring():
    assert [name for name in latentkv.__all__ if not getattr(latentkv, name).__doc__] == []
