"""Rewrites the generated part of submission.py: the definitions that custom_kernel needs, joined."""

import argparse
import ast
import builtins
import itertools
import re
import runpy
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

REPOSITORY = Path(__file__).resolve().parent.parent
PACKAGE = "mxfp4_mm"
ENTRY_MODULES = ("mxfp4_mm.leaderboard.configs", "mxfp4_mm.upload")
MARKER = "# Everything below is written by tools/bundle.py. Edit the files that it names, then run it again.\n"
# The kernels come in this order, each followed by its helpers.
KERNELS = ("shared_rows_gemm", "reduce_partials", "pipelined_gemm", "quantize_groups", "plain_gemm")
# The leaderboard's problem has 4-bit activations in bfloat16, one weight, no bias and no rotation: these never hold.
NEVER = (
    "problem.experts",
    "problem.activation_bits != 4",
    "problem.rotation",
    "bias is not None",
    "problem.has_bias or problem.dtype != torch.bfloat16",
    "x.dtype == tl.float16",
    "x.dtype != out.dtype.element_ty",
)
# What a plan has only to check its options. The upload's plans are fixed, and the package's tests check those.
CHECKS = ("__post_init__", "require", "require_stages", "widths", "depths")
# The upload does without this large kernel unless configs.py pins it.
PIPELINED = f"from {PACKAGE}.backends.gfx950.pipelined import PipelinedPlan\n"

Import = ast.Import | ast.ImportFrom


class BundleError(Exception):
    """The modules would not mean the same in one file."""


class Part:
    """One source file."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source, self.tree = name, source, ast.parse(source, name)
        self.summary = ast.get_docstring(self.tree) or ""
        imports = [node for node in self.tree.body if isinstance(node, Import)]
        self.needs = [node.module for node in imports if isinstance(node, ast.ImportFrom) and is_internal(node)]
        self.external = [node for node in imports if not is_internal(node)]
        self.statements = [node for node in self.tree.body[bool(self.summary) :] if not isinstance(node, Import)]
        for node in ast.walk(self.tree):
            if isinstance(node, Import) and is_internal(node) and not (node in imports and can_drop(node)):
                raise BundleError(f"{name}:{node.lineno}: write `from {PACKAGE}.module import name`, at the top level")

    def imported(self) -> Iterator[tuple[str, str]]:
        """Each name that comes from another library, and what it stands for."""
        for node in self.external:
            for alias in node.names:
                module = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                yield (
                    bound_name(alias),
                    module if alias.asname or isinstance(node, ast.ImportFrom) else bound_name(alias),
                )

    def text(self, statement: ast.stmt, documented: bool) -> str:
        """A statement, with the comments and blank lines above it."""
        place, lines = self.tree.body.index(statement), self.source.splitlines(keepends=True)
        start = (self.tree.body[place - 1].end_lineno or 0) if place else 0
        left_out = set() if documented else docstring_lines(statement, lines)
        kept = (lines[index] for index in range(start, statement.end_lineno or 0) if index not in left_out)
        text = "".join(line for line in kept if not line.startswith("# fmt: "))
        return text if documented else re.sub(r"^ *# .*\n|  # .*", "", text, flags=re.MULTILINE)

    def section(self, statements: Iterable[ast.stmt], documented: bool) -> str:
        """Under the file's name."""
        heading = [f"---- {self.name.removeprefix(PACKAGE + '/')}", *(self.summary * documented).splitlines()]
        body = "".join(self.text(statement, documented) for statement in statements)
        return "".join(f"# {line}\n" for line in heading if line) + "\n" + body.strip()


def docstring_lines(statement: ast.stmt, lines: list[str]) -> set[int]:
    """Their indices, with the blank line after each. A docstring that is a whole body stays."""
    indices = set[int]()
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) and node.body[1:]:
            end = node.body[0].end_lineno or 0
            indices.update(range(node.body[0].lineno - 1, end + (not lines[end].strip())))
    return indices


def dead_statements(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.ClassDef):
        yield from (member for member in node.body if set(defined_names(member)) & set(CHECKS))
    elif isinstance(node, ast.If) and not node.orelse:
        conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        if ast.unparse(cast(ast.BoolOp, node.test).values[0] if conjunction else node.test) in NEVER:
            yield node


