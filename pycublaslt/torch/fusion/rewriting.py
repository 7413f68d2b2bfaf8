"""Walks through a block's forward pass, along all its branches, and rewrites the calls that can be fused.

The rewritten code is the block's own, on the real modules, so it reads every attribute and takes every branch as it
did. Only calls of norms, layers and MLPs, additions of their results and calls that lead to them go through a `Run`.
The walk notes for each such call what may use its result, and whether a tensor may have been written before that.
Reading an attribute, indexing and arithmetic are taken not to write. Any other call or statement may.
"""

import ast
import contextlib
import copy
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..names import inside
from ..structure.interpreter import Interpreter, NotUnderstoodError, Place
from .functions import RUN, can_be_rewritten, rebuilt, unwrapped
from .recognition import returns_its_input
from .values import EVALUATING, FALSE, OMITTED, Items, ModuleCall, Reshaped, Site, State, Sum, Use, Values, unknown

_METADATA = {"shape", "dtype", "device", "ndim"}
_METHOD_USES = dict.fromkeys(("view", "reshape"), Use.RESHAPE)
_METHOD_USES |= dict.fromkeys(("transpose", "permute", "split", "chunk"), Use.REARRANGEMENT)
_METHOD_USES |= dict.fromkeys(("contiguous", "flatten", "unflatten", "squeeze", "unsqueeze", "to", "clone"), Use.OTHER)
_METHOD_USES |= dict.fromkeys(("get", "get_seq_length"), Use.OTHER)
_READING_BUILTINS = (isinstance, hasattr, len)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp)
_READING_EXPRESSIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Slice, ast.Starred, ast.List, ast.Tuple)
_DROPOUT = F.dropout
_RETURNS_MORE = "output_attentions"  # with this argument a block runs unfused, and may return its layers' results
_DEEPEST = 8  # calls within calls


def _of_run(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RUN, ast.Load()), name, ast.Load()), list(args), [])


def _names_in(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))


def _writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, name)):
            return name.endswith("_") and not name.endswith("__")
        case ast.Subscript(_, index, ast.Store()):
            return not (isinstance(index, ast.Constant) and isinstance(index.value, str))
    return isinstance(node, ast.AugAssign) and not isinstance(node.value, ast.Tuple)


def _holds_a_site(values: Values) -> bool:
    return any(isinstance(value, Site) for value in values)


class _DeadEndError(Exception):
    """The code would raise at this point, so nothing after it can run."""


class Rewriter:
    """Rewrites the code of one block. `units` are the paths of its norms, layers, MLPs and MoEs among its `modules`.

    Those in `pairs` return a tuple of two items, of which the first is their result.
    """

    def __init__(self, modules: Mapping[str, nn.Module], units: Collection[str], pairs: Collection[str]) -> None:
        self.modules, self.units, self.pairs, self.interpreter = modules, units, pairs, Interpreter(modules)
        self.module_calls: dict[ast.expr, ModuleCall] = {}
        self.sites: list[Site] = []
        self.functions: list[FunctionType] = []
        self.relied_on: set[str] = set()  # the paths of the modules whose class and hooks matter
        self.state, self.depth = State({}), 0
        self.writes_in_place = False  # whether the code may overwrite a tensor that a backward pass would need

    def rewrite_block(self, forward: Any) -> FunctionType | None:
        """Returns the rewritten forward pass, or None if its source cannot be had or rewritten."""
        if not can_be_rewritten(forward):
            return None
        index, result = self.rewrite(forward, [frozenset({Place("")})], {}, is_block=True)
        self.state.use(result, Use.OTHER)
        return self.functions[index]

    def rewrite(
        self, function: FunctionType, args: list[Values], keywords: dict[str, Values], is_block: bool = False
    ) -> tuple[int, Values]:
        """Walks through one call. Returns the rewritten function's index, and what it may return."""
        definition = copy.deepcopy(self.interpreter.definition_of(inner := unwrapped(function)))
        parameters, outer, keywords = definition.args, self.state.variables, dict(keywords)
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        given = dict(zip(positional, args))
        self.writes_in_place |= any(map(_writes_in_place, ast.walk(definition)))
        for each in (*parameters.args, *parameters.kwonlyargs):
            given.setdefault(each.arg, keywords.pop(each.arg, unknown() if is_block else OMITTED))
        for values in (*args[len(positional) :], *keywords.values()):
            self.state.use(values, Use.OTHER)
        if is_block and _RETURNS_MORE in given:
            given[_RETURNS_MORE] = FALSE
        self.state.variables, self.depth = {}, self.depth + 1
        walk = _Walk(self, inner, definition)
        for name, values in given.items():
            walk.assign(ast.Name(name, ast.Store()), values)
        if walk.statements(definition.body):
            walk.returns.append((unknown(), self.state))
        self.state = State.merged([state for _, state in walk.returns] or [self.state])
        self.state.variables, self.depth = outer, self.depth - 1
        if is_block and _RETURNS_MORE in given:
            definition.body[:0] = ast.parse(f"if {_RETURNS_MORE}: return NotImplemented").body
        self.functions.append(rebuilt(function, definition))
        return len(self.functions) - 1, frozenset().union(*(values for values, _ in walk.returns))

    def may_write(self) -> None:
        """Notes that any tensor may be written at this point."""
        self.state.fresh, self.state.stale = frozenset(), frozenset(self.sites)

    def leads_to_units(self, path: str) -> bool:
        return any(f"{unit}.".startswith(f"{path}.") for unit in self.units)


