"""Finds the weights that a module's forward computes with itself, as in `self.proj.weight @ x`, by reading its source.

Such a child cannot be MXFP4. Running the model would show it too, but `convert` has no input to run it on.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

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
    """Those of `forward`, and of the methods that it leads to."""
    reads, calls = set(), [("forward", frozenset[str]())]
    for name, outer in calls:
        for method in definitions(kind, name):
            aliases = aliases_in(method)
            for node, flags in attributes_in(method, outer):
                if own_attribute(node):
                    if not any(name == node.attr and earlier <= flags for name, earlier in calls):
                        calls.append((node.attr, flags))
                elif node.attr in WEIGHTS and pattern_of(node.value, aliases) != ANY_MODULE:
                    reads.add(Read(pattern_of(node, aliases), flags))
    return reads


def definitions(kind: type[nn.Module], name: str) -> Iterator[ast.AST]:
    for base in kind.__mro__:
        method = vars(base).get(name)
        if inspect.isfunction(method := method.fget if isinstance(method, property) else method):
            try:
                yield ast.parse(textwrap.dedent(inspect.getsource(method)))
            except (OSError, SyntaxError):  # Its source is not on disk, or has a line that is not indented.
                continue


def own_attribute(node: ast.AST) -> str:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return ""


def aliases_in(method: ast.AST) -> dict[str, str]:
    """The pattern of each variable that is set to a child, or that loops over children."""
    aliases = {"self": "self"}
    for node in ast.walk(method):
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


def attributes_in(node: ast.AST, flags: frozenset[str]) -> Iterator[tuple[ast.Attribute, frozenset[str]]]:
    """Each attribute whose value is used, with the flags that guard it, as in `if self.training and ...`."""
    guarded: list[ast.stmt] = []
    terms: list[ast.expr] = []
    match node:
        case ast.Call(ast.Name("isinstance" | "hasattr")):
            return
        case ast.Attribute(_, name) if name in HARMLESS:
            return
        case ast.Attribute():
            yield node, flags
        case ast.If(test, guarded):
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    for child in ast.iter_child_nodes(node):
        yield from attributes_in(
            child, flags.union(filter(None, map(own_attribute, terms))) if child in guarded else flags
        )
