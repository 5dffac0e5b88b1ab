"""Finds the weights that a module's forward computes with itself, as in `self.proj.weight @ x`, by reading its source.

Such a child cannot be MXFP4. Running the model would show it too, but `convert` has no input to run it on.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

WEIGHTS = ("weight", "gate_up_proj", "down_proj")
HARMLESS = ("device", "dtype", "is_cuda")  # A packed weight answers these as a float one would.
ANY_PART, ANY_MODULE = r"[^.]+", r".*"


class Read(NamedTuple):
    pattern: str  # of "self." and the weight's name
    flags: frozenset[str]  # The attributes that must be on for this line to run.


def weights_read(module: nn.Module) -> re.Pattern[str] | None:
    """What "self." and the name of a weight match, if the module reads that weight during inference."""

    def is_off(flag: str) -> bool:
        return flag == "training" or getattr(module, flag, None) is False

    kind: type = type(module)
    patterns = [read.pattern for read in reads_of(kind) if not any(map(is_off, read.flags))]
    return re.compile("|".join(patterns)) if patterns else None


@functools.cache
def reads_of(kind: type) -> set[Read]:
    """Those of `forward`, of the methods that it leads to, and of the functions that they hand a child to."""
    reads, seen = set(), set()

    def follow(function: Any, arguments: dict[str, str], outer: frozenset[str], callers: list[Any]) -> None:
        call = function, outer, *arguments.items()
        if call in seen or function in callers or (tree := source_of(function)) is None:
            return
        seen.add(call)
        aliases = aliases_in(tree, arguments)
        for node, flags in uses_in(tree, outer):
            if isinstance(node, ast.Call):
                for callee, given in callees(kind, function, node, aliases):
                    follow(callee, given, flags, [*callers, function])
            elif own_attribute(node):
                for method in methods(kind, node.attr):
                    follow(method, {"self": "self"}, flags, [*callers, function])
            elif node.attr in WEIGHTS and pattern_of(node.value, aliases) != ANY_MODULE:
                reads.add(Read(pattern_of(node, aliases), flags))

    for forward in methods(kind, "forward"):
        follow(forward, {"self": "self"}, frozenset(), [])
    return reads


def methods(kind: type, name: str) -> list[Any]:
    """Every definition, since one may call the next through super()."""
    found = (vars(base).get(name) for base in kind.__mro__)
    return list(filter(inspect.isfunction, (each.fget if isinstance(each, property) else each for each in found)))


def callees(kind: type, caller: Any, call: ast.Call, aliases: dict[str, str]) -> Iterator[tuple[Any, dict[str, str]]]:
    """The functions that a call may reach with a part of the module, and which parameters then hold such a part."""
    values = [pattern_of(value, aliases) for value in call.args]
    keywords = {keyword.arg: pattern_of(keyword.value, aliases) for keyword in call.keywords if keyword.arg}
    if not any(value.startswith("self") for value in (*values, *keywords.values())):
        return
    if name := own_attribute(call.func):
        functions, values = methods(kind, name), ["self", *values]
    else:
        functions = [inspect.unwrap(caller).__globals__.get(getattr(call.func, "id", None))]
    for function in filter(inspect.isfunction, functions):
        yield function, dict(zip(inspect.signature(function).parameters, values, strict=False)) | keywords


@functools.cache
def source_of(function: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):  # It is not on disk, or a string in it has a line that is not indented.
        return None


def own_attribute(node: ast.AST) -> str:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return ""


def aliases_in(function: ast.AST, arguments: dict[str, str]) -> dict[str, str]:
    """The pattern of each variable that is set to a child, or that loops over children."""
    aliases = dict(arguments)
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(name)], value):
                aliases.setdefault(name, pattern_of(value, aliases))
            case ast.For(ast.Name(name), children) | ast.comprehension(ast.Name(name), children):
                aliases.setdefault(name, child_of(pattern_of(children, aliases)))
    return aliases


def child_of(pattern: str) -> str:
    return pattern if pattern == ANY_MODULE else rf"{pattern}\.{ANY_PART}"


def pattern_of(node: ast.AST, aliases: dict[str, str]) -> str:
    match node:
        case ast.Name(name):
            return aliases.get(name, ANY_MODULE)
        case ast.Attribute(owner, name):
            return rf"{pattern_of(owner, aliases)}\.{name}"
        case ast.Subscript(owner):
            return child_of(pattern_of(owner, aliases))
    return ANY_MODULE


def uses_in(node: ast.AST, flags: frozenset[str]) -> Iterator[tuple[ast.Attribute | ast.Call, frozenset[str]]]:
    """Each call, and each attribute whose value is used, with the flags that an `if` above it asks for."""
    guarded: list[ast.stmt] = []
    terms: list[ast.expr] = []
    match node:
        case ast.Call(ast.Name("isinstance" | "hasattr")):
            return
        case ast.Attribute(_, name) if name in HARMLESS:
            return
        case ast.Attribute() | ast.Call():
            yield node, flags
        case ast.If(test, guarded):
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    for child in ast.iter_child_nodes(node):
        yield from uses_in(child, flags.union(filter(None, map(own_attribute, terms))) if child in guarded else flags)
