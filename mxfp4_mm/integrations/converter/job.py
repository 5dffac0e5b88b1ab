"""One conversion, from its source to its folder and its report."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from mxfp4_mm.formats.mxfp4 import GROUP_SIZE
from mxfp4_mm.integrations.checkpoints.rotations import normalized, sylvester
from mxfp4_mm.integrations.conversion import Conversion
from mxfp4_mm.integrations.converter import text
from mxfp4_mm.integrations.converter.checkpoint import new_folder, write_checkpoint
from mxfp4_mm.integrations.converter.files import Lazy
from mxfp4_mm.integrations.converter.quality import Quality, predictions, quality
from mxfp4_mm.integrations.converter.rounding import Rounding
from mxfp4_mm.integrations.converter.source import Source
from mxfp4_mm.integrations.layers import matrices
from mxfp4_mm.integrations.selection import choose
from mxfp4_mm.integrations.transformers import from_pretrained


@dataclass
class Report:
    layers: Conversion
    nbytes: int = 0
    calibration_tokens: int = 0
    held_tokens: int = 0
    quality: dict[str, Quality] = field(default_factory=dict)


def convert_checkpoint(
    name: str, destination: Path, bits: int, skip: list[str], include: list[str], calibration: Path | None
) -> Report:
    """All that can be refused without the weights is refused before they are downloaded."""
    with new_folder(destination) as folder:
        source = Source.find(name)
        groups, left = choose(source.skeleton(), skip, include)
        report = Report(Conversion([name for names in groups for name in names], left))
        if not groups:
            raise ValueError(f"{name} has no layer to convert. {report.layers}")
        if calibration is None:
            rounding = Rounding(source.skeleton(), report.layers.converted, bits, source.tensors)
            report.nbytes = write_checkpoint(folder, source, rounding)
        else:
            write_calibrated(folder, source, bits, calibration, report)
    return report


def write_calibrated(folder: Path, source: Source, bits: int, path: Path, report: Report) -> None:
    skeleton, chosen = source.skeleton(), report.layers.converted
    if not skeleton.can_generate() or skeleton.config.is_encoder_decoder:
        raise ValueError(f"calibration needs a causal language model, and {source.name} is a {type(skeleton).__name__}")
    try:
        from mxfp4_mm.integrations.converter.calibration import calibrate
    except ModuleNotFoundError as error:
        raise ValueError(f"calibration needs llm-compressor: pip install 'mxfp4-mm[calibration]' ({error})") from error
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False).input_ids:  # transformers makes an empty one from a config alone.
        raise ValueError(f"{source.name} has no tokenizer, and calibration needs one")
    longest = getattr(skeleton.config.get_text_config(decoder=True), "max_position_embeddings", None) or text.LENGTH
    widest = max(weight.shape[-1] for name in chosen for weight in matrices(skeleton.get_submodule(name)))
    sequences, held = text.read_calibration(path, tokenizer, min(longest, text.LENGTH), widest)
    report.calibration_tokens, report.held_tokens = sequences.numel(), held.numel()

    plain = Rounding(skeleton, chosen, bits, source.tensors)
    placement: dict[str, Any] = {"device_map": "auto"} if torch.cuda.is_available() else {}
    original = predictions(source.load(**placement), held)
    report.quality["original"] = quality(original, original, held)

    def write_and_measure(folder: Path, rounding: Rounding) -> Quality:
        report.nbytes = write_checkpoint(folder, source, rounding)
        return quality(predictions(from_pretrained(folder, **placement), held), original, held)

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        report.quality["rounded"] = write_and_measure(Path(scratch), plain)

    rotate = not plain.is_gpt_oss  # Its format has no rotation, and vLLM reads it in no other.
    calibrated = calibrate(source, chosen, sequences, tokenizer, bits, rotate)
    tensors = {key: Lazy.of(tensor) for key, tensor in calibrated.items()}
    tensors |= {key: source.tensors[key] for key in plain.strays}
    rotation = normalized(sylvester(GROUP_SIZE)) if rotate else None
    rounding = Rounding(source.skeleton(), chosen, bits, tensors, rotation)
    report.quality["calibrated"] = write_and_measure(folder, rounding)
    before, after = (report.quality[name].kl_divergence for name in ("rounded", "calibrated"))
    if not after <= before:
        raise ValueError(
            f"calibration gave a KL divergence of {after:.3g}, and rounding to nearest {before:.3g}, so nothing was "
            "written: give it more varied text, or convert without it"
        )
