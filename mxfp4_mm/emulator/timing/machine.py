"""The MI355X, as the estimate sees it. The chip's sizes are from ROCm's specifications. The other sources, on GitHub:

G: nod-ai/amd-shark-ai, docs/amdgpu_kernel_optimization_guide.md
T1: ROCm/gfx950-gluon-tutorials
T2: tingqli/gfx942-flydsl-tutorials
AKLR: AMD-AGI/AKLR
"""

from dataclasses import dataclass

XCDS, CUS, SIMDS = 8, 256, 4  # Workgroup i goes to XCD i % 8, and is taken to go to CU i % 256.
WAVES_PER_SIMD, VGPRS_PER_SIMD, VGPR_GRANULE = 8, 512, 8
LDS_BYTES, L1_BYTES = 160 * 1024, 32 * 1024
CYCLES_PER_US = 2400

ERROR = "on others' times outside the fit, the median error is 6.2%, nine in ten are within 16.4%, the worst 63.5%"


@dataclass(frozen=True)
class Machine:
    """Times are in cycles and rates in bytes a cycle, unless the name says otherwise."""

    # From published figures.
    issue: float = 4  # T2
    dependent_issue: float = 4  # More, if a vector instruction reads the result of the one before. T2
    matrix_pass: float = 4  # The ISA manual
    lds_pass: float = 1
    lds_latency: float = 69  # G
    l1_access: float = 64 / 60  # G, T1 and T2, as are the next two
    l1_fill_rate: float = 43
    bytes_in_flight: float = 32 * 1024  # Published figures run from 32 to 44 KB, and this one fitted best.
    memory_rate: float = 5.8e6 / CYCLES_PER_US  # AKLR
    scalar_latency: float = 0.36 * CYCLES_PER_US  # AKLR
    empty_call_us: float = 5.8 + 0.36  # Entrants' reports: the benchmark mode, and what the ranked mode adds.

    # Assumed. The measured times barely depend on them.
    l1_latency: float = 120
    l2_latency: float = 300

    # Fitted to measured times, by benchmarks/gfx950/fit.py.
    memory_latency: float = 1720
    shared_latency: float = 1530  # Of a line that very many workgroups of an XCD read.
    loaded_matrix_pass: float = 6.54  # When every CU multiplies.
    dispatch: float = 72  # From one workgroup's start to the next one's, in an XCD.
    atomic_rate: float = 1.5
    call_us: float = 4.06
    next_launch_us: float = 0.8


MI355X = Machine()


def resident_groups(waves_per_group: int, vgprs: int, lds_bytes: int) -> int:
    """How many workgroups a CU has room for at once."""
    waves = min(WAVES_PER_SIMD, VGPRS_PER_SIMD // (-(-max(vgprs, 1) // VGPR_GRANULE) * VGPR_GRANULE))
    return max(1, min(waves * SIMDS // waves_per_group, LDS_BYTES // max(lds_bytes, 1)))
