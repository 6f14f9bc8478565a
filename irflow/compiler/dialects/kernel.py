"""The ops and attributes of kernels, from bufferization to emission."""

import dataclasses
import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, TypeVar, cast

from xdsl.dialects.builtin import IntegerAttr, MemRefType
from xdsl.ir import Attribute, Data, Dialect, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from irflow.compiler.dialects.formula import FormulaAttr

# Names of attributes on other dialects' ops.
SCHEDULE = "kernel.schedule"
"""On a kernel, after `schedule`."""
LAUNCH = "kernel.launch"
"""On a kernel, after `tile`."""
UNROLL = "kernel.unroll"
"""On an `scf.for` with constant bounds: the emitter repeats its body."""
ENTERED = "kernel.entered"
"""On an `scf.for`: it runs at least once, and as often for each workitem, so its test can follow its body."""
RUN = "kernel.run"
"""On a `kernel.load`: unrolled loops read this many neighbouring elements, which may be one wide load."""
RELAXED = "kernel.relaxed"
"""On a float op that is a step of a reduction: the driver may contract and reorder it. On a division inside an
approximation: it may be a few ULP off. On the exponential of a number up to 0: it may be a few ULP of 1 off.
On a maximum: it may pass over a NaN, and take either zero."""
MUTABLE = "kernel.mutable"
"""On a load or a store of memory that the kernel writes again and again: it happens exactly where it stands."""
ATOMIC = "kernel.atomic"
"""On a `kernel.update`: other workitems may update the same element."""
MATRICES = "kernel.matrices"
"""On a `kernel.alloc` of registers: they are the components of these `Matrices`."""
SUBGROUP = "kernel.subgroup"
"""On a `kernel.barrier` or a `kernel.all_reduce`: only the workitems of one subgroup take part."""

INNER = -1
"""Stands for the inner workitems among the outer loops in `Schedule.order`."""


@dataclass(frozen=True)
class Schedule:
    """How a kernel's loops are spread over the device. Any legal schedule gives the same results.

    Each outer loop is split into workgroups × `workitems` × `registers`. Each inner loop of each
    phase is split into serial × `inner_workitems` (for one loop of the phase) × `unroll`.
    """

    workitems: tuple[int, ...]
    registers: tuple[int, ...]
    vector: tuple[int, ...]
    """For each outer loop, how many of a workitem's positions are neighbours. Workitems interleave such runs."""
    order: tuple[int, ...]
    """The outer loops and `INNER`, from the one that varies slowest among workitems to the fastest."""
    inner_workitems: int
    """How many workitems have the same tile of the outer loops, and divide an inner loop between them."""
    distributed_loops: tuple[int, ...]
    """For each phase, which of its inner loops they divide, or -1."""
    unroll: tuple[tuple[int, ...], ...]
    promote: int = 0
    """If not 0, the factors of each sum of products pass through shared memory, this many reduction steps at a time."""
    matrix: tuple[int, ...] = ()
    """The (M, N, K) of the cooperative matrices that multiply the promoted tiles, if any do."""
    peel: int = 0
    """If 1, workgroups that lie wholly inside the loops run a copy of the code that has no tail handling."""
    subgroups: tuple[int, ...] = ()
    """For each outer loop and last for `INNER`: into how many subgroups its workitems fall. Each owns one tile."""
    pipeline: int = 0
    """If 1, the global loads for the next promoted tiles start before the current ones are multiplied."""
    band: int = 0
    """If not 0, workgroups go down this many rows of tiles before they move along the fastest outer loop."""
    dot: int = 0
    """If 1, products of bytes are summed four at a time, by one instruction."""
    store_run: int = 0
    """If not 0, results are finished and stored in a rolled loop, this many neighbours at a time. That is less code."""

    @property
    def workgroup_size(self) -> int:
        return math.prod(self.workitems) * self.inner_workitems

    @property
    def workgroup_tile(self) -> list[int]:
        """The positions that one workgroup covers on each outer loop."""
        return [count * registers for count, registers in zip(self.workitems, self.registers, strict=True)]

    @property
    def outer_order(self) -> list[int]:
        return [loop for loop in self.order if loop != INNER]

    def subgroups_on(self, loop: int) -> int:
        """On an outer loop, or on `INNER`. Without a subgroup level, the workgroup counts as one."""
        return self.subgroups[loop] if self.subgroups else 1

    def lanes_on(self, loop: int) -> int:
        """The workitems of one subgroup on an outer loop, or on `INNER`."""
        return (self.inner_workitems if loop == INNER else self.workitems[loop]) // self.subgroups_on(loop)

    @property
    def lanes(self) -> int:
        return self.workgroup_size // math.prod(self.subgroups)

    def workitems_on(self, phase: int, position: int) -> int:
        """How many workitems divide the inner loop at `position` of a phase."""
        return self.inner_workitems if position == self.distributed_loops[phase] else 1