class _Walk:
    """The walk through one function. Each method for an expression returns its new form and its values."""

    def __init__(self, rewriter: Rewriter, function: FunctionType, definition: ast.FunctionDef) -> None:
        self._rewriter, self._function = rewriter, function
        self.returns: list[tuple[Values, State]] = []
        scopes = [node for statement in definition.body for node in ast.walk(statement) if isinstance(node, _SCOPES)]
        self._captured = {name for scope in scopes for name in _names_in(scope)}  # other code may read them any time
        names = (each for each in ast.walk(definition) if isinstance(each, ast.Name))
        self._read = {each.id for each in names if isinstance(each.ctx, ast.Load)}

    @property
    def _state(self) -> State:
        return self._rewriter.state

    def statements(self, body: list[ast.stmt]) -> bool:
        """Rewrites them in place. Returns whether the code after them can be reached."""
        try:
            return all(self._statement(statement) for statement in body)
        except _DeadEndError:
            return False

    def _statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets, value):
                statement.value, values = self._expression(value)
                for target in targets:
                    self.assign(target, values)
                if call := self._rewriter.module_calls.get(statement.value):
                    call.drops_second_result = all(map(self._drops_second_item, targets))
            case ast.Expr(value):
                statement.value = self._used(value)
            case ast.Return(value) if value:
                statement.value, values = self._expression(value)
                self.returns.append((values, self._state.copy()))
                return False
            case ast.If(test, body, otherwise):
                branches = {True: [body], False: [otherwise], None: [body, otherwise]}[self._outcome_of(test)]
                statement.test = self._used(test)
                start, ends = self._state, []
                for branch in branches:
                    self._rewriter.state = start.copy()
                    if self.statements(branch):
                        ends.append(self._state)
                self._rewriter.state = State.merged(ends or [start])
                return bool(ends)
            case _:
                self._skip(statement)
                if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                    self.returns.append((unknown(), self._state.copy()))
                return not isinstance(statement, ast.Raise | ast.Return)
        return True

    def _drops_second_item(self, target: ast.expr) -> bool:
        match target:
            case ast.Tuple([ast.Name(), ast.Name(name)]):
                return name not in self._read
        return False

    def _is_false(self, values: Values | None) -> bool:
        if values == EVALUATING:
            self._rewriter.interpreter.reads.assume_evaluation()
        return values in (FALSE, EVALUATING)

    def _outcome_of(self, test: ast.expr) -> bool | None:
        """Returns the value that a condition surely has in a fused block, or None if it may have either."""
        match test:
            case ast.Name(name) if self._is_false(self._state.variables.get(name)):
                return False
            case ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]):
                values = self._state.variables.get(name) or unknown()
                return True if all(isinstance(each, Site | Sum) for each in values) else None
        return None

    def assign(self, target: ast.expr, values: Values) -> None:
        match target:
            case ast.Name(name):
                if name in self._captured:
                    self._state.use(values, Use.OTHER)
                self._state.variables[name] = values
            case ast.Tuple(targets) if not any(isinstance(each, ast.Starred) for each in targets):
                for index, each in enumerate(targets):
                    self.assign(each, self._state.item(values, index, len(targets)))
            case _:
                self._state.use(values, Use.OTHER)
                self._skip(target)

    def _skip(self, node: ast.AST) -> None:
        """Leaves code as it is. It may use or assign any variable that it names, and write to any tensor."""
        for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
            self._state.use(values := self._state.variables.get(name.id, frozenset()), Use.OTHER)
            if not isinstance(name.ctx, ast.Load):
                self._state.variables[name.id] = values | unknown()
        self._rewriter.may_write()

    def _used(self, node: ast.expr, use: Use = Use.OTHER) -> ast.expr:
        node, values = self._expression(node)
        self._state.use(values, use)
        return node

    def _expression(self, node: ast.expr) -> tuple[ast.expr, Values]:
        match node:
            case ast.Constant():
                pass
            case ast.Name(name):
                return node, self._state.variables.get(name) or unknown()
            case ast.Attribute(owner, name):
                node.value, owners = self._expression(owner)
                return node, self._attribute(owners, name)
            case ast.Call():
                call, values = self._call(node)
                return ast.copy_location(call, node), values
            case ast.Tuple(items) if not any(isinstance(each, ast.Starred) for each in items):
                walked = [self._expression(each) for each in items]
                node.elts = [each for each, _ in walked]
                return node, frozenset({Items(tuple(values for _, values in walked))})
            case ast.Subscript(container, ast.Constant(int(index))):
                node.value, containers = self._expression(container)
                return node, self._state.item(containers, index)
            case ast.BinOp(left, ast.Add(), right):
                (node.left, lefts), (node.right, rights) = self._expression(left), self._expression(right)
                self._state.use(lefts, Use.ADDITION), self._state.use(rights, Use.ADDITION)  # type: ignore[func-returns-value]
                if _holds_a_site(lefts | rights):
                    return ast.copy_location(_of_run("add", node.left, node.right), node), frozenset({Sum()})
            case ast.IfExp():
                return node, self._choice(node)
            case ast.BoolOp(_, operands) if not any(isinstance(each, ast.Call) for each in ast.walk(node)):
                node.values = [self._used(each) for each in operands]
            case _ if isinstance(node, _READING_EXPRESSIONS) and len(getattr(node, "ops", "1")) == 1:
                for name, part in ast.iter_fields(node):
                    if isinstance(part, ast.expr):
                        setattr(node, name, self._used(part))
                    elif isinstance(part, list) and name != "ops":
                        setattr(node, name, [self._used(each) for each in part])
            case _:
                self._skip(node)
        return node, unknown()

    def _choice(self, node: ast.IfExp) -> Values:
        node.test = self._used(node.test)
        start, ends, values = self._state, [], frozenset[object]()
        for name in ("body", "orelse"):
            self._rewriter.state = start.copy()
            with contextlib.suppress(_DeadEndError):
                branch, found = self._expression(getattr(node, name))
                setattr(node, name, branch)
                ends.append(self._state)
                values |= found
        self._rewriter.state = State.merged(ends or [start])
        return values or unknown()

    def _module_in(self, values: Values) -> str | None:
        """Returns the path of the module that an expression surely is."""
        only = next(iter(values)) if len(values) == 1 else None
        return only.path if isinstance(only, Place) else None

    def _attribute(self, owners: Values, name: str) -> Values:
        if (path := self._module_in(owners)) is None:
            if name not in _METADATA:
                self._state.use(owners, Use.OTHER)
            return unknown()
        if name == "training":
            self._rewriter.relied_on.add(path)
            return EVALUATING
        module, child = self._rewriter.modules[path], inside(path, name)
        is_child = child in self._rewriter.modules and not hasattr(type(module), name) and name not in vars(module)
        return frozenset({Place(child)}) if is_child else unknown()

    def _global(self, node: ast.expr, interpreter: Interpreter) -> Any:
        """Returns what a name such as `nn.functional.dropout` refers to, or None if it is no global's."""
        code = self._function.__code__
        try:
            if isinstance(node, ast.Name) and node.id not in (*code.co_varnames, *code.co_cellvars):
                return interpreter.global_named(self._function, node.id)
            if isinstance(node, ast.Attribute) and isinstance(
                owner := self._global(node.value, interpreter), ModuleType
            ):
                return interpreter.attribute(owner, node.attr)
        except (NotUnderstoodError, KeyError, ValueError):
            pass
        return None

    def _arguments(self, call: ast.Call) -> tuple[list[Values], dict[str, Values]]:
        """Walks through a call's arguments. Returns those whose parameter can be told, by position and by name."""
        args, keywords, follows_star = [], {}, False
        for index, each in enumerate(call.args):
            if follows_star := follows_star or isinstance(each, ast.Starred):
                call.args[index] = self._used(each)
            else:
                call.args[index], values = self._expression(each)
                args.append(values)
        for keyword in call.keywords:
            if keyword.arg is None or follows_star:
                keyword.value = self._used(keyword.value)
            else:
                keyword.value, keywords[keyword.arg] = self._expression(keyword.value)
        return args, keywords

    def _call(self, call: ast.Call) -> tuple[ast.expr, Values]:
        rewriter, owners, callees = self._rewriter, unknown(), unknown()
        if isinstance(call.func, ast.Attribute):
            call.func.value, owners = self._expression(call.func.value)
            if (owner := self._module_in(owners)) is not None:
                self._check_exists(owner, call.func.attr)
                callees = self._attribute(owners, call.func.attr)
        else:
            call.func, callees = self._expression(call.func)
            self._state.use(callees, Use.OTHER)
        args, keywords = self._arguments(call)
        if (path := self._module_in(callees)) is not None:
            walked = self._module_call(call, path, args, keywords)
        elif (owner := self._module_in(owners)) is not None:
            walked = self._module_method_call(call, owner, args, keywords)
        else:
            walked = self._function_call(call, args, keywords) or self._method_call(call, owners, args, keywords)
        if walked is None:
            self._use_all([owners, *args], keywords, Use.OTHER)
            rewriter.may_write()
        return walked or (call, unknown())

    def _check_exists(self, path: str, name: str) -> None:
        """Ends the branch that calls a submodule which this model does not have, for as long as it has none."""
        module, reads = self._rewriter.modules[path], self._rewriter.interpreter.reads
        if not hasattr(type(module), name) and getattr(module, name, None) is None:
            reads.add(reads.of_modules, path, name, *[None] if hasattr(module, name) else [])
            raise _DeadEndError

    def _use_all(self, args: list[Values], keywords: dict[str, Values], use: Use) -> None:
        for values in (*args, *keywords.values()):
            self._state.use(values, use)

    def _module_call(
        self, call: ast.Call, path: str, args: list[Values], keywords: dict[str, Values]
    ) -> tuple[ast.expr, Values] | None:
        rewriter = self._rewriter
        takes_one = len(args) == len(call.args) == 1 and not call.keywords
        if path in rewriter.units:
            if not takes_one:
                return None
            site = Site(path, args[0], self._state.fresh)
            self._state.use(args[0], site)
            self._state.fresh |= {site}
            rewriter.sites.append(site)
            result = Items((frozenset({site}), unknown())) if path in rewriter.pairs else site
            walked = _of_run("take", ast.Constant(len(rewriter.sites) - 1), call.args[0]), frozenset({result})
        elif takes_one and returns_its_input(rewriter.modules, path, rewriter.interpreter.reads):
            walked = call.args[0], args[0]  # type: ignore[assignment]
        elif type(rewriter.modules[path]) is nn.LayerNorm:  # which writes to nothing
            self._use_all(args, keywords, Use.OTHER)
            walked = call, unknown()  # type: ignore[assignment]
        elif rewriter.leads_to_units(path):
            try:
                forward = rewriter.interpreter.forward_of(Place(path))
            except NotUnderstoodError:
                return None
            rewriter.relied_on.add(path)
            earlier = len(rewriter.sites)
            if inlined := self._inlined(call, forward, call.func, args, keywords):
                sites = range(earlier, len(rewriter.sites))
                rewriter.module_calls[call] = ModuleCall(path, len(rewriter.functions) - 1, sites, inlined[1])
            return inlined
        else:
            return None
        rewriter.relied_on.add(path)
        return walked

    def _module_method_call(
        self, call: ast.Call, path: str, args: list[Values], keywords: dict[str, Values]
    ) -> tuple[ast.expr, Values] | None:
        assert isinstance(call.func, ast.Attribute)
        rewriter, module = self._rewriter, self._rewriter.modules[path]
        method = inspect.getattr_static(module, call.func.attr, None)
        if not isinstance(method, FunctionType) or call.func.attr in vars(module) or path in rewriter.units:
            return None
        if not any(rewriter.leads_to_units(inside(path, name)) for name in unwrapped(method).__code__.co_names):
            return None
        rewriter.relied_on.add(path)
        bound = rewriter.interpreter.attribute(Place(path), call.func.attr)
        return self._inlined(call, bound, call.func.value, args, keywords)

    def _function_call(
        self, call: ast.Call, args: list[Values], keywords: dict[str, Values]
    ) -> tuple[ast.expr, Values] | None:
        interpreter = Interpreter({})
        callee, walked = self._global(call.func, interpreter), None
        if callee is _DROPOUT and args and any(map(self._is_false, (keywords.get("training"), *args[2:3]))):
            others = [*call.args[1:], *(each.value for each in call.keywords)]
            if all(isinstance(each, ast.Name | ast.Attribute | ast.Constant) for each in others):
                walked = call.args[0], args[0]
        elif any(callee is each for each in _READING_BUILTINS):
            self._use_all(args, keywords, Use.OTHER)
            walked = call, unknown()
        elif (
            isinstance(callee, FunctionType)
            and any(map(_holds_a_site, args))
            and not callee.__module__.startswith("torch.")
        ):
            walked = self._inlined(call, callee, None, args, keywords)
        if walked:
            self._rewriter.interpreter.reads.update(interpreter.reads)
        return walked

    def _method_call(
        self, call: ast.Call, owners: Values, args: list[Values], keywords: dict[str, Values]
    ) -> tuple[ast.expr, Values] | None:
        """Handles the methods of tensors, dicts and caches that only read."""
        if not isinstance(call.func, ast.Attribute) or call.func.attr not in (*_METHOD_USES, "size", "dim"):
            return None
        self._use_all(args, keywords, Use.OTHER)
        if (use := _METHOD_USES.get(call.func.attr)) is None:
            return call, unknown()
        self._state.use(owners, use)
        if use is not Use.RESHAPE or not _holds_a_site(owners):
            return call, unknown()
        views = frozenset(Reshaped(each) for each in owners if isinstance(each, Site)) | unknown()
        if call.keywords or len(owners) > 1:
            self._state.use(owners, Use.OTHER)
            return call, views
        return _of_run("reshaped", call.func.value, *call.args), views

    def _inlined(
        self, call: ast.Call, callee: Any, receiver: ast.expr | None, args: list[Values], keywords: dict[str, Values]
    ) -> tuple[ast.expr, Values] | None:
        """Walks into a function, or into a method that is bound to the module which `receiver` evaluates to."""
        is_bound = isinstance(callee, functools.partial)
        function = callee.func if is_bound else callee
        if self._rewriter.depth >= _DEEPEST or is_bound == (receiver is None) or not can_be_rewritten(function):
            return None
        own = [frozenset(callee.args)] if is_bound else []
        index, values = self._rewriter.rewrite(function, own + args, keywords)
        call.func = _of_run("function", ast.Constant(index))
        call.args[:0] = [receiver] if receiver else []
        call.keywords.append(ast.keyword(RUN, ast.Name(RUN, ast.Load())))
        return call, values
