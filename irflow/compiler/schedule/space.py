"""The schedules worth trying for a kernel, and the steps that lead from one to the next."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import TypeVar

from irflow.compiler.dialects.kernel import INNER, Schedule
from irflow.compiler.kernel.shared_tiles import promoted
from irflow.compiler.kernel.structure import Role
from irflow.compiler.schedule.workload import PhaseWork, Workload

T = TypeVar("T")
_MAX_FACTOR = 64
_MAX_WINDOW = 8


def plain_schedule(workload: Workload, workitems: Sequence[int], order: Sequence[int]) -> Schedule:
    """One point for each workitem, and no inner loop distributed or unrolled: legal for every kernel."""
    phases = workload.structure.phases
    return Schedule(
        workitems=tuple(workitems),
        registers=(1,) * len(order),
        vector=(1,) * len(order),
        order=(*order, INNER),
        inner_workitems=1,
        distributed_loops=(-1,) * len(phases),
        unroll=tuple((1,) * len(phase.inner) for phase in phases),
    )


def with_inner_workitems(workload: Workload, schedule: Schedule, count: int) -> Iterator[Schedule]:
    """The schedule with `count` inner workitems, if any phase has a loop that they can divide."""
    loops = tuple(_loop_to_distribute(work, count) for work in workload.phases)
    if max(loops) >= 0:
        schedule = replace(schedule, inner_workitems=count, distributed_loops=loops)
        yield schedule
        yield from with_rows_in_registers(workload, schedule)


def with_rows_in_registers(workload: Workload, schedule: Schedule) -> Iterator[Schedule]:
    """Every inner loop unrolled, so that several phases load a short row once. No single step leads here."""
    unroll: list[tuple[int, ...]] = []
    for number, work in enumerate(workload.phases):
        factors: list[int] = []
        for position, loop in enumerate(work.phase.inner):
            factor, remainder = divmod(work.extents[loop], schedule.workitems_on(number, position))
            if remainder or not isinstance(work.phase.extents[loop], int):
                return
            factors.append(factor)
        if math.prod(factors) > _MAX_FACTOR:
            return
        unroll.append(tuple(factors))
    if sum(len(factors) > 0 for factors in unroll) > 1:
        yield replace(schedule, unroll=tuple(unroll))


def with_sliding_window(workload: Workload, schedule: Schedule) -> Iterator[Schedule]:
    """A row of a window unrolled, for neighbours that share most of it. Neither half of that pays on its own."""
    for number, work in enumerate(workload.phases):
        for loop, inner in work.windows:
            outer = work.phase.outer[loop]
            is_small = isinstance(work.phase.extents[inner], int) and work.extents[inner] <= _MAX_WINDOW
            if is_small and schedule.workitems[outer] == 1:
                registers = _put(schedule.registers, outer, min(work.extents[loop], _MAX_WINDOW))
                unroll = _put(schedule.unroll[number], work.phase.inner.index(inner), work.extents[inner])
                unrolled = _put(schedule.unroll, number, unroll)
                yield replace(schedule, registers=registers, vector=registers, unroll=unrolled)


def _loop_to_distribute(work: PhaseWork, workitems: int) -> int:
    """The position of the innermost of the inner loops that keep the most workitems busy, or -1."""
    phase = work.phase
    if phase.scratch_loops:
        loops = phase.scratch_loops
    elif phase.folds or phase.role is not Role.REDUCE:
        loops = phase.inner
    elif phase.associative:
        loops = phase.inner[:1]
    else:
        return -1
    best = max(reversed(loops), key=lambda loop: min(work.extents[loop], workitems), default=None)
    return -1 if best is None else phase.inner.index(best)


@cache
def _tile_sizes(extent: int, workitems: int, is_static: bool) -> tuple[int, ...]:
    """For a loop that `workitems` share: powers of two, and sizes that leave little over."""
    share = -(-extent // workitems)
    if not is_static:
        # The extent is a guess, so no size should be fitted to it: round it down to a power of two.
        share = 1 << (max(extent // workitems, 1).bit_length() - 1)
    sizes = {1, 2, 4, 8, 16, 32, 64}
    sizes.update(-(-share // tiles) for tiles in range(1, 5))
    sizes.update(size for size in (3, 5, 6, 7, 12, 14, 24, 28, 48) if share % size == 0)
    return tuple(sorted(size for size in sizes if size <= min(share, _MAX_FACTOR)))


def _nearby(sizes: tuple[int, ...], current: int) -> tuple[list[int], list[int]]:
    """The smaller ones down to a half, and the larger ones up to four times."""
    smaller = [size for size in sizes if current / 2 <= size < current]
    larger = [size for size in sizes if current < size <= 4 * current]
    return smaller, larger


def _put(values: tuple[T, ...], position: int, value: T) -> tuple[T, ...]:
    return (*values[:position], value, *values[position + 1 :])


def moves(workload: Workload, schedule: Schedule) -> Iterator[Schedule]:
    """The schedules that differ in one factor by a step or two, or that trade one register factor for another."""
    for registers in _register_moves(workload, schedule):
        yield replace(schedule, registers=registers, vector=registers)
    for number, work in enumerate(workload.phases):
        if number in promoted(workload.structure, schedule):
            continue
        for unroll in _unroll_moves(work, schedule, number):
            yield replace(schedule, unroll=_put(schedule.unroll, number, unroll))


def _register_moves(workload: Workload, schedule: Schedule) -> Iterator[tuple[int, ...]]:
    registers = schedule.registers
    nearby: list[tuple[list[int], list[int]]] = []
    for loop, extent in enumerate(workload.structure.extents):
        sizes = _tile_sizes(workload.extents[loop], schedule.workitems[loop], isinstance(extent, int))
        nearby.append(_nearby(sizes, registers[loop]))
    for loop, (smaller, larger) in enumerate(nearby):
        for size in smaller + larger:
            yield _put(registers, loop, size)
        up_to_double = [size for size in larger if size <= 2 * registers[loop]]
        for other, (other_smaller, _) in enumerate(nearby):
            if other != loop and other_smaller:
                shrunk = _put(registers, other, other_smaller[0])
                yield from (_put(shrunk, loop, size) for size in up_to_double)


def _unroll_moves(work: PhaseWork, schedule: Schedule, number: int) -> Iterator[tuple[int, ...]]:
    unroll = schedule.unroll[number]
    for position, loop in enumerate(work.phase.inner):
        is_static = isinstance(work.phase.extents[loop], int)
        sizes = _tile_sizes(work.extents[loop], schedule.workitems_on(number, position), is_static)
        for size in chain(*_nearby(sizes, unroll[position])):
            yield _put(unroll, position, size)


def regroupings(workload: Workload, schedule: Schedule) -> Iterator[Schedule]:
    """The schedules in which one loop has twice or half the workitems, perhaps at the expense of another."""
    workitems = schedule.workitems
    for loop, count in enumerate(workitems):
        if count % 2 == 0:
            yield replace(schedule, workitems=_put(workitems, loop, count // 2))
        if count < workload.extents[loop]:
            more = _put(workitems, loop, 2 * count)
            yield replace(schedule, workitems=more)
            for other, others in enumerate(workitems):
                if other != loop and others % 2 == 0:
                    yield replace(schedule, workitems=_put(more, other, others // 2))
            if schedule.inner_workitems > 2 and schedule.inner_workitems % 2 == 0:
                yield replace(schedule, workitems=more, inner_workitems=schedule.inner_workitems // 2)


def spread(extents: Sequence[int], loops: Sequence[int], count: int, run: int = 1) -> list[int]:
    """Distributes up to `count` workitems over `loops`, in order and in powers of two.

    On the first loop each takes `run` positions.
    """
    workitems = [1] * len(extents)
    for number, loop in enumerate(loops):
        share = -(-extents[loop] // (run if number == 0 else 1))
        workitems[loop] = min(count, 1 << (share - 1).bit_length())
        # A loop that would leave a quarter of its workitems idle takes fewer.
        while workitems[loop] > 1 and 4 * share < 3 * math.ceil(share / workitems[loop]) * workitems[loop] + 1:
            workitems[loop] //= 2
        count //= workitems[loop]
    return workitems
