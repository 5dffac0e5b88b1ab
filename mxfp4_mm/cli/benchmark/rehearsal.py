"""Runs a benchmark's calls once in other processes first.

That fills the compilers' disk caches in parallel. It also finds the calls that fault, after which a process has no GPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from tqdm import tqdm

from mxfp4_mm.cli.entry import ENTRY_ERRORS, describe_error
from mxfp4_mm.cli.machine import use_backend
from mxfp4_mm.cli.options import parse_count

Step = Callable[[], object]  # hashable, and fit for pickle
Job = Sequence[Step]  # run in order by one process, since they share tensors


def add_jobs(parser: argparse.ArgumentParser) -> None:
    default = min(len(os.sched_getaffinity(0)), 16)
    purpose = f"processes that compile ahead; with 1, nothing is run ahead (default: {default})"
    parser.add_argument("--jobs", type=parse_count, default=default, help=purpose)


def probe_gpu() -> None:
    """Raises after a kernel's fault, and after a graph's capture that broke off."""
    torch.randn(1, device="cuda" if torch.cuda.is_available() else "cpu").item()
    torch.cuda.empty_cache()  # The other processes need the memory.


def start(backend: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C, held back until now, ends it with no traceback.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The report alone goes to stdout.
    use_backend(backend)
    probe_gpu()


def run_step(step: Step) -> None:
    with contextlib.suppress(*ENTRY_ERRORS):  # It fails again in the race, which reports it.
        step()
    probe_gpu()


def rehearse(jobs: Sequence[Job], processes: int, backend: str | None = None) -> dict[Step, str]:
    """Runs the jobs, and returns the steps that left their process unusable, with the reasons."""
    waiting, faults, stopped = deque(jobs), {}, threading.Event()

    def serve() -> None:
        """Feeds one process, and another when that breaks."""
        steps: deque[Step] = deque()
        while (steps or waiting) and not stopped.is_set():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # The process inherits this.
                if error := process.submit(start, backend).exception():
                    if not stopped.is_set():
                        tqdm.write(f"a process could not start compiling: {describe_error(error)}", sys.stderr)
                    return
                while not error and not stopped.is_set():
                    try:
                        steps = steps or deque(waiting.popleft())
                    except IndexError:
                        return
                    if error := process.submit(run_step, step := steps.popleft()).exception():
                        faults[step] = f"it broke a process: {describe_error(error).splitlines()[0]}"
                    progress.update()

    if processes > 1:
        progress = tqdm(desc="compiling", total=sum(map(len, jobs)), leave=False, disable=None)
        with progress, ThreadPoolExecutor(processes) as threads:
            try:
                for thread in [threads.submit(serve) for _ in jobs[:processes]]:
                    thread.result()
            finally:
                stopped.set()
    # The processes share the GPU's memory, which the race has to itself.
    return {step: reason for step, reason in faults.items() if "out of memory" not in reason}
