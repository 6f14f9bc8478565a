"""Turns each scheduled kernel into the scalar loops of one workitem."""

import dataclasses
import math
from typing import cast

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.passes import ModulePass

from irflow.compiler.dialects import flow, kernel
from irflow.compiler.dialects.kernel import Schedule
from irflow.compiler.dialects.types import I32, Size, element_type, storage_bytes
from irflow.compiler.ir import scalar_ops as ops
from irflow.compiler.ir.index import Index, linearize
from irflow.compiler.ir.values import kernels_of, loop_of, target_of
from irflow.compiler.kernel.elements import Elements
from irflow.compiler.kernel.geometry import inner_is_subgroup
from irflow.compiler.kernel.legality import has_matrix_totals, schedule_of
from irflow.compiler.kernel.probe import probe
from irflow.compiler.kernel.shared_tiles import pool_bytes, promoted
from irflow.compiler.kernel.structure import Role, Structure
from irflow.compiler.kernel.writer import Writer, erase_unused
from irflow.compiler.tile.accumulate import Reduction
from irflow.compiler.tile.grid import workgroup_number, workgroup_position
from irflow.compiler.tile.loop_kernel import tile_loop_kernel
from irflow.compiler.tile.loops import Chunks, InnerLoops, RegisterTile
from irflow.compiler.tile.matrices import MatrixTile
from irflow.compiler.tile.nested import NestedReduction
from irflow.compiler.tile.online import OnlineReduction
from irflow.compiler.tile.promotion import PromotedReduction
from irflow_runtime.kernel import Count
from irflow_runtime.target import Target


class TileKernels(ModulePass):
    """One mechanism for every kernel: a matmul, a softmax and an addition differ only in maps and schedule.

    %y = linalg.generic ... { arith.addf %total, %x }; kernel.output %y, %out

    %totals = kernel.alloc : memref<4xf32, 6>
    scf.for %k ... { scf.for %r ... { ... kernel.load %in[...] ... } {kernel.unroll} }
    scf.for %r ... { kernel.store %out[...], ... } {kernel.unroll}
    """

    name = "tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        for function in kernels_of(op):
            tile_kernel(function, target)


def tile_kernel(function: func.FuncOp, target: Target) -> None:
    if loop_of(function) is not None:
        return tile_loop_kernel(function, target)
    structure = Structure.of(function)
    schedule = schedule_of(structure, target)
    old = function.body.block
    block = Block(arg_types=old.arg_types)
    writer = Writer(block)
    writer.location = function.location
    elements = Elements(structure, writer, dict(zip(old.args, block.args, strict=True)))
    workgroups = Count(0) if structure.is_empty else _Tiler(elements, schedule, target).write()
    writer.insert(func.ReturnOp())
    erase_unused(block)
    scatters = [phase for phase in structure.phases if phase.role is Role.SCATTER]
    launch = kernel.Launch(
        workitems=schedule.workgroup_size,
        workgroups=dataclasses.astuple(workgroups),
        iterations=tuple(map(dataclasses.astuple, writer.iterations)),
        flops=dataclasses.astuple(_flops(elements)),
        traffic=dataclasses.astuple(_traffic(elements)),
        subgroup_size=schedule.lanes if _fixes_subgroups(schedule, target) else 0,
        updated=tuple(old.args.index(phase.stores[0].buffer) for phase in scatters),
    )
    function.attributes[kernel.LAUNCH] = kernel.LaunchAttr(launch)
    function.body.detach_block(old)
    function.body.add_block(block)


def _fixes_subgroups(schedule: Schedule, target: Target) -> bool:
    """Whether results depend on which workitems form a subgroup. Otherwise the driver is free to choose."""
    return bool(schedule.matrix) or (target.subgroup_arithmetic and inner_is_subgroup(schedule, target))