def without_dead_code(source: str) -> str:
    """What only that code uses is then left out too."""
    lines, dead = enumerate(source.splitlines(keepends=True), start=1), set[int]()
    for node in itertools.chain(*map(dead_statements, ast.walk(ast.parse(source)))):
        dead.update(range(node.lineno - isinstance(node, ast.FunctionDef), (node.end_lineno or 0) + 1))
    return "".join(line for number, line in lines if number not in dead)


def without_annotations(source: str) -> str:
    """Type annotations are a tenth of the file. Triton needs only `constexpr`, and classes those of their fields."""
    lines = source.encode().splitlines(keepends=True)
    text, starts = b"".join(lines), [0, *itertools.accumulate(map(len, lines))]
    nodes, cuts = list(ast.walk(ast.parse(source))), []
    fields = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
    for node in nodes:
        note, sign = (node.returns, b" ->") if isinstance(node, ast.FunctionDef) else (None, b":")
        if isinstance(node, ast.arg) or (isinstance(node, ast.AnnAssign) and node.value and node not in fields):
            note = node.annotation
        if note and "constexpr" not in ast.unparse(note):
            first = text.rindex(sign, 0, starts[note.lineno - 1] + note.col_offset)
            cuts.append((first, starts[(note.end_lineno or 0) - 1] + (note.end_col_offset or 0)))
    for first, end in sorted(cuts, reverse=True):
        text = text[:first] + text[end:]
    return re.sub(r"^( *)(def \w+\()\n([^#()]*?),?\n *\):$", filled_signature, text.decode(), flags=re.MULTILINE)


def filled_signature(match: re.Match[str]) -> str:
    """Without their annotations, parameters need no line each."""
    indent, opening, parameters = match.groups()
    names = " ".join(name.strip().replace(" ", "\0") for name in re.sub(r",\s+", ",\n", parameters).splitlines())
    lines = textwrap.wrap(f"{opening}{names}):", 120, initial_indent=indent, subsequent_indent=indent + 8 * " ")
    return "\n".join(lines).replace("\0", " ")


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def is_wanted(node: ast.stmt, wanted: set[str]) -> bool:
    """A statement that defines nothing is there for its effect."""
    names = set(defined_names(node))
    return not names or bool(names & wanted)


def is_internal(node: Import) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.level > 0 or str(node.module).partition(".")[0] == PACKAGE
    return any(alias.name.partition(".")[0] == PACKAGE for alias in node.names)


def can_drop(node: Import) -> bool:
    return isinstance(node, ast.ImportFrom) and node.level == 0 and not any(alias.asname for alias in node.names)


def defined_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from defined_names(child)


def parts_in_import_order(root: Path, ending: str) -> list[Part]:
    """`ending` is added to the last of the entry modules."""
    parts: dict[str | None, Part] = {}

    def visit(module: str | None, importers: tuple[str, ...]) -> None:
        path = (root / f"{str(module).replace('.', '/')}.py").resolve()
        if not path.is_file():
            raise BundleError(f"{module} is not a module file: import names from the module that defines them")
        name = path.relative_to(root).as_posix()
        if name in importers:
            raise BundleError(f"circular import: {' -> '.join([*importers, name])}")
        if module not in parts:
            source = path.read_text(encoding="utf-8") + ending * (module == ENTRY_MODULES[-1])
            part = Part(name, without_annotations(without_dead_code(source)))
            for needed in part.needs:
                visit(needed, (*importers, name))
            parts[module] = part

    for module in ENTRY_MODULES:
        visit(module, ())
    return list(parts.values())


def used_names(node: ast.AST) -> list[str]:
    """In the order of the text. A function's parameters hide the top-level names that they share."""
    hidden = {parameter.arg for parameter in node.args.args} if isinstance(node, ast.FunctionDef) else set()
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name) and name.id not in hidden]
    return [name.id for name in sorted(names, key=lambda name: (name.lineno, name.col_offset))]


