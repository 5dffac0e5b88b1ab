"""An FP8 checkpoint whose routed experts are MXFP4, as DeepSeek-V4's, MiMo's and Ling's are."""

import re
from collections.abc import Iterator

from mxfp4_mm.integrations.checkpoints.fields import fp8_blocks, names
from mxfp4_mm.integrations.checkpoints.scheme import (
    EVERY_LAYER,
    FP8,
    MXFP4,
    ROUTED_EXPERTS,
    Config,
    Format,
    Rule,
    refusal,
)

LEFT = "ignored_layers", "modules_to_not_convert"
# Each maker's field and value for MXFP4 experts, and their activation bits. Only DeepSeek says that it rounds them.
MARKS = {("expert_dtype", "fp4"): 8, ("store_dtype", "mxfp4"): 16, ("routed_experts_quant_method", "mxfp4"): 16}


def read_rules(config: Config, override: int | None) -> Iterator[Rule]:
    bits = next((bits for (field, value), bits in MARKS.items() if config.get(field) == value), None)
    if bits is None:
        marks = ", ".join(f"{field}={value!r}" for field, value in MARKS)
        raise refusal(f"it is FP8 with no MXFP4 in it: its config has none of {marks}")
    if left := [re.escape(name) for field in LEFT for name in names(config, field)]:
        yield Rule(re.compile(rf"({'|'.join(left)})(\.|$)"), None)
    yield Rule(ROUTED_EXPERTS, MXFP4(override or bits))
    yield Rule(EVERY_LAYER, fp8_blocks(config, "weight_block_size") if config.get("weight_block_size") else FP8())


FORMAT = Format(
    "fp8",
    read_rules,
    scales=("weight_scale_inv", "weight_scale", "scale"),  # Each multiplies, whatever its name.
    unused=("input_scale", "activation_scale", "k_scale", "v_scale"),
    layer_fields=LEFT,
    model_fields=("expert_dtype",),
)
