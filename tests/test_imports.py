"""Imports point one way: down LAYERS."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parent.parent / "mxfp4_mm"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"integrations"},
    {"warming"},
    {"layer", "weights", "handoff", "upload"},
    {"nn"},
    {"backends"},
    {"runtime"},
    {"formats"},
    {"emulator", "leaderboard"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent.name != "leaderboard"]


def imported_modules(path):
    """What a file imports of the package as it is itself imported, as paths within the package."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom):
            base = ["mxfp4_mm", *path.relative_to(PACKAGE).parts[: -node.level]] if node.level else []
            names = [[*base, *(node.module or "").split("."), alias.name] for alias in node.names]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *rest in names:
            if top == "mxfp4_mm":
                yield rest if rest and rest[0] in DEPTH else ["__init__"]


def test_imports_point_down():
    for path in FILES:
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for module in imported_modules(path):
            assert module[0] == own[0] or DEPTH[module[0]] > DEPTH[own[0]], (path, module)
            if module[0] == own[0] == "backends":
                assert module[1] in (own[1], "common") or (own[1], module[1]) == ("hopper", "nvidia"), (path, module)


def test_the_integrations_have_no_cycle_even_through_imports_inside_functions():
    imports = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): {
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        }
        for path in FILES
        if "integrations" in path.parts
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mxfp4_mm.integrations.vllm.linear") < order.index("mxfp4_mm.integrations.vllm.config")


def test_private_names_of_torch_and_triton_are_in_one_module():
    """The emulator knows nothing of the rest, and stands in for Triton's driver."""
    private = re.compile(r"\b(torch|triton|driver)(\.\w+)*\._[A-Za-z]|from (torch|triton)\S* import .*\b_[A-Za-z]")
    users = {path for path in FILES if private.search(path.read_text(encoding="utf-8"))}
    allowed = ("emulator", "contenders.py")  # The benchmark's FP8 peer is a private function of torch.
    assert {path for path in users if not set(allowed) & set(path.parts)} == {PACKAGE / "runtime" / "compat.py"}


def test_private_attributes_of_torchs_objects_are_in_that_module_too():
    """By name, since the source does not say whose attribute `x._name` is."""
    tensor = torch.nn.Parameter(torch.empty(0).as_subclass(type("Subclass", (torch.Tensor,), {})))
    objects = tensor, torch.nn.Module(), torch.ops.aten.add, torch.ops.aten.add.Tensor
    private = {name for each in objects for name in dir(each) if re.match("_[a-z]", name)}
    found = {}
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            by_string = isinstance(node, ast.Call) and re.fullmatch("(get|set|has|del)attr", ast.unparse(node.func))
            name = ast.literal_eval(node.args[1]) if by_string and isinstance(node.args[1], ast.Constant) else None
            if (name := name or getattr(node, "attr", None) or getattr(node, "id", None)) in private:
                found.setdefault(path.relative_to(PACKAGE).as_posix(), set()).add(name)
    assert found.pop("runtime/compat.py") >= {"_is_param", "_make_wrapper_subclass", "_schema", "_forward_hooks"}
    # A layer overrides three of Module's methods, and every call reads its tensors past the slow public route.
    overridden = {"_apply", "_save_to_state_dict", "_load_from_state_dict"}
    assert found.pop("nn/stand_ins.py") == {"_modules", "_load_from_state_dict"}
    assert found == {"nn/module.py": {*overridden, "_parameters", "_buffers"}, "layer.py": {"_parameters"}}


@pytest.mark.parametrize("absent", ["mxfp4_mm.backends.(hopper|nvidia|gfx950|portable)|transformers|vllm"])
def test_importing_the_package_imports_no_backend_and_no_integration(absent):
    code = "import sys, mxfp4_mm; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    assert "mxfp4_mm.runtime.dispatch" in modules.split()
    assert [name for name in modules.split() if re.match(absent, name)] == []
