"""Builds a Python function from a rewritten syntax tree, inside the decorators that its original has."""

import ast
import functools
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from ..structure.syntax import code_named, syntax_of

RUN = "_fused_run"  # the keyword by which a rewritten function takes the `Run`

# The decorators of transformers' modules that, in evaluation mode and without hooks, pass all arguments and the result
# on without touching a tensor. Each is the package and the name of its wrapper.
_TRANSPARENT_DECORATORS = {
    ("transformers", "GradientCheckpointingLayer.__init_subclass__.<locals>.forward_with_checkpointing"),
    ("transformers", "deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func"),
    ("transformers", "force_accelerate_hooks.<locals>.decorator.<locals>.wrapped"),
    ("kernels", "use_kernelized_func.<locals>.decorator.<locals>.new_forward"),
}


def _cell_of_wrapped(function: Any) -> CellType | None:
    """Returns the cell in which a transparent decorator's wrapper holds the function that it calls."""
    if isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if (package, function.__code__.co_qualname) in _TRANSPARENT_DECORATORS:
            return next(
                (cell for cell in function.__closure__ or () if cell.cell_contents is function.__wrapped__), None
            )
    return None


def unwrapped(function: Any) -> Any:
    """Returns the function inside any transparent decorators."""
    return unwrapped(cell.cell_contents) if (cell := _cell_of_wrapped(function)) else function


def function_in_kernels_module(item: Any) -> Any:
    """Returns the function that the `kernels` package has wrapped in this module, or None for anything else."""
    forward = getattr(type(item), "forward", None)
    if not isinstance(forward, FunctionType) or not forward.__globals__.get("__name__", "").startswith("kernels."):
        return None
    is_wrapper = forward.__code__.co_qualname == "_create_func_module.<locals>.Func.forward"
    return inspect.getclosurevars(forward).nonlocals.get("func") if is_wrapper else None


def can_be_rewritten(function: Any) -> bool:
    """Whether its variables are seen only by its own statements, and its names mean the same outside its class."""
    definition = syntax_of(function := unwrapped(function))
    if definition is None or inspect.isgeneratorfunction(function):
        return False
    names = {*function.__code__.co_names, *function.__code__.co_varnames}
    is_mangled = any("__" in name[1:] and not name.endswith("__") for name in names)
    declares = any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(definition))
    return not (is_mangled or declares or names & {"locals", "vars", "eval", "exec", RUN})


@functools.lru_cache(1024)
def _shared(code: CodeType, file_name: str) -> CodeType:
    """Returns the first of equal code objects. The compiler tells them apart, and would compile each block again."""
    return code


def _compiled(definition: ast.FunctionDef, original: CodeType) -> CodeType:
    definition.name, definition.decorator_list, definition.returns = "forward", [], None
    definition.args.kwonlyargs.append(ast.arg(RUN))
    definition.args.kw_defaults.append(None)
    outer = ast.parse(f"def outer({', '.join(original.co_freevars)}): pass")  # so that those stay free variables
    outer.body[0].body = [definition]  # type: ignore[attr-defined]
    code = code_named("forward", ast.fix_missing_locations(outer), original.co_filename)
    return _shared(code, original.co_filename)


def rebuilt(original: FunctionType, definition: ast.FunctionDef) -> FunctionType:
    """Returns a function with this definition, and with the original's decorators, globals, closure and defaults."""
    code, cells = original.__code__, dict(zip(original.__code__.co_freevars, original.__closure__ or ()))
    if wrapped := _cell_of_wrapped(original):
        inner = CellType(rebuilt(wrapped.cell_contents, definition))
        cells = {name: inner if cell is wrapped else cell for name, cell in cells.items()}
    else:
        code = _compiled(definition, code)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function
