"""gpt-oss's format: only the experts are MXFP4, in stacks named `_blocks` and `_scales`, as in our state dicts."""

from collections.abc import Iterator
from typing import Any

from mxfp4_mm.integrations.checkpoints.fields import names, regex, wrong
from mxfp4_mm.integrations.checkpoints.scheme import MXFP4, ROUTED_EXPERTS, Config, Format, Rule
from mxfp4_mm.nn.activations import ACTIVATION_BITS

LEFT = "modules_to_not_convert"
MODE = "activation_bits"  # Our own field: the format has none for activations.


def read_rules(config: Config, override: int | None) -> Iterator[Rule]:
    for pattern in names(config, LEFT):
        yield Rule(regex(LEFT, pattern, r"(.*\.)?(?:{})(\.|$)"), None)
    bits = override or config.get(MODE, 16)
    if bits not in ACTIVATION_BITS:
        raise wrong(MODE, f"must be 4, 8 or 16, got {bits!r}")
    yield Rule(ROUTED_EXPERTS, MXFP4(bits))


FORMAT = Format("mxfp4", read_rules, layer_fields=(LEFT,))


def write_config(activation_bits: int, left_experts: list[str]) -> dict[str, Any]:
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head", *left_experts]
    return {"quant_method": FORMAT.method, LEFT: left} | ({} if activation_bits == 16 else {MODE: activation_bits})
