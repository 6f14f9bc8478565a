"""The numbers that the cost models read: a kernel's extents, its arithmetic and the strides of its accesses."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from irflow.compiler.device.instructions import InstructionCounts
from irflow.compiler.dialects.kernel import Schedule
from irflow.compiler.dialects.types import is_float
from irflow.compiler.ir.index import Kind
from irflow.compiler.kernel.geometry import run_loop, vector_length
from irflow.compiler.kernel.probe import Transfer, probe
from irflow.compiler.kernel.structure import Phase, Role, Structure

FAR = 1 << 40
"""Stands for an irregular stride, whose elements are never neighbours."""
_TYPICAL_POINTS = 1 << 18
"""A kernel with dynamic extents is scheduled as if it had about this many points."""
_LEAST_GUESS = 32
"""For a single dynamic extent. Several divide it, since some are then likely to be small: a batch, a window."""


@dataclass(frozen=True)
class StridedAccess:
    """A `Transfer`, with its stride along each loop that moves it. None is an irregular stride."""

    strides: tuple[tuple[int, int | None], ...]
    bytes: float
    stores: bool
    aligned: frozenset[int]
    packs: bool
    """Whether neighbours are known to share a word, or to fill whole ones."""
    periods: tuple[tuple[int, int], ...]
    """The loops that move it only every so many steps, as `i // 2` does."""

    @cached_property
    def loops(self) -> tuple[int, ...]:
        return tuple(loop for loop, _ in self.strides)

    @staticmethod
    def of(transfer: Transfer) -> "StridedAccess":
        strides = {loop: transfer.stride(loop) for loop in sorted(transfer.loops)}
        periods: dict[int, int] = {}
        for atom, weight in transfer.offset.terms:
            loop = atom.operands[0].bare if atom.kind is Kind.FLOORDIV else None
            if loop is not None and strides.get(loop) == 0:
                strides[loop] = weight
                periods[loop] = atom.number
        subword_terms = sum(weight * transfer.bytes % 4 > 0 for _, weight in transfer.offset.terms)
        return StridedAccess(
            strides=tuple(strides.items()),
            bytes=transfer.bytes,
            stores=transfer.stores,
            aligned=transfer.aligned,
            packs=transfer.bytes >= 4 or subword_terms <= 1,
            periods=tuple(periods.items()),
        )


@dataclass(frozen=True)
class PhaseWork:
    phase: Phase
    extents: tuple[int, ...]
    arithmetic: tuple[tuple[tuple[int, ...], int], ...]
    """Instructions, by the loops along which their results change."""
    carries: tuple[tuple[tuple[int, ...], int], ...]
    """The same for an online reduction's carries, which run once for all unrolled steps."""
    accesses: tuple[tuple[StridedAccess, int], ...]
    """Each kind of access, and how many of that kind there are."""
    vector_lengths: tuple[int, ...]
    """For each of the phase's loops, the neighbours that fill a vector."""

    def factors(self, schedule: Schedule, number: int) -> tuple[list[int], list[int]]:
        """For each loop: the steps that are unrolled, and the trips of the rolled loop around them."""
        unrolled = [schedule.registers[outer] if outer >= 0 else 1 for outer in self.phase.outer]
        unrolled += self.extents[len(unrolled) :]
        trips = [1] * len(unrolled)
        if schedule.store_run and self.phase.role is not Role.REDUCE:
            along = run_loop(schedule, self.phase.outer)
            for loop, outer in enumerate(self.phase.outer):
                if outer >= 0:
                    unrolled[loop] = math.gcd(schedule.vector[outer], schedule.store_run) if outer == along else 1
                    trips[loop] = schedule.registers[outer] // unrolled[loop]
        for position, (loop, unroll) in enumerate(zip(self.phase.inner, schedule.unroll[number], strict=True)):
            unrolled[loop] = unroll
            trips[loop] = -(-self.extents[loop] // (schedule.workitems_on(number, position) * unroll))
        return unrolled, trips

    def instructions(self, unrolled: list[int], trips: list[int]) -> tuple[float, float]:
        """The arithmetic that a workitem runs, and how much code that is."""
        time = size = 0
        for loops, weight in self.arithmetic:
            count = weight * self._values(loops, unrolled)
            size += count
            time += count * repeats(loops, trips)
        for loops, weight in self.carries:
            count = weight * math.prod([unrolled[loop] for loop in loops])
            size += count
            time += count * math.prod(trips)
        return time, size

    @cached_property
    def windows(self) -> tuple[tuple[int, int], ...]:
        """Each outer loop that slides a window over an input, with the inner loop that crosses the window."""
        pairs = (
            (loop, inner)
            for access, _ in self.accesses
            for (loop, stride), (inner, step) in permutations(access.strides, 2)
            if stride and stride == step and inner in self.phase.inner and self._is_outer(loop)
        )
        return tuple(dict.fromkeys(pairs))

    def _is_outer(self, loop: int) -> bool:
        return loop < len(self.phase.outer) and self.phase.outer[loop] >= 0

    def _values(self, loops: tuple[int, ...], unrolled: list[int]) -> float:
        """How many results an op has in the unrolled loops. Overlapping windows share those of an input's elements."""
        count = math.prod([unrolled[loop] for loop in loops])
        if len(loops) < len(self.extents):
            for loop, inner in self.windows:
                if loop in loops and inner in loops:
                    count *= (unrolled[loop] + unrolled[inner] - 1) / (unrolled[loop] * unrolled[inner])
        return count

    def streams(self, access: StridedAccess) -> bool:
        """Whether every loop moves the access, so that no register tile can share what it loads."""
        return len(access.loops) == len(self.extents)

    def footprint(self, access: StridedAccess) -> float:
        """The most bytes that an access reaches in the whole phase."""
        return access.bytes * math.prod(self.extents[loop] for loop in access.loops)

    def iterations(self, trips: list[int]) -> int:
        """The iterations of the phase's rolled loops, at every depth."""
        return sum(math.prod(trips[: loop + 1]) for loop, count in enumerate(trips) if count > 1)

    def copies(self, schedule: Schedule, number: int) -> float:
        """The factor by which the remainders of its loops enlarge the phase's code."""
        total = 1.0
        for loop, unroll in zip(self.phase.inner, schedule.unroll[number], strict=True):
            extent = self.phase.extents[loop]
            # The remainder of a dynamic loop is a rolled loop of one step.
            remainder = extent % unroll if isinstance(extent, int) else min(unroll - 1, 1)
            total *= 1 + remainder / unroll
        return total

    def accumulators(self, unrolled: list[int]) -> int:
        """The registers that a reduction carries. Other phases have none."""
        outer = self.phase.outer
        return sum(math.prod(unrolled[n] for n in loops if outer[n] >= 0) for loops in self.phase.varying)


@dataclass(frozen=True)
class Workload:
    structure: Structure
    extents: tuple[int, ...]
    """Those of the outer loops, with a guess for each dynamic one."""
    phases: tuple[PhaseWork, ...]

    @staticmethod
    def of(structure: Structure, instructions: InstructionCounts) -> "Workload":
        largest = max(structure.phases, key=lambda phase: (len(phase.extents), _static_points(phase)))
        unknown = sum(not isinstance(size, int) for size in largest.extents)
        share = (_TYPICAL_POINTS / max(_static_points(largest), 1)) ** (1 / max(unknown, 1))
        guess = max(int(share), _LEAST_GUESS // max(unknown, 1))
        phases = [_phase_work(structure, phase, guess, instructions) for phase in structure.phases]
        outer = tuple(max(size, 1) if isinstance(size, int) else guess for size in structure.extents)
        return Workload(structure, outer, tuple(phases))

    @cached_property
    def vector_lengths(self) -> list[int]:
        """For each outer loop, the neighbours that fill a vector in every phase."""
        lengths = [1] * len(self.extents)
        for work in self.phases:
            for outer, length in zip(work.phase.outer, work.vector_lengths, strict=True):
                if outer >= 0:
                    lengths[outer] = max(lengths[outer], length)
        return lengths

    @cached_property
    def reuses_loads(self) -> bool:
        """Whether its largest phase streams nothing. That holds for a matmul, and not for a matrix-vector product."""
        work = max(self.phases, key=lambda work: math.prod(work.extents))
        return not any(work.streams(access) for access, _ in work.accesses)

    def workgroups(self, schedule: Schedule) -> int:
        spans = zip(self.extents, schedule.workitems, schedule.registers, strict=True)
        return math.prod(-(-extent // (workitems * registers)) for extent, workitems, registers in spans)

    def held(self, schedule: Schedule, number: int) -> Counter[StridedAccess]:
        """The loads of a phase that are still in registers, since an earlier phase unrolled the same rows."""
        held = Counter[StridedAccess]()
        if number > 0:
            unrolled, trips = self.phases[number].factors(schedule, number)
            is_unrolled = all(count == 1 for count in trips)
            for other, earlier in enumerate(self.phases[:number]):
                if is_unrolled and earlier.factors(schedule, other) == (unrolled, trips):
                    held |= Counter({access: count for access, count in earlier.accesses if not access.stores})
        return held and held & Counter(dict(self.phases[number].accesses))

    def accesses(self, schedule: Schedule, number: int) -> Iterator[tuple[StridedAccess, int]]:
        """A phase's accesses, less the loads that are `held`."""
        held = self.held(schedule, number)
        accesses = self.phases[number].accesses
        return ((access, count - held[access]) for access, count in accesses if count > held[access])

    def iterations(self, schedule: Schedule) -> int:
        """The iterations of one workitem's rolled loops."""
        return sum(work.iterations(work.factors(schedule, number)[1]) for number, work in enumerate(self.phases))

    def memory_order(self) -> list[int]:
        """The outer loops, from the one that moves farthest in the results to the one that is contiguous."""
        reach = [0.0] * len(self.extents)
        for work in self.phases:
            for loop, stride in (pair for access, _ in work.accesses if access.stores for pair in access.strides):
                if (outer := work.phase.outer[loop]) >= 0:
                    reach[outer] = max(reach[outer], abs(stride) if stride else math.inf)
        return sorted(range(len(reach)), key=lambda loop: -reach[loop])


def _static_points(phase: Phase) -> int:
    return math.prod(size for size in phase.extents if isinstance(size, int))


def _phase_work(structure: Structure, phase: Phase, guess: int, instructions: InstructionCounts) -> PhaseWork:
    found = probe(structure, phase)
    arithmetic = Counter[tuple[int, ...]]()
    carries = Counter[tuple[int, ...]]()
    for op, loops in found.ops:
        arithmetic[tuple(sorted(loops))] += instructions.of(op)
    for fold, loops in zip(phase.folds or (), phase.varying, strict=False):
        key = tuple(sorted({*loops, *phase.inner}))
        if phase.online:
            arithmetic[key] += instructions.of(fold.op)  # The probe holds only the terms of an online reduction.
        if fold.factors is not None and is_float(fold.type):
            arithmetic[key] -= 1  # A product and the sum that takes it are one instruction.
    if moved := [fold.carry for fold in phase.folds or () if fold.carry is not None]:
        for op, loops in probe(structure, phase, moved).ops:
            carries[tuple(sorted(loops.difference(phase.inner)))] += instructions.of(op)
    extents = tuple(max(size, 1) if isinstance(size, int) else guess for size in found.extents)
    accesses = Counter(map(StridedAccess.of, found.transfers))
    lengths = tuple(vector_length(structure, phase, loop) for loop in range(len(phase.extents)))
    return PhaseWork(
        phase, extents, tuple(arithmetic.items()), tuple(carries.items()), tuple(accesses.items()), lengths
    )


def repeats(loops: tuple[int, ...], trips: list[int]) -> int:
    """How often an op that depends on `loops` runs, after loop-invariant code motion."""
    deepest = max((loop for loop in loops if trips[loop] > 1), default=-1)
    return math.prod(trips[: deepest + 1])


def distinct(access: StridedAccess, unrolled: list[int]) -> tuple[int, int]:
    """How many elements the unrolled loops reach, and how long their runs of neighbours are."""
    count = run = step = span = 1
    if access.periods:
        unrolled = unrolled.copy()
        for loop, period in access.periods:
            if unrolled[loop] % period == 0:
                unrolled[loop] //= period
    walks = [(abs(stride) if stride else FAR, unrolled[loop]) for loop, stride in access.strides if unrolled[loop] > 1]
    for stride, steps in sorted(walks):
        if stride < FAR and stride % step == 0 and stride <= span * step:
            span += stride // step * (steps - 1)  # Windows that overlap, as in a convolution.
        else:
            count *= span
            step = stride
            span = steps
        if step == 1:
            run = span
    return count * span, run
