"""Intel AutoRound's own config. Its tensors are named as in compressed-tensors."""

import re
from collections.abc import Iterator

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints import fields
from mxfp4_mm.integrations.checkpoints.scheme import (
    EVERY_LAYER,
    FP8,
    MXFP4,
    NVFP4,
    OVERRIDE,
    Config,
    Format,
    Rule,
    Storage,
    refusal,
)

BLOCKS, LAYERS = "block_name_to_quantize", "extra_config"
# AutoRound tunes the weights for activations whose scales are rounded down. Our 4 bits round them otherwise, and are
# further than 16 bits both from its results and from the original model's.
PLAIN_MX = "mx_fp", "mx_fp4", "mx_fp4e2m1"


def read_rules(config: Config, override: int | None) -> Iterator[Rule]:
    exceptions = fields.sections(config, LAYERS)
    layers = {name: storage_of(name, {**config, **own}, override) for name, own in exceptions.items()}
    yield from (Rule(name, storage) for name, storage in layers.items())
    for name, storage in layers.items():
        if not re.fullmatch(r"[\w.]*", name):
            yield Rule(fields.regex(LAYERS, name, ".*?(?:{})"), storage)
    yield Rule(re.compile(r"(.*\.)?lm_head$"), None)
    storage = storage_of("the model", config, override)
    blocks = [block.strip() for names in fields.names(config, BLOCKS) for block in names.split(",")]
    yield from (Rule(re.compile(re.escape(block)), storage) for block in blocks)
    if not blocks:
        yield Rule(EVERY_LAYER, storage)


def storage_of(name: str, spec: Config, override: int | None) -> Storage | None:
    online = "a rotation at run time"
    fields.refuse_any(spec, rotation_config=online, spinquant_config=online)
    match spec.get("bits"), str(spec.get("data_type"))[:5], spec.get("group_size") == GROUP_SIZE:
        case 16 | 32, _, _:
            return None
        case 4, "mx_fp", True:
            return MXFP4(override or activation_bits(name, spec))
        case 8, "mx_fp", True:
            return FP8(1, GROUP_SIZE)
        case 4, "nv_fp", _:
            raise refusal(NVFP4)
    found = fields.describe(spec, "bits", "data_type", "group_size")
    raise refusal(f"the weights of {name} are not MXFP4 or E4M3 but {found}")


def activation_bits(name: str, spec: Config) -> int:
    match spec.get("act_bits"), spec.get("act_group_size") == GROUP_SIZE, spec.get("act_dynamic", True):
        case None | 16 | 32, _, _:
            return 16
        case 8, _, _:
            return 8
        case 4, True, True if spec.get("act_data_type") in PLAIN_MX:
            return 16
    found = fields.describe(spec, "act_bits", "act_data_type", "act_group_size", "act_dynamic")
    raise refusal(f"the activations of {name} are {found}{OVERRIDE}")


FORMAT = Format("auto-round", read_rules, codes="weight_packed", unused=("input_scale",), layer_fields=(BLOCKS, LAYERS))
