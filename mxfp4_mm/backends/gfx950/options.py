"""The options of every gfx950 plan."""

from dataclasses import dataclass

from triton.backends.amd.compiler import HIPOptions

from mxfp4_mm.backends.common.tiles import TiledPlan

LDS_BYTES = 160 * 1024
# With two waves to a SIMD, Triton 3.6 keeps the sums in VGPRs. Later ones would copy them to and from AGPRs.
NO_AGPRS = {"llvm_fn_attrs": "amdgpu-agpr-alloc=0"} if hasattr(HIPOptions, "llvm_fn_attrs") else {}


def require_gfx950_options(plan: TiledPlan) -> None:
    plan.require("convert", ("f32", "bf16"))
    plan.require("xcds", (1, 8))
    plan.require("out_cache", ("", ".wt"))


@dataclass(frozen=True)
class Gfx950Plan(TiledPlan):
    """A tile with the choices that only gfx950 has."""

    convert: str = "f32"  # "bf16" converts bf16 pairs without widening them. fp16 is always widened.
    mfma: int = 16  # 16x16x128 or 32x32x64
    xcds: int = 1  # 8 remaps workgroups over the XCDs.
    b_cache: str = ""  # ".cg" marks B's loads as not worth keeping in the caches.
    out_cache: str = ".wt"  # Write-through leaves no dirty lines to flush when the kernel ends.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("mfma", (16, 32) if min(self.block_m, self.block_n) >= 32 else (16,))
        self.require("b_cache", ("", ".cg"))
        require_gfx950_options(self)
