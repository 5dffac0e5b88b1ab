"""compressed-tensors' format, which llm-compressor writes, and in which we save every model but gpt-oss."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints import fields
from mxfp4_mm.integrations.checkpoints.rotations import normalized, sylvester
from mxfp4_mm.integrations.checkpoints.scheme import (
    EVERY_LAYER,
    FP8,
    MXFP4,
    NVFP4,
    OVERRIDE,
    Config,
    Format,
    Layers,
    Rotation,
    Rule,
    Storage,
    refusal,
)

PACKED = "mxfp4-pack-quantized"
FOLDED_LOCATIONS = "weight_input", "weight_output"
HADAMARD_TYPES, MATRIX_TYPE = ("hadamard", "random-hadamard"), "random-matrix"
SPEC_FIELDS = "num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"
# compressed-tensors raises on a status that it does not know, and quotes it. A missing tensor it only reports.
OURS_ONLY = "load with mxfp4_mm.from_pretrained"


def read_rules(config: Config, override: int | None) -> Iterator[Rule]:
    if fields.section(config, "sparsity_config").get("format", "dense") != "dense":
        raise refusal("its weights are stored sparse (sparsity_config in its quantization_config)")
    fields.refuse_any(config, moe_sparsity_config="pruned experts")

    for name in fields.names(config, "ignore"):
        yield Rule(target("ignore", name), None)
    stored: dict[str, Storage] = {}
    for name, group in fields.sections(config, "config_groups").items():
        if not (targets := fields.names(group, "targets")):
            raise fields.wrong(f"config_groups[{name!r}]", "has no targets")
        stored |= dict.fromkeys(targets, storage_of(name, group, config.get("format"), override))
    # A layer's own name outranks a pattern, and a pattern outranks a class.
    for name in sorted(stored, key=lambda name: (name[:1].isupper(), name.startswith("re:"), name)):
        yield Rule(target("targets", name), stored[name])


def read_rotations(config: Config) -> Iterator[Rotation]:
    for name, group in fields.sections(fields.section(config, "transform_config"), "config_groups").items():
        where = f"({name!r} of transform_config in its quantization_config)"
        uses = [fields.as_section("apply", use) for use in fields.as_list(group.get("apply"))]
        online = [use for use in uses if use.get("location") not in FOLDED_LOCATIONS]
        if uses and not online:
            continue
        if (locations := [use.get("location") for use in online]) != ["input"]:
            raise refusal(f"it needs a rotation at run time at {locations}, and we apply one at 'input' {where}")
        [use], kind = online, group.get("type")
        if kind not in (*HADAMARD_TYPES, MATRIX_TYPE):
            raise refusal(f"it needs a rotation at run time of the type {kind!r} {where}")
        fields.refuse_any(group, randomize="a permutation at run time", requires_grad="its weights rotated at run time")
        if not (targets := fields.names(use, "targets")):
            raise fields.wrong(f"transform_config[{name!r}]", "has no targets")
        if classes := {each for each in (*targets, *fields.names(use, "ignore")) if each[:1].isupper()} - {"Linear"}:
            raise refusal(f"it picks the layers to rotate by the class {min(classes)} {where}")
        layers = [Layers.of([target(key, each) for each in fields.names(use, key)]) for key in ("targets", "ignore")]
        tensor, is_hadamard = rotation_tensor(name), kind in HADAMARD_TYPES
        # The layers share a matrix, which is saved under the name of one. Other types store an inverse as applied.
        shared, transposed = re.compile(rf"\.{re.escape(tensor)}$"), is_hadamard and bool(use.get("inverse"))
        yield Rotation(layers[0], layers[1], fields.size(group, "head_dim"), tensor, shared, is_hadamard, transposed)


def rotation_tensor(group: str) -> str:
    return f"{group}_input.weight"


def target(field: str, name: str) -> str | re.Pattern[str]:
    if name.startswith("re:"):
        return fields.regex(field, name.removeprefix("re:"))
    return EVERY_LAYER if name == "Linear" else name


def is_float(spec: Config, bits: int, **more: int) -> bool:
    return {"num_bits": bits, "type": "float", **more}.items() <= spec.items() and spec.get("symmetric", True)


def storage_of(name: str, group: Config, stored_as: str | None, override: int | None) -> Storage:
    fields.refuse_any(group, output_activations="quantized outputs")
    weights = fields.section(group, "weights")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise refusal("the columns of its weights are grouped in another order (actorder in its quantization_config)")
    if is_float(weights, 4, group_size=GROUP_SIZE):
        if (stored_as := group.get("format") or stored_as) != PACKED:
            raise refusal(f"its weights are not packed as MXFP4: format is {stored_as!r}, not {PACKED!r}")
        return MXFP4(override or activation_bits(name, fields.section(group, "input_activations")))
    if is_float(weights, 4, group_size=16):
        raise refusal(NVFP4)
    match is_float(weights, 8) and weights.get("strategy"):
        case "tensor":
            return FP8()
        case "channel" | "group":
            return FP8(1, weights.get("group_size"))
        case "block":
            return fields.fp8_blocks(weights, "block_structure")
    found = fields.describe(weights, *SPEC_FIELDS)
    raise refusal(f"the weights of config group {name!r} are not MXFP4 or E4M3 but {found}")


def activation_bits(name: str, inputs: Config) -> int:
    if not inputs:
        return 16
    if is_float(inputs, 4, group_size=GROUP_SIZE) and inputs.get("dynamic") is True:
        return 4
    if inputs.get("num_bits") in (8, 16):
        return inputs["num_bits"]
    raise refusal(f"the activations of config group {name!r} are {fields.describe(inputs, *SPEC_FIELDS)}{OVERRIDE}")


FORMAT = Format(
    "compressed-tensors",
    read_rules,
    read_rotations,
    codes="weight_packed",
    unused=(
        "weight_shape",
        "input_global_scale",
        *(f"{owner}_{part}" for owner in ("input", "q", "k", "v") for part in ("scale", "zero_point")),
    ),
    layer_fields=("ignore", "targets"),
    cache_fields=("kv_cache_scheme",),
)


def write_config(
    targets: dict[int, list[str]], ignore: list[str], ours_only: bool, rotations: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`targets` lists the layers by their activation bits. `ours_only` makes compressed-tensors refuse the folder.

    So do `rotations`, which it would drop in silence as it loads.
    """
    groups = {
        f"group_{i}": write_group(bits, names if len(targets) > 1 else ["Linear"])
        for i, (bits, names) in enumerate(targets.items())
    }
    return {
        "quant_method": FORMAT.method,
        "format": PACKED,
        "quantization_status": OURS_ONLY if ours_only or rotations else "compressed",
        "config_groups": groups,
        "ignore": ignore,
    } | ({"transform_config": {"config_groups": rotations}} if rotations else {})


def stored_rotation(matrix: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A matrix's type, and its tensor."""
    signs = matrix.sign()
    if not (signs.all() and torch.equal(normalized(signs), matrix)):
        return MATRIX_TYPE, matrix
    return HADAMARD_TYPES[0 if torch.equal(signs, sylvester(len(signs))) else 1], signs


def write_rotation(matrix: torch.Tensor, targets: list[str], ignore: list[str]) -> dict[str, Any]:
    uses = {"input": False, "weight_input": True}
    apply = [{"location": at, "inverse": inverse, "targets": targets, "ignore": ignore} for at, inverse in uses.items()]
    return {"type": stored_rotation(matrix)[0], "head_dim": len(matrix), "precision": "torch.float32", "apply": apply}


def write_group(activation_bits: int, targets: list[str]) -> dict[str, Any]:
    mx = {
        "type": "float",
        "strategy": "group",
        "group_size": GROUP_SIZE,
        "symmetric": True,
        "scale_dtype": "torch.uint8",
    }
    inputs = None if activation_bits == 16 else {"num_bits": activation_bits, "dynamic": True, **mx}
    weights = {"num_bits": 4, "dynamic": False, **mx}
    return {"targets": targets, "format": PACKED, "weights": weights, "input_activations": inputs}
