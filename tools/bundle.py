"""Rewrites the generated part of submission.py: the modules that custom_kernel needs, joined in import order."""

import argparse
import ast
import builtins
import sys
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
PACKAGE = "mxfp4_mm"
ENTRY_MODULES = ("mxfp4_mm.leaderboard.configs", "mxfp4_mm.validate", "mxfp4_mm.gemm")
MARKER = "# Everything below is written by tools/bundle.py. Edit the files that it names, then run it again.\n"
RULE = "# " + "=" * 118

Import = ast.Import | ast.ImportFrom


class BundleError(Exception):
    """The modules would not mean the same in one file."""


class Part:
    """One source file."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source, self.tree = name, source, ast.parse(source, name)
        imports = [node for node in self.tree.body if isinstance(node, Import)]
        self.needs = [node.module for node in imports if isinstance(node, ast.ImportFrom) and is_internal(node)]
        self.external = [node for node in imports if not is_internal(node)]
        for node in ast.walk(self.tree):
            if isinstance(node, Import) and is_internal(node) and not (node in imports and can_drop(node)):
                raise BundleError(f"{name}:{node.lineno}: write `from {PACKAGE}.module import name`, at the top level")

    def bindings(self) -> Iterator[tuple[str, str]]:
        """Each top-level name, and what it stands for."""
        for node in self.external:
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    yield alias.asname or alias.name, f"{node.module}.{alias.name}"
                else:
                    top = alias.name.partition(".")[0]
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
        yield from ((name, self.name) for name in defined_names(self.tree))

    def section(self) -> str:
        """The source without its imports, under a banner that holds its docstring."""
        docstring = ast.get_docstring(self.tree) or ""
        dropped = [node for i, node in enumerate(self.tree.body) if isinstance(node, Import) or (docstring and i == 0)]
        numbers = {number for node in dropped for number in range(node.lineno, (node.end_lineno or 0) + 1)}
        body = [line for number, line in enumerate(self.source.splitlines(), 1) if number not in numbers]
        banner = [f"# {line}".rstrip() for line in [self.name, *docstring.splitlines()]]
        return "\n".join([RULE, *banner, RULE, "\n".join(body).strip()])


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


def parts_in_import_order(root: Path) -> list[Part]:
    parts: dict[str | None, Part] = {}

    def visit(module: str | None, importers: tuple[str, ...]) -> None:
        path = (root / f"{str(module).replace('.', '/')}.py").resolve()
        if not path.is_file():
            raise BundleError(f"{module} is not a module file: import names from the module that defines them")
        name = path.relative_to(root).as_posix()
        if name in importers:
            raise BundleError(f"circular import: {' -> '.join([*importers, name])}")
        if module not in parts:
            part = Part(name, path.read_text(encoding="utf-8"))
            for needed in part.needs:
                visit(needed, (*importers, name))
            parts[module] = part

    for module in ENTRY_MODULES:
        visit(module, ())
    return list(parts.values())


def check_names(parts: list[Part]) -> None:
    owners = dict.fromkeys(dir(builtins), "builtins")
    for part in parts:
        for name, owner in part.bindings():
            if owners.setdefault(name, owner) != owner:
                raise BundleError(f"the top-level name '{name}' comes from both {owners[name]} and {owner}: rename one")


def merged_imports(parts: list[Part]) -> str:
    plain: set[str] = set()
    names: dict[str, set[str]] = {}
    for node in (node for part in parts for node in part.external):
        aliases = {ast.unparse(alias) for alias in node.names}
        (names.setdefault(str(node.module), set()) if isinstance(node, ast.ImportFrom) else plain).update(aliases)
    lines = [f"import {alias}" for alias in sorted(plain)]
    return "\n".join(lines + [f"from {module} import {', '.join(sorted(names[module]))}" for module in sorted(names)])


def bundle(root: Path = REPOSITORY) -> str:
    """What submission.py should hold."""
    head, marker, _ = (root / "submission.py").read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise BundleError(f"submission.py has lost the line: {MARKER.strip()}")
    parts = parts_in_import_order(root)
    check_names([Part("submission.py", head), *parts])
    return head + MARKER + "\n\n\n".join([merged_imports(parts), *(part.section() for part in parts)]) + "\n"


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
