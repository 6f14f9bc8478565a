"""What a stage does at one point of its loops, producers included: the input to every cost estimate."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.dialects import arith, scf
from xdsl.ir import Attribute, Block, Operation, SSAValue

from irflow.codegen.elements import Elements, Position
from irflow.codegen.structure import Role, Stage, Structure
from irflow.codegen.writer import Writer, erase_unused
from irflow.dialects import flow, kernel
from irflow.ir.index import INT32_MAX, Index, Kind, linearize
from irflow.ir.types import INDEX, byte_size, element_type

Loops = frozenset[int]


@dataclass(frozen=True)
class Transfer:
    """A load from global memory, or a store. Variables 0, 1, ... of `offset` are the stage's loops."""

    offset: Index
    element: Attribute
    loops: Loops
    gathered: Loops
    """The loops on which the offset depends through data."""
    stores: bool = False

    @property
    def bytes(self) -> int:
        return byte_size(self.element)

    def stride(self, loop: int) -> int | None:
        """How far a step along `loop` usually moves, looking through clamps; None if that is irregular."""
        return None if loop in self.gathered else _usual_stride(self.offset, loop)


def _usual_stride(index: Index, loop: int) -> int | None:
    total = 0
    for atom, weight in index.terms:
        if atom.kind is Kind.VARIABLE:
            total += weight if atom.number == loop else 0
        elif inner := [operand for operand in atom.operands if loop in operand.variables()]:
            stride = None if atom.kind is Kind.PRODUCT or len(inner) > 1 else _usual_stride(inner[0], loop)
            if stride is None:
                return None
            total += weight * (stride // atom.number if atom.kind is Kind.FLOORDIV else stride)
    return total


@dataclass(frozen=True)
class Probe:
    transfers: tuple[Transfer, ...]
    ops: tuple[tuple[Operation, Loops], ...]
    """Each piece of arithmetic, and the loops along which its result changes."""
    loops: Loops
    """The loops on which the probed values depend."""
    reads_reductions: bool

    def contiguous_loop(self) -> int | None:
        """The loop along which the transfer with the most loops walks through memory."""
        for transfer in sorted(self.transfers, key=lambda transfer: -len(transfer.loops)):
            for loop in sorted(transfer.loops, reverse=True):
                if transfer.stride(loop) in (1, -1):
                    return loop
        return None


class _Recorder(Writer):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.offsets: dict[SSAValue, Index] = {}

    def load(self, buffer: SSAValue, offset: Index, since: int | None = None, epoch: Hashable = None) -> SSAValue:
        value = super().load(buffer, offset, since, epoch)
        self.offsets[value] = offset
        return value


def probe(structure: Structure, stage: Stage, values: Sequence[SSAValue] | None = None) -> Probe:
    """Evaluates the stage, or only some `values` of a reduction's body, with its loops left as variables."""
    key = (stage.op, stage.role, None if values is None else tuple(values))
    if key not in structure.probes:
        structure.probes[key] = _probe(structure, stage, values)
    return structure.probes[key]


def _probe(structure: Structure, stage: Stage, values: Sequence[SSAValue] | None) -> Probe:
    outside, count = structure.function.body.block.args, len(stage.extents)
    block = Block(arg_types=[*[INDEX] * count, *(argument.type for argument in outside)])
    writer = _Recorder(block)
    point = tuple(
        writer.variable(argument, 0, max(size - 1, 0) if isinstance(size, int) else INT32_MAX - 1)
        for argument, size in zip(block.args, stage.extents, strict=False)
    )
    elements = Elements(structure, writer, dict(zip(outside, block.args[count:], strict=True)))
    stand_ins: list[Operation] = []

    def stand_in(type_: Attribute, position: Position) -> SSAValue:
        stand_ins.append(kernel.AllocOp.create(operands=[writer.value(i) for i in position], result_types=[type_]))
        return writer.insert(stand_ins[-1]).results[0]

    for other in structure.stages:
        for result in other.op.results if other.role is Role.REDUCE else ():
            elements.resident[result] = lambda position, type_=element_type(result): stand_in(type_, position)
    stored: list[tuple[Index, Attribute]] = []
    known: dict[SSAValue, SSAValue] = {}
    if stage.nest is not None:
        for argument, loops in zip(stage.nest.body.args[len(stage.nest.inputs) :], stage.varying, strict=True):
            known[argument] = stand_in(argument.type, tuple(point[loop] for loop in loops))
        stand_ins.clear()
        wanted = stage.nest.yielded if values is None else values
        found = elements.evaluate(stage.nest, point, wanted, {**known})
        results = [writer.value(new, old.type) for new, old in zip(found, wanted, strict=True)]
    elif isinstance(stage.op, flow.ScatterOp):
        target = [writer.variable(elements.at(index, point)) for index in stage.op.indices]
        stored.append((linearize(target, elements.shape(stage.op.destination)), element_type(stage.op.updates)))
        results = [elements.value_at(stage.op.updates, point), *map(writer.value, target)]
    else:
        results = [elements.value_at(value, point) for value, _ in stage.stores]
        stored += [(linearize(point, elements.shape(value)), element_type(value)) for value, _ in stage.stores]
    writer.insert(scf.YieldOp(*results))
    erase_unused(block)
    return _summarise(writer, block, count, stored, bool(stand_ins))


def _summarise(
    writer: _Recorder, block: Block, count: int, stored: list[tuple[Index, Attribute]], reads_reductions: bool
) -> Probe:
    loops: dict[SSAValue, Loops] = {block.args[loop]: frozenset([loop]) for loop in range(count)}
    ops: list[tuple[Operation, Loops]] = []
    loads: list[SSAValue] = []
    found: Loops = frozenset()
    for op in block.ops:
        inside = list(op.walk()) if op.regions else [op]
        found = frozenset[int]().union(*(loops.get(operand, ()) for inner in inside for operand in inner.operands))
        for inner in inside:
            loops.update(dict.fromkeys(inner.results, found))
            loops.update((a, found) for region in inner.regions for nested in region.blocks for a in nested.args)
            if isinstance(inner, kernel.LoadOp):
                loads.append(inner.result)
            elif inner.results and not isinstance(inner, kernel.IndexOp | kernel.AllocOp | arith.ConstantOp):
                ops.append((inner, found))

    def transfer(offset: Index, element: Attribute, stores: bool) -> Transfer:
        numbers = set(offset.variables())
        gathered = frozenset[int]().union(*(loops.get(writer.source_of(n), ()) for n in numbers if n >= count))
        return Transfer(offset, element, gathered | {n for n in numbers if n < count}, cast(Loops, gathered), stores)

    transfers = [transfer(writer.offsets[value], value.type, False) for value in loads]
    transfers += [transfer(offset, element, True) for offset, element in stored]
    return Probe(tuple(transfers), tuple(ops), found, reads_reductions)
