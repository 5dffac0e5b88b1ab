"""Launches a kernel as the hardware's dispatcher does, and counts what it executes."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .assembly import parse
from .checks.access_log import AccessLog
from .checks.dataflow import Dataflow, Uses
from .checks.memory_races import check_memory_races
from .errors import EmulatorError, UnsupportedError
from .lds import Lds
from .memory import GlobalMemory
from .modes import Mode
from .orders import Dispatcher, Order
from .registers import EXEC, LANE, LANES, POISON, V0, Array, uniform
from .scheduler import Program
from .timing.machine import CUS, resident_groups
from .timing.report import LaunchReport, Tally
from .waves import Waves

Grid = tuple[int, int, int]
Argument = tuple[str, torch.Tensor | bytes]

WAVES_PER_BATCH = 512  # Enough to hide the cost of a NumPy call, few enough for a register to stay in cache.
_MORE_FOR_ZEROS = 16  # Zeros are held once for all workgroups, so that a larger batch costs little more.

_QUEUE_ADDRESS = 0x7000_0000_1000  # Kernels mix it into tags. Nothing lies there to be read.
_dispatch_ids = itertools.count()

_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_16_64": 3,
    "user_sgpr_private_segment_size": 0,
    "system_sgpr_workgroup_info": 0,
}


class Kernel:
    def __init__(self, name: str, asm: str, waves_per_group: int, lds_bytes: int, code_bytes: int):
        self.name, self.asm, self.waves_per_group, self.code_bytes = name, asm, waves_per_group, code_bytes
        self.assembly = parse(asm)
        self.settings = self.assembly.settings
        self.lds_bytes = lds_bytes + self.settings["group_segment_fixed_size"]
        self.spills = self.settings["vgpr_spill_count"] + self.settings["sgpr_spill_count"]
        self._program = Program(self.assembly)
        if "__ockl_printf_begin" in asm:
            raise UnsupportedError(f"{name} calls tl.device_print, which is not modelled: store the values instead")
        for mode, modelled in _MODES.items():
            if self.settings.get(mode, modelled) != modelled:
                raise UnsupportedError(f"{name} sets {mode} to {self.settings[mode]}; only {modelled} is modelled")

    def launch(self, grid: Grid, arguments: Sequence[Argument], order: Order | None = None) -> LaunchReport:
        order, memory, tally = order or Order(), GlobalMemory(), Tally(self, grid)
        log, uses = AccessLog(self.waves_per_group), Uses(math.prod(grid), self.waves_per_group)
        batches = self._batches(grid, order.ids(math.prod(grid)), arguments, memory, log, uses)
        capacity = CUS * resident_groups(self.waves_per_group, self.settings["vgpr_count"], self.lds_bytes)
        try:
            with np.errstate(all="ignore"):
                for ids, paths in Dispatcher(self._program, batches, order, capacity).run():
                    tally.add(ids, paths)
            check_memory_races(log, memory, uses, self._program.signals)
        except EmulatorError as error:
            error.grid = grid
            raise
        return tally.report()

    def _batches(
        self, grid: Grid, order: Array, arguments: Sequence[Argument], memory: GlobalMemory, log: AccessLog, uses: Uses
    ) -> Iterator[Waves]:
        kernarg = self._kernarg(grid, arguments, memory)
        user_sgprs = self._user_sgprs(memory.map("kernel arguments", torch.from_numpy(kernarg)), kernarg)
        waves = np.arange(self.waves_per_group)
        while len(order):
            quick = memory.mostly_zeros and not self._program.signals.polls
            ids, order = np.split(order, [WAVES_PER_BATCH * (_MORE_FOR_ZEROS if quick else 1) // len(waves)])
            private = (len(ids), len(waves), LANES, self.settings["private_segment_fixed_size"])
            batch = Waves(
                groups=np.arange(len(ids)),
                waves=waves,
                memory=memory,
                lds=Lds(len(ids), self.lds_bytes),
                scratch=np.full(private, POISON, np.uint8),
                pc=self.assembly.entry,
                ids=ids,
                log=log,
                dataflow=Dataflow(uses),
                mode=Mode.at_start(self.settings),
            )
            group_ids = [
                (index if np.ptp(index) else index[:1]).astype(np.uint32).reshape(-1, 1, 1)
                for axis, index in zip("xyz", np.unravel_index(ids, grid, order="F"), strict=True)
                if self.settings[f"system_sgpr_workgroup_id_{axis}"]
            ]
            batch.write(0, user_sgprs + group_ids)
            batch.write(EXEC, [uniform(-1)] * 2)
            batch.write(V0, [waves.astype(np.uint32).reshape(1, -1, 1) * LANES + LANE])
            yield batch

    def _kernarg(self, grid: Grid, arguments: Sequence[Argument], memory: GlobalMemory) -> Array:
        """The arguments in order. Slots left over, such as Triton's pointers to scratch memory, hold zero."""
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": self.lds_bytes}
        for axis, groups, threads in zip("xyz", grid, (self.waves_per_group * LANES, 1, 1), strict=True):
            hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
        # The compiler may widen a scalar load past the last argument, up to the segment's 64-byte granule.
        kernarg = np.zeros(self.settings["kernarg_size"] // 64 * 64 + 64, np.uint8)
        for index, slot in enumerate(self.assembly.slots):
            if index < len(arguments):
                name, value = arguments[index]
                data = value if isinstance(value, bytes) else memory.map(name, value).to_bytes(8, "little")
            else:
                data = hidden.get(slot.kind, 0).to_bytes(slot.size, "little")
            kernarg[slot.offset : slot.offset + slot.size] = np.frombuffer(data, np.uint8)
        return kernarg

    def _user_sgprs(self, address: int, kernarg: Array) -> list[Array]:
        words: list[int] = []
        for name, value in {
            "dispatch_ptr": 0,
            "queue_ptr": _QUEUE_ADDRESS,
            "kernarg_segment_ptr": address,
            "dispatch_id": next(_dispatch_ids),
        }.items():
            if self.settings.get(f"user_sgpr_{name}"):
                words += [value, value >> 32]
        preloaded = kernarg.view(np.uint32)[self.settings.get("user_sgpr_kernarg_preload_offset", 0) :]
        words += preloaded[: self.settings.get("user_sgpr_kernarg_preload_length", 0)].tolist()
        return [uniform(word) for word in words]
