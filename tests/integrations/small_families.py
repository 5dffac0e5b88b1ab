"""Builds a small random model of any family in transformers, by shrinking the fields of its default config."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 16_000_000
KINDS = ("MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
CLASSES = [
    *(getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in KINDS),
    modeling_auto.MODEL_MAPPING_NAMES,
]
FAMILIES = sorted(set().union(*CLASSES))

# The first pattern that matches the whole name of an integer field gives the most that it may be.
COUNTS = {
    r".*(token_id|token_index)|(pad|bos|eos|unk|mask)_index": 3,
    r"(.*_)?vocab_size.*": 128,
    r"(num|n)_(hidden_|decoder_|encoder_|text_|vision_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers|zero_expert_num": 0,
    r"num_experts_per_tok.*|moe_topk|top_k_experts|moe_k|moe_top_k|n_shared_experts|num_shared_experts": 2,
    r"(.*_)?(num_experts|local_experts|routed_experts)": 4,
    r".*(intermediate|ffn|mlp|feed_?forward).*(size|dim)|d_ff|dff|ff_dim|d_inner|n_inner": 96,
}
WIDTH = r"(?!.*(pos|layers)).*(hidden|embed|emb_|embd|d_model|model_dim|projection|lru_width|output_dim).*|dim|width"
HEADS, HEAD_SIZE = r"(.*_)?(heads|n_head|num_head)(_kv)?", r".*(head_dim|head_size|d_head|d_kv|kv_channels|dim_head)"
STATE = {r"(mamba_)?n_groups": 1, r"(.*_)?(state_size|d_state|chunk_size)": 16, r".*_rank": 32}
NARROW = COUNTS | STATE | {r"(n_)?mamba_.*heads": 4, "mamba_d_ssm": 128, r"qk_(rope|nope)_head_dim|rotary_dim": 16}
# Tried in turn: two narrow heads; one head as wide as rotary embeddings often assume; the real widths.
RECIPES = (NARROW | {HEADS: 2, HEAD_SIZE: 32, WIDTH: 64}, COUNTS | STATE | {HEADS: 1, WIDTH: 128}, COUNTS)
# Fields that some defaults leave out, though the model needs them.
NEEDED = r"head_dim|num_key_value_heads|vocab_size|num_experts_per_tok|top_k_experts|n_(routed|shared)_experts"
PARTICULAR = {
    "mamba2": {"num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "step3p5": {"sliding_window": 8},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "jamba": {"attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "esm": {"pad_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


def small_fields(config, limits):
    """The arguments that make this config small. A list with an entry for each layer keeps its first two kinds."""
    fields, depth = {}, vars(config).get("num_hidden_layers", vars(config).get("num_layers"))
    arguments = {*inspect.signature(type(config).__init__).parameters, *config.attribute_map.values()}
    for field, value in vars(config).items():
        limit = next((most for pattern, most in limits.items() if re.fullmatch(pattern, field)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            fields[field] = small_fields(value, limits) | {"model_type": value.model_type}
        elif field not in arguments:
            continue
        elif limit is not None and (type(value) is int or (value is None and re.fullmatch(NEEDED, field))):
            fields[field] = limit if value is None else min(value, limit)
        elif isinstance(value, list | tuple) and len(value) == depth > 2:
            fields[field] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return fields | PARTICULAR.get(config.model_type, {})


def small_model(family, limits):
    name, default = (
        next(table[family] for table in CLASSES if family in table),
        transformers.AutoConfig.for_model(family),
    )
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    config = type(default)(**small_fields(default, limits))
    with torch.device("meta"):
        if (count := kind._from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.02)
    return model


def possible_inputs(model):
    """Text alone, then with an image or a sound."""
    generator, config = torch.Generator().manual_seed(0), model.config
    tokens, accepted = torch.randint(4, 24, (1, 8), generator=generator), inspect.signature(model.forward).parameters
    text = {key: tokens for key in ("input_ids", "decoder_input_ids") if key in accepted}
    yield text
    vision, audio = (getattr(config, key, None) or config for key in ("vision_config", "encoder_config"))
    size, bins = getattr(vision, "image_size", None) or 64, getattr(audio, "num_mel_bins", 80)
    for key, shape in (
        ("pixel_values", (getattr(vision, "num_channels", 3), *([size] * 2 if type(size) is int else size))),
        ("input_values", (2000,)),
        ("input_features", (bins, 2 * getattr(audio, "max_source_positions", 32))),
        ("input_features", (64, bins)),
    ):
        if key in accepted:
            yield text | {key: torch.randn(1, *shape, generator=generator).bfloat16()}


@torch.no_grad()
def result_of(model, inputs):
    torch.manual_seed(0)  # Some models mask their input at random.
    return next(y for y in model(**inputs).values() if isinstance(y, torch.Tensor) and y.is_floating_point())


def working_model(family):
    """A model that runs in bfloat16 and its input, or else a LookupError with what went wrong."""
    causes = []
    for limits in RECIPES:
        try:
            model = small_model(family, limits)
            for inputs in possible_inputs(model):
                try:
                    if result_of(copy.deepcopy(model), inputs).isfinite().all():
                        return model, inputs
                except Exception as cause:
                    causes.append(repr(cause))
        except Exception as cause:
            causes.append(repr(cause))
    raise LookupError(causes)