def reachable_names(head: Part, parts: list[Part]) -> set[str]:
    """The names that custom_kernel uses, those that their definitions use, and so on."""
    wanted, waiting = set(used_names(head.tree)), [node for part in parts for node in part.statements]
    while found := [node for node in waiting if is_wanted(node, wanted)]:
        waiting = [node for node in waiting if node not in found]
        wanted = wanted.union(*map(used_names, found), *map(defined_names, found))
    return wanted


def check_names(parts: list[Part]) -> None:
    owners = dict.fromkeys(dir(builtins), "builtins")
    for part in parts:
        for name, owner in [*part.imported(), *((name, part.name) for name in defined_names(part.tree))]:
            if owners.setdefault(name, owner) != owner:
                raise BundleError(f"the top-level name '{name}' comes from both {owners[name]} and {owner}: rename one")


def merged_imports(parts: list[Part], wanted: set[str]) -> str:
    plain: set[str] = set()
    names: dict[str, set[str]] = {}
    for node in (node for part in parts for node in part.external):
        if aliases := {ast.unparse(alias) for alias in node.names if bound_name(alias) in wanted}:
            (names.setdefault(str(node.module), set()) if isinstance(node, ast.ImportFrom) else plain).update(aliases)
    lines = [f"import {alias}" for alias in sorted(plain)]
    return "\n".join(lines + [f"from {module} import {', '.join(sorted(names[module]))}" for module in sorted(names)])


def pins_pipelined(root: Path) -> bool:
    pins = runpy.run_path(str(root / "mxfp4_mm" / "leaderboard" / "configs.py")).get("GFX950", {})
    return any(entry["kernel"] == "pipelined" for entry in pins.values())


def kernels_first(statements: Iterable[ast.stmt]) -> list[ast.stmt]:
    """KERNELS and what they use, each caller before its callees. Triton looks a name up only when it compiles."""
    unplaced = {name: node for node in statements if not isinstance(node, ast.ClassDef) for name in defined_names(node)}

    def visit(name: str) -> Iterator[ast.stmt]:
        if node := unplaced.pop(name, None):
            yield node
            for used in used_names(node):
                yield from visit(used)

    return [node for name in KERNELS for node in visit(name)]


def chapters(parts: list[Part], wanted: set[str]) -> Iterator[str]:
    """The table of shapes, the kernels, aiter's fallback, and what launches them."""
    owners = {node: part for part in parts for node in part.statements if is_wanted(node, wanted)}
    kernels = kernels_first(owners)
    host = [node for node in owners if node not in kernels]
    table = [node for node in host if owners[node] is parts[0]]
    launcher = [node for node in host if owners[node] is parts[-1]]
    aiter = [node for node in host if owners[node].name.endswith("aiter.py")]
    plans = [node for node in host if node not in table + launcher + aiter]
    titled = {"The shapes": table, "The kernels": kernels, "Their plans": plans}
    for title, statements in (titled | {"aiter's fallback": aiter, "The launch": launcher}).items():
        if statements:
            yield f"# {'=' * 20} {title} {'=' * 20}"
        for part in dict.fromkeys(map(owners.__getitem__, statements)):
            # The plans' docstrings and comments speak of the package, and are a tenth of the file.
            yield part.section([node for node in statements if owners[node] is part], statements is not plans)


def bundle(root: Path = REPOSITORY) -> str:
    """What submission.py should hold."""
    text, marker, _ = (root / "submission.py").read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise BundleError(f"submission.py has lost the line: {MARKER.strip()}")
    parts = parts_in_import_order(
        root, f"{PIPELINED}PLANS[PipelinedPlan.kernel] = PipelinedPlan\n" * pins_pipelined(root)
    )
    head = Part("submission.py", text)
    check_names([head, *parts])
    wanted = reachable_names(head, parts)
    return text + MARKER + "\n\n\n".join([merged_imports(parts, wanted), *chapters(parts, wanted)]) + "\n"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        text = bundle()
    except BundleError as error:
        sys.exit(f"bundle: {error}")
    (REPOSITORY / "submission.py").write_text(text, encoding="utf-8")
    print(f"submission.py: {len(text.encode())} bytes")


if __name__ == "__main__":
    main()
