"""Schedules for drivers that run shaders on the CPU: a subgroup is one SIMD register, and loads dominate."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from irflow.compiler.device.model import moves_longs
from irflow.compiler.device.schedule_prices import CompileTerms, LoopTerms, RunTerms, SoftwarePrices
from irflow.compiler.dialects.kernel import Schedule
from irflow.compiler.kernel.geometry import distributed_loop
from irflow.compiler.schedule.space import (
    moves,
    plain_schedule,
    with_inner_workitems,
    with_rows_in_registers,
    with_sliding_window,
)
from irflow.compiler.schedule.workload import FAR, PhaseWork, StridedAccess, Workload, distinct, repeats
from irflow_runtime.target import Target

_Terms = TypeVar("_Terms", RunTerms, CompileTerms, LoopTerms)
_SHORT_LOOP = 256
"""One workgroup may cover a loop this short exactly, where a power of two would leave many workitems idle."""


@dataclass
class _Words:
    """Words moved, by the kind of access. Those in vectors of 64-bit integers may count for less."""

    gathers: float = 0.0
    broadcasts: float = 0.0
    stores: float = 0.0

    def add(self, words: float, stores: bool, uniform: bool) -> None:
        if stores:
            self.stores += words
        elif uniform:
            self.broadcasts += words
        else:
            self.gathers += words

    @property
    def total(self) -> float:
        return self.gathers + self.broadcasts + self.stores


@dataclass
class _Memory:
    """The memory accesses of one phase, for one subgroup."""

    executed: _Words
    in_code: _Words
    in_loop: _Words
    """Those in the code of the innermost rolled loop."""
    scattered: float = 0.0
    addresses: float = 0.0
    cache_lines: float = 0.0
    cache_misses: float = 0.0


def _total(counts: _Terms, prices: _Terms) -> float:
    return sum(map(operator.mul, vars(counts).values(), vars(prices).values()))


class SoftwareCostModel:
    def __init__(self, workload: Workload, target: Target, prices: SoftwarePrices, kernels: int) -> None:
        if prices.products is not None and workload.reuses_loads:
            prices = prices.products
        self.workload = workload
        self.prices = prices
        self.lanes = min(target.subgroup_size, prices.max_lanes)
        self._vector_share = prices.long_vectors if moves_longs(target) else 1
        share = prices.compile_budget / kernels**prices.compile_budget_exponent
        self.compile_budget = max(prices.min_compile_budget, share)

    def seeds(self) -> Iterator[Schedule]:
        """Workgroups of one subgroup, whose lanes lie along each outer loop in turn, and then along an inner loop."""
        workload = self.workload
        order = workload.memory_order()
        for loop in reversed(order):
            workitems = [1] * len(order)
            lanes_left = self.lanes
            for other in (loop, *(other for other in reversed(order) if other != loop)):
                workitems[other] = min(lanes_left, workload.extents[other])
                lanes_left //= workitems[other]
            plain = plain_schedule(workload, workitems, order)
            yield plain
            yield from with_rows_in_registers(workload, plain)
            yield from with_sliding_window(workload, plain)
        yield from with_inner_workitems(workload, plain_schedule(workload, [1] * len(order), order), self.lanes)

    def moves(self, schedule: Schedule) -> Iterator[Schedule]:
        yield from moves(self.workload, schedule)
        has_epilogue = len(self.workload.phases) > 1 and max(schedule.registers, default=1) > 1
        if has_epilogue and self.prices.rolled_stores is not None:
            yield from (replace(schedule, store_run=run) for run in (0, 1, 4) if run != schedule.store_run)
        # The subgroups of a workgroup run one after another, so more of them make longer runs of memory.
        busy = [loop for loop, count in enumerate(schedule.workitems) if count > 1]
        if schedule.inner_workitems == 1 and len(busy) == 1 and busy[0] in self._streaming_loops:
            [loop] = busy
            factors = [2, 4, 16]
            if (extent := self.workload.extents[loop]) <= _SHORT_LOOP:
                factors.append(-(-extent // schedule.workgroup_tile[loop]))
            for factor in factors:
                workitems = tuple(count * factor if count > 1 else 1 for count in schedule.workitems)
                yield replace(schedule, workitems=workitems)

    @cached_property
    def _streaming_loops(self) -> set[int]:
        """The outer loops along which no access jumps."""
        jumps = {
            outer
            for work in self.workload.phases
            for access, _ in work.accesses
            for loop, outer in enumerate(work.phase.outer)
            if dict(access.strides).get(loop, 0) not in (-1, 0, 1)
        }
        return set(range(len(self.workload.extents))) - jumps

    def adapt(self, schedule: Schedule) -> Schedule:
        return schedule

    def cost(self, schedule: Schedule) -> float:
        """Nanoseconds of processor time for one call, with its share of the driver's compile time."""
        prices = self.prices
        phases = self.counts(schedule)
        time = sum(_total(run, prices.run) for run, _ in phases)
        # On average, half of the threads are idle while the last workgroups run.
        time *= self.subgroups(schedule) * (self.workload.workgroups(schedule) + prices.threads / 2)
        if schedule.store_run:
            time *= prices.rolled_stores or 1
        compile_microseconds = sum(_total(code, prices.compile) for _, code in phases)
        time += 1000 * compile_microseconds / prices.expected_calls
        return time * (1 + (compile_microseconds / self.compile_budget) ** 4 / 8)

    def subgroups(self, schedule: Schedule) -> int:
        return -(-schedule.workgroup_size // self.lanes)

    def counts(self, schedule: Schedule) -> list[tuple[RunTerms, CompileTerms]]:
        """For each phase: what one subgroup does, and what the code holds."""
        return [self._phase_counts(schedule, number, work) for number, work in enumerate(self.workload.phases)]

    def _phase_counts(self, schedule: Schedule, number: int, work: PhaseWork) -> tuple[RunTerms, CompileTerms]:
        prices = self.prices
        unrolled, trips = work.factors(schedule, number)
        arithmetic, size = work.instructions(unrolled, trips)
        memory = self._memory(schedule, number, unrolled, trips)
        accumulators = work.accumulators(unrolled)
        iterations = work.iterations(trips)
        is_first = number == 0
        # After a distributed reduction, each workitem gathers the accumulators of all.
        is_distributed = distributed_loop(schedule, work.phase, number) is not None
        exchanged = accumulators * schedule.inner_workitems if is_distributed else 0
        rounds = math.prod(trips)
        loop = LoopTerms(
            arithmetic=size,
            gathers=memory.in_loop.gathers,
            broadcasts=memory.in_loop.broadcasts,
            stores=memory.in_loop.stores,
            hoisted=memory.in_code.total - memory.in_loop.total,
            carried_values=accumulators,
        )
        run = RunTerms(
            arithmetic=arithmetic,
            gathers=memory.executed.gathers + exchanged,
            broadcasts=memory.executed.broadcasts,
            stores=memory.executed.stores,
            scattered=memory.scattered,
            addresses=memory.addresses,
            cache_lines=memory.cache_lines,
            cache_misses=memory.cache_misses,
            carried_values=iterations * accumulators,
            chained_steps=rounds * max(work.extents[len(work.phase.extents) :], default=0),
            iterations=iterations + (prices.prologue_iterations if is_first else 0),
            barriers=1 if exchanged else 0,
            uncached_instructions=max(_total(loop, prices.loop) - prices.cached_instructions, 0) * rounds,
            workgroup_starts=1 / self.subgroups(schedule) if is_first else 0,
        )

        words = memory.in_code
        words.gathers += exchanged
        copies = work.copies(schedule, number)
        rolled_loops = sum(count > 1 for count in trips)
        live_values = accumulators or math.prod(schedule.registers) / 2
        code = CompileTerms(
            arithmetic=copies * (size + accumulators * rolled_loops),
            gathers=copies * words.gathers,
            broadcasts=copies * words.broadcasts,
            stores=copies * words.stores,
            register_pressure=copies * (words.total * live_values / 1000),
            load_pairs=copies * ((words.gathers + words.broadcasts) ** 2 / 1000),
        )
        return run, code

    def _memory(self, schedule: Schedule, number: int, unrolled: list[int], trips: list[int]) -> _Memory:
        prices = self.prices
        work = self.workload.phases[number]
        lane_loops = {n for n, outer in enumerate(work.phase.outer) if outer >= 0 and schedule.workitems[outer] > 1}
        if (distributed := distributed_loop(schedule, work.phase, number)) is not None:
            lane_loops.add(distributed)
        memory = _Memory(_Words(), _Words(), _Words())
        rounds = math.prod(trips)
        for access, copies in self.workload.accesses(schedule, number):
            elements, run = distinct(access, unrolled)
            run_bytes = run * access.bytes
            words = copies * elements * _words_per_element(access, run_bytes)
            is_vector = run_bytes % 16 == 0 and access.aligned
            components = words * self._vector_share if is_vector else words
            times = repeats(access.loops, trips)
            executed = words * times
            uniform = not access.stores and lane_loops.isdisjoint(access.loops)
            memory.in_code.add(components, access.stores, uniform)
            memory.executed.add(components * times, access.stores, uniform)
            if times == rounds:
                memory.in_loop.add(components, access.stores, uniform)
            if _bytes_between_lanes(access, lane_loops, unrolled) >= 4 * prices.cache_line_words:
                memory.scattered += components * times
            memory.addresses += executed / 4 if is_vector else executed

            touched = executed if uniform else executed * self.lanes
            span = _contiguous_words(access, work, schedule)
            words_per_line = min(span, prices.cache_line_words)
            memory.cache_lines += touched / words_per_line
            if work.streams(access) and math.prod(work.extents) * access.bytes > prices.cache_bytes:
                memory.cache_misses += touched / max(span / prices.unprefetched_lines, words_per_line)
        return memory


def _words_per_element(access: StridedAccess, run_bytes: float) -> float:
    """A narrow element on its own costs a whole word to load, and four to store."""
    if run_bytes % 4 == 0 and access.packs:
        return access.bytes / 4
    return 4 if access.stores else 1


def _bytes_between_lanes(access: StridedAccess, lane_loops: set[int], unrolled: list[int]) -> float:
    """About how far apart the nearest lanes are. 0 if all have the same address."""
    steps = (abs(stride or FAR) * unrolled[loop] for loop, stride in access.strides if loop in lane_loops)
    return access.bytes * min(steps, default=0)


def _contiguous_words(access: StridedAccess, work: PhaseWork, schedule: Schedule) -> float:
    """The length of the runs of memory that one workgroup uses."""
    span = 1
    for stride, loop in sorted((abs(stride), loop) for loop, stride in access.strides if stride):
        outer = work.phase.outer[loop] if loop < len(work.phase.outer) else -1
        steps = work.extents[loop] if outer < 0 else schedule.workitems[outer] * schedule.registers[outer]
        if stride <= span:
            span += stride * (steps - 1)
    return max(span * access.bytes / 4, 1)