CountFields = tuple[int, tuple[tuple[int, int], ...]]
"""The fields of the runtime's `Count`."""


@dataclass(frozen=True)
class Launch:
    """What the runtime's `Kernel` needs to know, besides the code."""

    workitems: int
    workgroups: CountFields
    iterations: tuple[CountFields, ...]
    flops: CountFields
    traffic: CountFields
    updated: tuple[int, ...] = ()
    """The buffers that scatters or a loop write into, whose other elements stay as they are."""
    subgroup_size: int = 0
    """If not 0, the size that subgroups must have."""


class Use(IntEnum):
    """The place of a cooperative matrix in `total += left @ right`."""

    LEFT = 0
    RIGHT = 1
    TOTAL = 2


@dataclass(frozen=True)
class Matrices:
    """Cooperative matrices of one subgroup. The driver chooses which element each component of each lane is."""

    count: int
    rows: int
    columns: int
    use: int
    signed: int = 0


class Space(IntEnum):
    """The memory space of a `kernel.alloc`. Arguments, in global memory, have none."""

    SHARED = 3
    PRIVATE = 5
    REGISTERS = 6
    """Private, and indexed only by unrolled loops, so its elements become SSA values."""


def space_of(buffer: SSAValue) -> Space | None:
    space = cast(MemRefType[Attribute], buffer.type).memory_space
    return Space(space.value.data) if isinstance(space, IntegerAttr) else None


class Id(IntEnum):
    WORKGROUP_X = 0
    WORKGROUP_Y = 1
    WORKITEM = 2
    SUBGROUP = 3
    LANE = 4


RecordT = TypeVar("RecordT", Schedule, Launch, Matrices)


class _RecordAttr(Data[RecordT]):
    """`<field = [1, 2], ...>`, for a dataclass of integers and nested tuples."""

    record: ClassVar[Any]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> RecordT:
        def value() -> object:
            number = parser.parse_optional_integer()
            if number is not None:
                return number
            return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, value))

        def field() -> tuple[str, object]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            return name, value()

        fields = dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, field))
        try:
            return cls.record(**fields)
        except TypeError as error:
            parser.raise_error(str(error))

    def print_parameter(self, printer: Printer) -> None:
        def text(value: Any) -> str:
            return f"[{', '.join(map(text, value))}]" if isinstance(value, tuple) else str(value)

        parts = [
            f"{field.name} = {text(value)}"
            for field in dataclasses.fields(self.data)
            if (value := getattr(self.data, field.name)) != field.default
        ]
        printer.print_string(f"<{', '.join(parts)}>")


@irdl_attr_definition
class ScheduleAttr(_RecordAttr[Schedule]):
    name = "kernel.schedule"
    record = Schedule


@irdl_attr_definition
class LaunchAttr(_RecordAttr[Launch]):
    name = "kernel.launch"
    record = Launch


@irdl_attr_definition
class MatricesAttr(_RecordAttr[Matrices]):
    name = "kernel.matrices"
    record = Matrices


@irdl_op_definition
class InputOp(IRDLOperation):
    """The tensor that a flat buffer holds."""

    name = "kernel.input"
    buffer = operand_def()
    result = result_def()
    assembly_format = "$buffer attr-dict `:` type($buffer) `to` type($result)"


@irdl_op_definition
class OutputOp(IRDLOperation):
    """Writes a tensor to a flat buffer."""

    name = "kernel.output"
    value = operand_def()
    buffer = operand_def()
    assembly_format = "$value `,` $buffer attr-dict `:` type($value) `to` type($buffer)"


@irdl_op_definition
class IdOp(IRDLOperation):
    """The `Id` with this number."""

    name = "kernel.id"
    which = prop_def()
    result = result_def()
    assembly_format = "$which attr-dict `->` type($result)"


@irdl_op_definition
class IndexOp(IRDLOperation):
    """An integer that fits 32 bits. The emitter folds it, so the formula stays whole until then."""

    name = "kernel.index"
    formula = prop_def(FormulaAttr)
    variables = var_operand_def()
    result = result_def()
    assembly_format = "$formula `(` $variables `)` attr-dict `:` functional-type($variables, $result)"


