"""from_pretrained. The modules beside this one import transformers, so they are imported at the first call."""

import os
from typing import Any


def from_pretrained(name_or_path: str | os.PathLike[str], *, activation_bits: int | None = None, **kwargs: Any) -> Any:
    """The transformers model of an MXFP4 checkpoint, on the hub or in a folder, with its weights still in 4 bits.

    `activation_bits` replaces the checkpoint's mode. The other keywords are those of transformers' from_pretrained.
    """
    try:
        from mxfp4_mm.integrations.transformers.pretrained import load
    except ModuleNotFoundError as error:
        error.add_note(
            "mxfp4_mm.from_pretrained needs transformers 5.17 or later: pip install 'mxfp4-mm[transformers]'"
        )
        raise
    return load(name_or_path, activation_bits, kwargs)
