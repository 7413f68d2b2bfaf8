"""Finds the syntax tree of a Python function."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def code_named(name: str, tree: ast.Module, filename: str) -> CodeType:
    """Compiles a module, and returns the code of its first function of that name."""
    return next(code for code in _nested(compile(tree, filename, "exec", dont_inherit=True)) if code.co_name == name)


@functools.lru_cache(16)
def _definitions(text: str) -> dict[CodeType, ast.FunctionDef]:
    """Returns the functions of a source file by the code that they compile to, with lambdas as definitions."""
    with warnings.catch_warnings(action="ignore"):  # Python has warned of them when it imported the file
        tree = ast.parse(text)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    named, lambdas = {}, {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            named[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
        elif isinstance(node, ast.Lambda):  # a line may have several, so they go by the place of their body
            place = node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset
            lambdas[place] = ast.copy_location(
                ast.FunctionDef("<lambda>", node.args, [ast.Return(node.body)], []), node
            )
    definitions = {}
    for code in _nested(compiled):
        if code.co_name == "<lambda>":
            found = [lambdas[place] for place in lambdas.keys() & code.co_positions()]
        else:
            found = [named[key]] if (key := (code.co_name, code.co_firstlineno)) in named else []
        if len(found) == 1:
            definitions[code] = found[0]
    return definitions


def syntax_of(function: object) -> ast.FunctionDef | None:
    """Returns a function's definition, which must not be changed.

    It is None unless there is a source file, and that file still compiles to the code that the function runs.
    """
    if not isinstance(function, FunctionType):
        return None
    text = "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))
    try:
        return _definitions(text).get(function.__code__)
    except SyntaxError:  # the file has been edited since it was imported
        return None
