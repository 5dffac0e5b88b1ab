"""Stock transformers, on what we save of each family: it gives our results or it raises, as docs/models.md says."""

import huggingface_hub
import pytest
from small_families import FAMILIES, result_of, working_model
from tiny_models import error

import mxfp4_mm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LOADS = {"llama", "mistral", "gemma3_text", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "bert"}
RAISES = {"t5", "dinov2", "siglip", "modernbert", "falcon", "mamba", "rwkv", "wav2vec2", "gpt2", "granitemoe", "llama4"}


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_transformers_never_loads_a_save_wrongly(family, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # Some configs fetch their backbone's.
    try:
        model, inputs = working_model(family)
    except LookupError:
        pytest.skip("it cannot be built small and run")
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    model.save_pretrained(tmp_path)
    try:
        theirs, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
        result = result_of(theirs, inputs)
    except (AttributeError, RuntimeError, ValueError) as cause:
        assert family not in LOADS, cause
        return
    assert family not in RAISES and not info["missing_keys"]
    assert error(result.float(), result_of(model, inputs).float()) < 0.03


def test_whisper_generates_only_when_we_load_it(tmp_path):
    model, inputs = working_model("whisper")
    mxfp4_mm.convert(model, activation_bits=16, progress=False)
    model.save_pretrained(tmp_path)
    arguments = {"input_features": inputs["input_features"], "max_new_tokens": 2}
    assert mxfp4_mm.from_pretrained(tmp_path).generate(**arguments).equal(model.generate(**arguments))
    with pytest.raises(AttributeError, match="weight"):
        type(model).from_pretrained(tmp_path).generate(**arguments)