class _Tiler:
    def __init__(self, elements: Elements, schedule: Schedule, target: Target) -> None:
        self.elements = elements
        self.schedule = schedule
        self.target = target
        self.writer = elements.writer
        self.structure = elements.structure

    def write(self) -> Count:
        """Writes the whole kernel, and returns how many workgroups it needs."""
        writer = self.writer
        schedule = self.schedule
        # No workgroup runs unless every outer loop has a step.
        extents = [self.elements.size(size, low=1) for size in self.structure.extents]
        spans = schedule.workgroup_tile
        counts = [(extent + (span - 1)) // span for extent, span in zip(extents, spans, strict=True)]
        workitem = self._workitem()
        number, inside = workgroup_number(writer, math.prod(counts, start=Index(1)))
        with writer.when(inside):
            groups = workgroup_position(writer, schedule, number, counts)
            if has_matrix_totals(self.structure, schedule):
                tile = MatrixTile(writer, schedule, extents, groups, workitem, self.structure)
            else:
                tile = RegisterTile(writer, schedule, extents, groups, workitem)
            if schedule.peel and any(tile.ragged):
                self._peel(tile, groups)
            else:
                self._phases(tile)
        return _count(self.elements, list(zip(self.structure.extents, spans, strict=True)))

    def _workitem(self) -> Index:
        writer = self.writer
        schedule = self.schedule
        if not _fixes_subgroups(schedule, self.target):
            return writer.id(kernel.Id.WORKITEM, schedule.workgroup_size)
        subgroup = writer.id(kernel.Id.SUBGROUP, math.prod(schedule.subgroups))
        return subgroup * schedule.lanes + writer.id(kernel.Id.LANE, schedule.lanes)

    def _peel(self, tile: RegisterTile, groups: list[Index]) -> None:
        writer = self.writer
        wholes = [extent // span for extent, span in zip(tile.extents, tile.spans, strict=True)]
        whole = writer.all([writer.less(group, count) for group, count in zip(groups, wholes, strict=True)])
        if whole is not False:
            with writer.when(whole):
                groups = [group.minimum(count - 1).maximum(0) for group, count in zip(groups, wholes, strict=True)]
                self._phases(RegisterTile(writer, self.schedule, tile.extents, groups, tile.workitem, whole=True))
        with writer.when(writer.negate(whole)):
            self._phases(tile)

    def _phases(self, tile: RegisterTile) -> None:
        contractions = promoted(self.structure, self.schedule)
        pool = self.writer.alloc(kernel.Space.SHARED, I32, pool_bytes(self.structure, self.schedule) // 4)
        for number, phase in enumerate(self.structure.phases):
            self.writer.location = phase.op.location
            inner_loops = InnerLoops(tile, self.elements, number)
            if number in contractions:
                kind = NestedReduction if contractions[number].scores else PromotedReduction
                kind(inner_loops, self.target, contractions[number], pool).write()
            elif phase.role is Role.REDUCE:
                (OnlineReduction if phase.online else Reduction)(inner_loops, self.target).write()
            else:
                if self.schedule.store_run and number and self.structure.phases[number - 1].role is Role.REDUCE:
                    self._spill(tile)
                self._store(inner_loops)

    def _spill(self, tile: RegisterTile) -> None:
        """Moves the results of reductions from registers to private arrays, which a rolled loop can index."""
        writer = self.writer
        resident = self.elements.resident
        depth = writer.depth
        in_registers = [p for p in self.structure.phases if p.role is Role.REDUCE and not p.scratch_loops]
        for phase in in_registers:
            for result, varying in zip(phase.op.results, phase.varying, strict=True):
                loops = {phase.outer[loop] for loop in varying}
                array = writer.alloc(kernel.Space.PRIVATE, element_type(result), tile.size(loops))
                with tile.registers(loops):
                    writer.store(array, tile.slot(loops), resident[result](()))
                resident[result] = lambda _, array=array, loops=loops: writer.load(array, tile.slot(loops), since=depth)

    def _store(self, inner_loops: InnerLoops) -> None:
        writer = self.writer
        tile = inner_loops.tile
        phase = inner_loops.phase

        def visit(chunks: Chunks) -> None:
            with tile.registers(phase.outer, guarded=True) as outer, inner_loops.unrolled(chunks) as inner:
                point = inner_loops.point(outer, inner)
                for value, old in phase.stores:
                    buffer = cast(SSAValue, self.elements.arguments[old])
                    if isinstance(phase.op, flow.ScatterOp):
                        self._scatter(phase.op, buffer, point)
                    else:
                        offset = linearize(point, self.elements.shape(value))
                        writer.store(buffer, offset, self.elements.value_at(value, point))

        # Of the workitems that have the same tile, the first stores it, unless they divide a loop of this phase.
        stores = inner_loops.distributed_loop is not None or writer.less(tile.inner_id, 1)
        with writer.when(writer.all([stores, tile.owns(phase.outer)])):
            inner_loops.over(phase.inner, visit)

    def _scatter(self, op: flow.ScatterOp, buffer: SSAValue, point: tuple[Index, ...]) -> None:
        writer = self.writer
        elements = self.elements
        position = [writer.variable(elements.at(index, point)) for index in op.indices]
        shape = elements.shape(op.destination)
        update = elements.value_at(op.updates, point)
        in_bounds: list[SSAValue | bool] = []
        for index, size in zip(position, shape, strict=True):
            in_bounds += [writer.less(-1, index), writer.less(index, size)]
        with writer.when(writer.all(in_bounds)):
            offset = linearize(position, shape)
            if op.unique and not op.combiner.blocks:
                return writer.store(buffer, offset, update)
            operands = [buffer, writer.value(offset)]
            body = Block(arg_types=[update.type])
            with writer.inside(body):
                if op.combiner.blocks:
                    [combined] = elements.apply(op.combiner.block, [body.args[0], update])
                    update = writer.value(combined, update.type)
                writer.insert(flow.YieldOp.create(operands=[update]))
            attributes: dict[str, Attribute] = {} if op.unique else {kernel.ATOMIC: UnitAttr()}
            writer.insert(kernel.UpdateOp.create(operands=operands, attributes=attributes, regions=[Region(body)]))


def _count(elements: Elements, ratios: list[tuple[Size, int]], factor: int = 1) -> Count:
    parts = [elements.trips(size, divisor) for size, divisor in ratios]
    return Count(factor * math.prod(part.factor for part in parts), tuple(t for part in parts for t in part.terms))


def _flops(elements: Elements) -> Count:
    """An estimate of the kernel's arithmetic. With dynamic sizes, only of the part that grows fastest."""
    structure = elements.structure
    flops = [Count(0)]
    for phase in structure.phases:
        found = probe(structure, phase)
        for loops in {loops for _, loops in found.ops}:
            weight = sum(2 if ops.of(op) is ops.FMA else 1 for op, others in found.ops if others == loops)
            flops.append(_count(elements, [(found.extents[loop], 1) for loop in loops], weight))
    terms = max(flops, key=lambda count: (len(count.terms), count.factor)).terms
    return Count(sum(count.factor for count in flops if sorted(count.terms) == sorted(terms)), terms)


def _traffic(elements: Elements) -> Count:
    """An estimate of the bytes moved: the sizes of the buffers, or else a word of each for every outer position."""
    structure = elements.structure
    buffers = [argument for argument in structure.function.body.block.args if isinstance(argument.type, MemRefType)]
    lengths = {buffer: cast(MemRefType[Attribute], buffer.type).get_shape()[0] for buffer in buffers}
    if any(length < 0 for length in lengths.values()):
        return _count(elements, [(size, 1) for size in structure.extents], 4 * len(buffers))
    return Count(sum(storage_bytes(length, element_type(buffer)) for buffer, length in lengths.items()))