@irdl_op_definition
class AllocOp(IRDLOperation):
    """A flat, uninitialised array in a `Space`."""

    name = "kernel.alloc"
    result = result_def()
    assembly_format = "attr-dict `:` type($result)"


@irdl_op_definition
class ViewOp(IRDLOperation):
    """A shared array inside `pool`, from byte `start`, whose elements take `size` bytes each.

    The pool is a shared array of words that is accessed 16 bytes at a time. Stores must fill whole words.
    """

    name = "kernel.view"
    start = prop_def()
    size = prop_def()
    pool = operand_def()
    result = result_def()
    assembly_format = "$pool `from` $start `size` $size attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class PrefetchOp(IRDLOperation):
    """Starts a load from a global buffer. A later `kernel.load` of the same element takes its result."""

    name = "kernel.prefetch"
    buffer = operand_def()
    offset = operand_def()
    assembly_format = "$buffer `[` $offset `]` attr-dict `:` type(operands)"


@irdl_op_definition
class LoadOp(IRDLOperation):
    name = "kernel.load"
    buffer = operand_def()
    offset = operand_def()
    result = result_def()
    assembly_format = "$buffer `[` $offset `]` attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class StoreOp(IRDLOperation):
    name = "kernel.store"
    buffer = operand_def()
    offset = operand_def()
    value = operand_def()
    assembly_format = "$buffer `[` $offset `]` `,` $value attr-dict `:` type(operands)"


@irdl_op_definition
class UpdateOp(IRDLOperation):
    """Replaces an element of a global buffer by what `body` makes of it."""

    name = "kernel.update"
    buffer = operand_def()
    offset = operand_def()
    body = region_def()
    assembly_format = "$buffer `[` $offset `]` $body attr-dict `:` type(operands)"


@irdl_op_definition
class BarrierOp(IRDLOperation):
    """Waits for the whole workgroup, and makes its writes to shared memory visible."""

    name = "kernel.barrier"
    assembly_format = "attr-dict"


@irdl_op_definition
class AllReduceOp(IRDLOperation):
    """The sum or extreme (`kind` names the arith op) of an f32 or i32 over the workgroup, through subgroup ops."""

    name = "kernel.all_reduce"
    kind = prop_def()
    value = operand_def()
    result = result_def()
    assembly_format = "$kind $value attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class DotOp(IRDLOperation):
    """`total` plus the dot product of two register arrays of four bytes. `signed` says how to read each."""

    name = "kernel.dot"
    signed = prop_def()
    left = operand_def()
    right = operand_def()
    total = operand_def()
    result = result_def()
    assembly_format = "$signed operands attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class MatrixCopyOp(IRDLOperation):
    """Copies a cooperative matrix between registers, where its place is its number, and a `kernel.view`.

    There its rows start `pitch` elements apart, or for a right factor its columns.
    """

    name = "kernel.matrix_copy"
    pitch = prop_def()
    source = operand_def()
    source_place = operand_def()
    destination = operand_def()
    destination_place = operand_def()
    assembly_format = (
        "$source `[` $source_place `]` `to` $destination `[` $destination_place `]` `pitch` $pitch attr-dict"
        " `:` type(operands)"
    )


@irdl_op_definition
class MatrixProductOp(IRDLOperation):
    """`total += left @ right`, for the cooperative matrices with these numbers."""

    name = "kernel.matrix_product"
    left = operand_def()
    left_number = operand_def()
    right = operand_def()
    right_number = operand_def()
    total = operand_def()
    total_number = operand_def()
    assembly_format = (
        "$left `[` $left_number `]` `,` $right `[` $right_number `]` `into` $total `[` $total_number `]` attr-dict"
        " `:` type(operands)"
    )


def written_by(op: Operation) -> SSAValue | None:
    """The array or buffer that the op stores to."""
    match op:
        case StoreOp():
            return op.buffer
        case MatrixCopyOp():
            return op.destination
        case MatrixProductOp():
            return op.total
        case _:
            return None


Kernel = Dialect(
    "kernel",
    [
        *(InputOp, OutputOp, IdOp, IndexOp, AllocOp, ViewOp, PrefetchOp, LoadOp, StoreOp, UpdateOp),
        *(BarrierOp, AllReduceOp, DotOp, MatrixCopyOp, MatrixProductOp),
    ],
    [ScheduleAttr, LaunchAttr, MatricesAttr, FormulaAttr],
)
