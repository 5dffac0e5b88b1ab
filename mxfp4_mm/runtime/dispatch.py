"""The one path of a call, dense or grouped: describe it, choose a backend's plans, compile them, run them."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from triton.runtime import driver

from mxfp4_mm.runtime import limits
from mxfp4_mm.runtime.backend import Backend, Gemm
from mxfp4_mm.runtime.compat import active_driver
from mxfp4_mm.runtime.device import describe_gpu
from mxfp4_mm.runtime.problem import ExpertOperands, GateConstants, Gpu, Operands, Problem
from mxfp4_mm.runtime.program import Program
from mxfp4_mm.runtime.schedule import Plan, Schedule, ceil_div
from mxfp4_mm.runtime.variants import TensorType

# Takes the operands and, optionally, the tensor to write, and returns the result.
Runner = Callable[..., torch.Tensor]
Tensors = TypeVar("Tensors", Operands, ExpertOperands)
# Takes the schedule of a layer of experts and its first GEMM, and adds the steps that write "ids" and "weights".
Routes = Callable[[Schedule, Problem], Schedule]


class Router(NamedTuple):
    """For a call whose ids and weights are still to be written."""

    routes: Routes
    tensors: dict[str, torch.Tensor | None]  # that its steps read


class Site(NamedTuple):
    """Where calls on one device run."""

    device: torch.device
    gpu: Gpu
    backend: Backend
    driver: Any
    guarded: bool  # Triton compiles for the current device and launches on it, which may be another.


class Call(NamedTuple):
    """What there is to compile: a dense GEMM, or the grouped GEMMs of a layer of experts."""

    site: Site
    problems: dict[str, Problem]  # "dense", or "gate_up", "down" or both
    types: dict[str, TensorType]  # of the operands, in their order
    shape: tuple[int, ...]  # of the result
    top_k: int = 0
    routes: Routes | None = None


class Choice(NamedTuple):
    backend: Backend
    plans: tuple[Plan, ...]

    def schedule(self, call: Call) -> Schedule:
        if not call.top_k:
            return self.plans[0].prepare(call.problems["dense"])
        gemms = map(Gemm, call.problems.values(), self.plans)
        layer = self.backend.experts(dict(zip(call.problems, gemms, strict=True)), call.top_k)
        return call.routes(layer, call.problems["gate_up"]) if call.routes else layer

    def __str__(self) -> str:
        return "; ".join(map(str, self.plans))


@dataclass
class Family:
    """Calls that differ only in M and were given the same plans."""

    choice: Choice
    program: Program | None = None  # of the latest call


def sum_of_nothing(shape: tuple[int, ...], operands: Operands, out: torch.Tensor | None = None) -> torch.Tensor:
    out = operands.a.new_empty(shape) if out is None else out
    return out.zero_() if operands.bias is None else out.copy_(operands.bias.detach())


def is_readable(rotation: torch.Tensor) -> bool:
    return rotation.dtype == torch.float32 and rotation.is_contiguous() and rotation.data_ptr() % 16 == 0


def with_readable(operands: Tensors, name: str) -> tuple[Tensors, int]:
    """The operands with this rotation in the form that kernels read, and its size."""
    rotation = getattr(operands, name)
    if not is_readable(rotation):
        copy = rotation.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        operands = operands._replace(**{name: copy})
    return operands, rotation.shape[0]


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        if device.index == torch.cuda.current_device():
            return function(*arguments)
        with torch.cuda.device(device):
            return function(*arguments)

    return guarded


def in_two_parts(
    first: Runner,
    second: Runner,
    split: int,
    tokens: int,
    shape: tuple[int, ...],
    operands: Operands | ExpertOperands,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    out = operands[0].new_empty(shape) if out is None else out
    for run, part in ((first, slice(split)), (second, slice(split, None))):
        run(operands.part(part), out.view(tokens, -1, shape[-1])[part].flatten(0, 1))
    return out


def routed_first(route: Runner, run: Runner, tensors: tuple[Any, ...]) -> torch.Tensor:
    route(tensors)
    return run(ExpertOperands(*tensors[: len(ExpertOperands._fields)]))


class Dispatcher:
    """Runs calls on the backends that `backend_for` gives by a GPU's name. It remembers plans, and no tensor."""

    def __init__(self, backend_for: Callable[[str], Backend], program: Callable[..., Program] = Program) -> None:
        self.backend_for, self.program = backend_for, program
        self.site = functools.cache(self.describe_site)
        self.runner = functools.lru_cache(maxsize=8192)(self.prepare_dense)
        self.experts_runner = functools.lru_cache(maxsize=8192)(self.prepare_experts)
        self.pass_runner = functools.lru_cache(maxsize=8192)(self.prepare_pass)
        # For all of a call but its M: its families by their plans, and by the M that plans were chosen for.
        self.families = functools.lru_cache(maxsize=1024)(lambda *key: dict[object, Family]())

    def forget(self) -> None:
        """Choose every plan anew."""
        for cached in (self.runner, self.experts_runner, self.pass_runner, self.families):
            cached.cache_clear()

    def __call__(
        self,
        operands: Operands,
        n: int,
        activation_bits: int = 4,
        plan: Plan | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """quantize(a) @ B.T + bias, for operands that the caller has validated."""
        (a, _, _, bias, rotation), block = operands, 0
        if rotation is not None:
            operands, block = with_readable(operands, "rotation")
        aligned = a.data_ptr() % 16 == 0, None if bias is None else bias.data_ptr() % 16 == 0
        active = active_driver()
        run = self.runner(a.shape, a.stride(), a.dtype, a.device, aligned, n, activation_bits, block, plan, active)
        return run(operands, out)

    def experts(
        self,
        operands: ExpertOperands,
        intermediate: int,
        gate: GateConstants | None,
        activation_bits: int,
        dry_run: bool = False,
        router: Router | None = None,
    ) -> torch.Tensor:
        """A layer of experts, [T, H], for operands that the caller has validated. A dry run compiles, and returns x.

        A gate that the kernels lack runs between two calls with one stack each. gate_up alone gives [T * k, 2I], or
        [T * k, I] with a `gate`, unwritten for a pair with no expert. With down alone, x is [T * k, I].
        """
        x, ids, weights, up, _, up_bias, down, _, down_bias, up_rotation, down_rotation = operands
        up_block = down_block = 0
        if up_rotation is not None:
            operands, up_block = with_readable(operands, "gate_up_rotation")
        if down_rotation is not None:
            operands, down_block = with_readable(operands, "down_rotation")
        dtypes = x.dtype, ids.dtype, weights.dtype
        aligned = (
            x.data_ptr() % 16 == 0,
            None if up_bias is None else up_bias.data_ptr() % 16 == 0,
            None if down_bias is None else down_bias.data_ptr() % 16 == 0,
        )
        layer = (*down.shape[:2], intermediate) if down is not None else (len(up), x.shape[1], intermediate)
        stacks, blocks, where = (up is not None, down is not None), (up_block, down_block), (x.device, active_driver())
        call = ids.shape, layer, stacks, dtypes, aligned, gate, activation_bits, blocks, *where
        if router is None:
            run = self.experts_runner(*call)
            return x if dry_run else run(operands)
        types = tuple([(name, None if t is None else (t.dtype, False)) for name, t in router.tensors.items()])
        run = self.experts_runner(*call, router.routes, types)
        return x if dry_run else run((*operands, *router.tensors.values()))

    def describe_site(self, device: torch.device, active: Any) -> Site:
        gpu, on_gpu = describe_gpu(device, active), device.type == "cuda"
        backend = self.backend_for(gpu.arch)
        gpu = gpu._replace(has_aiter=on_gpu and backend.finds_aiter())
        launcher = None if gpu.arch == "cpu" else driver.active
        return Site(device, gpu, backend, launcher, on_gpu and torch.cuda.device_count() > 1)

    def prepare_dense(
        self,
        a_shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        aligned: tuple[bool, bool | None],
        n: int,
        bits: int,
        rotation: int,
        plan: Plan | None,
        active: Any,
    ) -> Runner:
        site, (*leading, k) = self.site(device, active), a_shape
        m, shape = math.prod(leading), (*leading, n)
        if not (m and n and k):
            return functools.partial(sum_of_nothing, shape)
        limits.check_weight_size(n, k)
        # Torch leaves any stride on a lone row, and it may not fit in 32 bits.
        layout = None if len(leading) != 1 else (k, strides[1]) if m == 1 and strides[0] >= 2**30 else strides
        has_bias = aligned[1] is not None
        problem = Problem(m, n, k, site.gpu, dtype, layout, has_bias, bits, aligned=aligned[0], rotation=rotation)

        def again(operands: Operands, out: torch.Tensor | None) -> torch.Tensor:
            return self(operands, n, bits, plan, out)

        if limits.rows_fit(problem):
            if not limits.view_fits(problem):
                return lambda operands, out: again(operands._replace(a=operands.a.contiguous()), out)
            packed, bias = (torch.uint8, True), None if aligned[1] is None else (dtype, aligned[1])
            types: dict[str, TensorType] = {"a": (dtype, aligned[0]), "b": packed, "scales": packed, "bias": bias}
            types["rotation"] = (torch.float32, True) if rotation else None
            if run := self.compile(Call(site, {"dense": problem}, types, shape), plan):
                return run
        return functools.partial(in_two_parts, again, again, limits.first_half(m, n, k), m, shape)

    def prepare_experts(
        self,
        routing: tuple[int, ...],
        layer: tuple[int, int, int],
        stacks: tuple[bool, bool],
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
        aligned: tuple[bool, bool | None, bool | None],
        gate: GateConstants | None,
        bits: int,
        rotations: tuple[int, int],
        device: torch.device,
        active: Any,
        routes: Routes | None = None,
        router_types: tuple[tuple[str, TensorType], ...] = (),
    ) -> Runner:
        site, (tokens, top_k), (experts, hidden, intermediate) = self.site(device, active), routing, layer
        m, dtype = tokens * top_k, dtypes[0]
        shape = (tokens, hidden) if stacks[1] else (m, intermediate if gate else 2 * intermediate)
        if not m:
            return lambda operands: operands[0].new_zeros(shape)
        if (size := hidden * intermediate) > limits.MAX_BYTES:
            raise ValueError(f"an expert's packed gate_up has {size} bytes, and the limit is 2^31 - 1")
        both = Problem(m, 0, 0, site.gpu, dtype, activation_bits=bits, experts=experts)
        gate_up = both._replace(n=2 * intermediate, k=hidden, top_k=top_k, gate=gate, aligned=aligned[0])
        down = both._replace(n=hidden, k=intermediate, follows_gemm=stacks[0], aligned=stacks[0] or aligned[0])
        gate_up, down = gate_up._replace(rotation=rotations[0]), down._replace(rotation=rotations[1])
        problems: dict[str, Problem] = {}
        types: dict[str, Any] = {"x": (dtype, aligned[0]), "ids": (dtypes[1], False), "weights": (dtypes[2], False)}
        for name, problem, given, bias in zip(("gate_up", "down"), (gate_up, down), stacks, aligned[1:], strict=True):
            stack = torch.uint8, True, experts * problem.n * problem.k // 2 > limits.MAX_BYTES
            types |= {f"{name}_b": stack, f"{name}_scales": stack}
            types[f"{name}_bias"] = None if bias is None else (dtype, bias)
            if given:
                problems[name] = problem._replace(has_bias=bias is not None)
        types["gate_up_rotation"], types["down_rotation"] = ((torch.float32, True) if n else None for n in rotations)
        # With one stack, a GEMM's rows are no scratch tensor but the call's input or its result.
        fits = all(stacks) or all(map(limits.rows_fit, problems.values()))
        if fits and (run := self.compile(Call(site, problems, types | dict(router_types), shape, top_k, routes))):
            return run
        if tokens == 1:
            raise ValueError(f"with H = {hidden} and I = {intermediate}, one token needs over 2 GiB")
        split, others = ceil_div(tokens, 2), (layer, stacks, dtypes, aligned, gate, bits, rotations, device, active)
        first, second = (self.experts_runner((count, top_k), *others) for count in (split, tokens - split))
        run = functools.partial(in_two_parts, first, second, split, tokens, shape)
        if routes is None:
            return run
        route = self.build(site, routes(Schedule(()), gate_up), types | dict(router_types), (0,), dtype)
        return functools.partial(routed_first, on_device(route, site.device) if site.guarded else route, run)

    def prepare_pass(
        self,
        describe: Callable[..., Schedule],
        sizes: tuple[int, ...],
        types: tuple[tuple[str, TensorType], ...],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        active: Any,
    ) -> Runner:
        """For work that is the same on every backend, and has no plan to choose: `describe(gpu, *sizes)`."""
        site = self.site(device, active)
        program = self.build(site, describe(site.gpu, *sizes), dict(types), shape, dtype)
        return on_device(program, site.device) if site.guarded else program

    def build(
        self, site: Site, schedule: Schedule, types: dict[str, TensorType], shape: tuple[int, ...], dtype: torch.dtype
    ) -> Program:
        make = on_device(self.program, site.device) if site.guarded else self.program
        return make(schedule, types, shape, dtype, site.device, (site.driver, site.device.index))

    def family_of(self, call: Call, plan: Plan | None) -> Family:
        site, problems = call.site, call.problems.values()
        all_but_m = *[problem[1:] for problem in problems], *call.types.values(), call.top_k, call.routes
        families = self.families(site.device, site.driver, plan, all_but_m)
        rows = site.backend.planned_rows(next(iter(problems)))
        if rows not in families:
            plans = (plan,) if plan else tuple(map(site.backend.choose, problems))
            families[rows] = families.setdefault(plans, Family(Choice(site.backend, plans)))
        return families[rows]

    def fallback(self, call: Call) -> Choice:
        """The backend's own plain plans, or else the portable ones."""
        backend, problems = call.site.backend, call.problems.values()
        plans = tuple(filter(None, map(backend.fallback, problems)))
        if len(plans) < len(problems):
            backend = self.backend_for("portable")
            plans = tuple(map(backend.heuristic, problems))
        return Choice(backend, plans)

    def compile(self, call: Call, plan: Plan | None = None) -> Runner | None:
        """With the given plan, or else the backend's choice, which gives way if it fails to compile.

        None if a temporary would lie beyond a 32-bit offset.
        """
        family = self.family_of(call, plan)
        schedule = family.choice.schedule(call)
        try:
            return self.load(call, schedule, family)
        except OSError:  # No other plan mends a cache that cannot be written.
            raise
        except Exception as error:
            if plan or (plain := self.fallback(call)).plans == family.choice.plans:
                raise
            run = self.load(call, plain.schedule(call), family)
            warnings.warn(f"the plan '{family.choice}' failed to compile, so '{plain}' runs: {error!r}", stacklevel=2)
            family.choice = plain
            return run

    def load(self, call: Call, schedule: Schedule, family: Family) -> Runner | None:
        if not limits.scratch_fits(schedule):
            return None
        site, dtype = call.site, next(iter(call.problems.values())).dtype
        program = family.program.resized(schedule, call.shape) if family.program else None
        family.program = program = program or self.build(site, schedule, call.types, call.shape, dtype)
        return on_device(program, site.device) if site.guarded else program
