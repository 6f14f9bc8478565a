"""Schedules for drivers that run shaders on the CPU: a workgroup is one SIMD register, and loads dominate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from irflow.codegen.space import plain_schedule, with_team
from irflow.codegen.structure import Role
from irflow.codegen.workload import Workload, distinct, repeats
from irflow.dialects.kernel import Schedule
from irflow_runtime.target import Target


@dataclass(frozen=True)
class Driver:
    """Times, in units of one arithmetic instruction."""

    gather: float
    """A load of one word whose address differs between lanes."""
    broadcast: float
    """A load of one word whose address does not."""
    address: float
    store: float
    carry: float
    """Taking one value round a loop."""
    iteration: float
    workgroup: float
    barrier: float
    compile: float
    """Compiling one instruction, spread over the calls that a program is expected to get."""


_FOUR_LANES = Driver(30, 30, 4, 30, 4, 20, 200, 1000, 3000)
_EIGHT_LANES = Driver(30, 4, 4, 40, 1, 10, 200, 400, 3000)
_THREADS = 8
_MAX_CODE = 2500


class SoftwareModel:
    def __init__(self, workload: Workload, target: Target) -> None:
        self.workload, self.lanes = workload, min(target.subgroup_size, 16)
        self.driver = _FOUR_LANES if target.subgroup_size <= 4 else _EIGHT_LANES

    def seeds(self) -> Iterator[Schedule]:
        workload, order = self.workload, self.workload.memory_order()
        for loop in reversed(order):
            workitems, left = [1] * len(order), self.lanes
            for other in (loop, *(other for other in reversed(order) if other != loop)):
                workitems[other] = min(left, workload.extents[other])
                left //= workitems[other]
            yield plain_schedule(workload, workitems, order)
        yield from with_team(workload, plain_schedule(workload, [1] * len(order), order), self.lanes)

    def adapt(self, schedule: Schedule) -> Schedule:
        return schedule

    def cost(self, schedule: Schedule) -> float:
        driver, time, code = self.driver, self.driver.workgroup, 0.0
        for number, work in enumerate(self.workload.stages):
            stage, (unrolled, trips) = work.stage, work.factors(schedule, number)
            lanes = {n for n, outer in enumerate(stage.outer) if outer >= 0 and schedule.workitems[outer] > 1}
            if divided := schedule.team > 1 and schedule.team_loops[number] >= 0:
                lanes.add(stage.inner[schedule.team_loops[number]])
            spent, size = work.instructions(unrolled, trips)
            time += spent
            for access, copies in work.accesses:
                loops = [loop for loop, _ in access.strides]
                count, run = distinct(access, unrolled)
                words = count * (access.bytes / 4 if run * access.bytes >= 4 else 3 if access.stores else 1)
                word = driver.store if access.stores else driver.broadcast if lanes.isdisjoint(loops) else driver.gather
                addresses = words / 4 if run * access.bytes >= 16 and access.aligned else words
                size += copies * words * 8
                time += copies * (words * word + addresses * driver.address) * repeats(loops, trips)
            carried = work.accumulators(unrolled) if stage.role is Role.REDUCE else 0
            rounds = sum(math.prod(trips[: loop + 1]) for loop in stage.inner if trips[loop] > 1)
            time += rounds * (driver.iteration + carried * driver.carry)
            if divided and stage.role is Role.REDUCE:
                time += driver.barrier + carried * schedule.team * driver.gather
            ragged = sum(work.extents[loop] % unrolled[loop] > 0 for loop in stage.inner)
            code += (size + 4 * carried * sum(count > 1 for count in trips)) * (1 + ragged / 2)
        groups = self.workload.workgroups(schedule)
        return time * (groups + _THREADS / 2) + code * driver.compile * (1 + (code / _MAX_CODE) ** 4) / 1000 * 1
