"""Writes the scalar loops of a kernel. Each pure op goes in once, in the outermost loop that can hold it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar, cast

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr, MemRefType, UnitAttr, i64
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue

from irflow.compiler.dialects import flow, kernel
from irflow.compiler.dialects.formula import FormulaAttr
from irflow.compiler.dialects.types import INDEX, element_type
from irflow.compiler.ir.formulas import to_formula
from irflow.compiler.ir.index import INT32_MAX, INT32_MIN, Index, are_unsigned
from irflow.compiler.ir.index_analysis import decide
from irflow.compiler.ir.scalar import OpT, ScalarBuilder
from irflow_runtime.kernel import Count

T = TypeVar("T")
Value = Index | SSAValue
"""An integer that is known to fit 32 bits stays an expression until an op needs it."""


@dataclass
class _Level:
    block: Block
    floor: int
    """Ops that are written here may move out as far as this level."""
    trips: Count
    """How often the block runs in one workitem."""
    keys: list[Hashable] = field(default_factory=list[Hashable])


class Writer(ScalarBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.iterations: list[Count] = []
        self.unrolled: dict[int, int] = {}
        """The trip count of each unrolled loop, by its variable's number."""
        self._levels = [_Level(block, 0, Count(1))]
        self._depths = {block: 0}
        self._memo: dict[Hashable, Any] = {}
        self._variables: list[tuple[SSAValue, int, int]] = []
        self._indices: dict[SSAValue, Index] = {}

    @property
    def depth(self) -> int:
        return len(self._levels) - 1

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Caches `make()` until the current block ends."""
        if key not in self._memo:
            self._memo[key] = make()
            self._levels[-1].keys.append(key)
        return self._memo[key]

    def pure(self, key: Hashable, operands: Sequence[SSAValue], make: Callable[[], Operation], floor: int = 0) -> Any:
        """The result of an op without effects, which `key` and `operands` identify."""
        key = (key, *operands)
        if key not in self._memo:
            level = self._levels[max(floor, self._levels[-1].floor, *map(self._depth_of, operands))]
            op = make()
            op.location = self.location
            level.block.add_op(op)
            level.keys.append(key)
            self._memo[key] = op.results[0]
        return self._memo[key]

    def _depth_of(self, value: SSAValue) -> int:
        return self._depths[value.block if isinstance(value, BlockArgument) else cast(Any, value.owner).parent]

    def insert(self, op: OpT) -> OpT:
        op.location = self.location
        self._levels[-1].block.add_op(op)
        return op

    def variable(self, value: Value | int, low: int = INT32_MIN, high: int = INT32_MAX) -> Index:
        """An index value as an expression. Only the first call for a value sets its range."""
        if isinstance(value, Index | int):
            return Index.of(value)
        if value not in self._indices:
            self._indices[value] = Index.variable(len(self._variables), low, high)
            self._variables.append((value, low, high))
        return self._indices[value]

    def source_of(self, number: int) -> SSAValue:
        return self._variables[number][0]

    def value(self, value: Value | int, type_: Attribute = INDEX) -> SSAValue:
        if isinstance(value, SSAValue):
            return value
        index = Index.of(value)
        numbers = sorted(set(index.variables()))
        operands = [self._variables[number][0] for number in numbers]
        if index.bare is not None and operands[0].type == type_:
            return operands[0]

        def make() -> Operation:
            if not numbers:
                return arith.ConstantOp(IntegerAttr(index.constant, cast(Any, type_)))
            ranges = {number: self._variables[number][1:] for number in numbers}
            formula = FormulaAttr(to_formula(index, ranges))
            return kernel.IndexOp.create(operands=operands, result_types=[type_], properties={"formula": formula})

        return self.pure((index, type_), operands, make)

    def less(self, left: Index | int, right: Index | int) -> SSAValue | bool:
        if (outcome := decide("slt", left, right)) is not None:
            return outcome
        operands = [self.value(left), self.value(right)]
        predicate = "ult" if are_unsigned([Index.of(left), Index.of(right)]) else "slt"
        return self.pure(predicate, operands, lambda: arith.CmpiOp(operands[0], operands[1], predicate))

    def all(self, conditions: Sequence[SSAValue | bool]) -> SSAValue | bool:
        def both(left: SSAValue, right: SSAValue) -> SSAValue:
            return self.pure("and", (left, right), lambda: arith.AndIOp(left, right))

        if any(condition is False for condition in conditions):
            return False
        unknown = [condition for condition in conditions if isinstance(condition, SSAValue)]
        return reduce(both, unknown) if unknown else True

    def negate(self, condition: SSAValue | bool) -> SSAValue | bool:
        return not condition if isinstance(condition, bool) else (~self.wrap(condition)).value

    def choose(self, condition: SSAValue | bool, yes: SSAValue, no: SSAValue) -> SSAValue:
        if isinstance(condition, bool):
            return yes if condition else no
        return self.select(condition, yes, no).value

    def split(self, offset: Index, sizes: Sequence[Index]) -> list[Index]:
        """The position whose row-major offset is `offset`, which must lie inside `sizes`."""
        position: list[Index] = []
        for size in reversed(sizes[1:]):
            if size.terms:
                quotient, remainder = (self._divided(op, offset, size) for op in (arith.DivUIOp, arith.RemUIOp))
                position.append(self.variable(remainder, 0, INT32_MAX - 1))
                offset = self.variable(quotient, 0, INT32_MAX - 1)
            else:
                position.append(offset % max(size.constant, 1))
                offset //= max(size.constant, 1)
        return [offset, *reversed(position)] if sizes else []

    def _divided(self, op: type[arith.DivUIOp | arith.RemUIOp], left: Index, right: Index) -> SSAValue:
        operands = self.value(left), self.value(right)
        return self.pure(op, operands, lambda: op(*operands))

    def id(self, which: kernel.Id, count: int) -> Index:
        if count == 1:
            return Index()
        made = kernel.IdOp.create(result_types=[INDEX], properties={"which": IntegerAttr(int(which), i64)})
        return self.variable(self.insert(made).result, 0, count - 1)

    def alloc(self, space: kernel.Space, element: Attribute, count: int) -> SSAValue:
        return self.insert(kernel.AllocOp.create(result_types=[_array_type(space, element, count)])).result

    def view(self, pool: SSAValue, start: int, element: Attribute, size: int, count: int) -> SSAValue:
        properties: dict[str, Attribute] = {"start": IntegerAttr(start, i64), "size": IntegerAttr(size, i64)}
        type_ = _array_type(kernel.Space.SHARED, element, count)
        return self.insert(kernel.ViewOp.create(operands=[pool], result_types=[type_], properties=properties)).result

    def prefetch(self, value: SSAValue) -> None:
        """Starts the global loads that `value` needs, apart from those inside control flow."""
        seen = {value}
        pending = [value]
        while pending:
            op = pending.pop().owner
            if isinstance(op, kernel.LoadOp) and kernel.space_of(op.buffer) is None:
                self.insert(kernel.PrefetchOp.create(operands=op.operands, attributes=dict(op.attributes)))
            elif isinstance(op, Operation):
                pending += [operand for operand in op.operands if operand not in seen]
                seen.update(op.operands)

    def load(self, buffer: SSAValue, offset: Index, since: int | None = None, epoch: Hashable = None) -> SSAValue:
        """With `since`, nothing writes the buffer inside the open block at that depth.

        The load may then move out as far as that block, and merge with equal loads of the same `epoch`.
        """
        operands = [buffer, self.value(offset)]

        def make() -> Operation:
            op = kernel.LoadOp.create(operands=operands, result_types=[element_type(buffer)])
            if buffer.owner is self._levels[0].block and (run := self._run(offset)) > 1:
                op.attributes[kernel.RUN] = IntegerAttr(run, i64)
            return op

        if since is None:
            return self.insert(make()).results[0]
        return self.pure(("load", epoch), operands, make, since)

    def _run(self, offset: Index) -> int:
        """How many neighbouring elements the unrolled loops reach."""
        strides = [(offset.stride(n), self.unrolled[n]) for n in set(offset.variables()) if n in self.unrolled]
        run = 1
        for stride, count in sorted((abs(stride), count) for stride, count in strides if stride):
            if stride <= run:
                run += stride * (count - 1)
        return run

    def store(self, buffer: SSAValue, offset: Index, value: SSAValue) -> None:
        self.insert(kernel.StoreOp.create(operands=[buffer, self.value(offset), value]))

    def barrier(self, subgroup: bool = False) -> None:
        self.insert(kernel.BarrierOp.create(attributes={kernel.SUBGROUP: UnitAttr()} if subgroup else {}))

    @contextmanager
    def inside(self, block: Block, trips: Count | None = None) -> Iterator[None]:
        """Writes into a loop's body or, without `trips`, into a block that ops do not leave."""
        outer = self._levels[-1]
        times = trips or Count(1)
        total = Count(outer.trips.factor * times.factor, outer.trips.terms + times.terms)
        self._levels.append(_Level(block, outer.floor if trips else len(self._levels), total))
        self._depths[block] = self.depth
        yield
        for key in self._levels.pop().keys:
            del self._memo[key]

    def count_iterations(self) -> None:
        """Notes that the current block is the body of a loop that stays rolled."""
        self.iterations.append(self._levels[-1].trips)

    @contextmanager
    def repeat(self, count: int) -> Iterator[Index]:
        """An unrolled loop."""
        if count == 1:
            yield Index()
            return
        with self._for(0, count, 1, Count(count), {kernel.UNROLL: UnitAttr()}) as counter:
            self.unrolled[cast(int, counter.bare)] = count
            yield counter

    @contextmanager
    def repeat_all(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.repeat(count)) for count in counts]

    @contextmanager
    def serial(self, start: Index | int, stop: Index | int, step: int, trips: Count) -> Iterator[Index]:
        """A rolled loop, which runs at most `trips` times."""
        if isinstance(start, int) and not Index.of(stop).terms and start < Index.of(stop).constant <= start + step:
            yield Index(start)
            return
        with self._for(start, stop, step, trips, {}) as counter:
            self.count_iterations()
            yield counter

    @contextmanager
    def in_strips(self, count: Index, most: int, trips: Count, end: Callable[[], None]) -> Iterator[Index]:
        """Like `serial` from 0 in steps of 1, but `end` writes what follows each strip of at most `most` rounds."""
        if count.high <= most:
            with self.serial(0, count, 1, trips) as counter:
                yield counter
            return end()
        # The inner loop's bounds vary even where the strips are all alike, or Mesa would unroll it.
        # Each round counts once, however the strips divide them. The outer loop, and leaving the inner one, add theirs.
        strips = _quotient(trips, most)
        outer = self._levels[-1].trips
        self.iterations.append(Count(2 * outer.factor * strips.factor, outer.terms + strips.terms))
        with self._for(0, count, most, trips, {}) as first:
            bound: dict[str, Attribute] = {flow.MAX_TRIPS: IntegerAttr(most, i64), kernel.ENTERED: UnitAttr()}
            with self._for(first, (first + most).minimum(count), 1, Count(1), bound) as counter:
                self.count_iterations()
                yield counter
            end()

    @contextmanager
    def _for(
        self, start: Index | int, stop: Index | int, step: int, trips: Count, attributes: dict[str, Attribute]
    ) -> Iterator[Index]:
        bounds = [self.value(bound) for bound in (start, stop, step)]
        body = Block(arg_types=[INDEX])
        low = max(Index.of(start).low, 0)
        with self.inside(body, trips):
            yield self.variable(body.args[0], low, max(low, min(Index.of(stop).high, INT32_MAX) - 1))
            self.insert(scf.YieldOp())
        self.insert(scf.ForOp.create(operands=bounds, regions=[Region(body)], attributes=attributes))

    @contextmanager
    def when(self, condition: SSAValue | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        test = self.compare("ne", 0, 0).value if condition is False else condition
        body = Block()
        with self.inside(body):
            yield
            self.insert(scf.YieldOp())
        self.insert(scf.IfOp.create(operands=[test], regions=[Region(body), Region()]))


def _array_type(space: kernel.Space, element: Attribute, count: int) -> Attribute:
    return MemRefType(element, [max(count, 1)], memory_space=IntegerAttr(int(space), i64))


_EFFECTS = (kernel.PrefetchOp, kernel.UpdateOp, kernel.BarrierOp, kernel.AllReduceOp)


def _quotient(count: Count, divisor: int) -> Count:
    """At least `count / divisor`."""
    if not count.terms:
        return Count(-(-count.factor // divisor))
    (position, step), *others = count.terms
    return Count(count.factor, ((position, step * divisor), *others))


def erase_unused(block: Block) -> bool:
    """Erases ops that have neither a use nor an effect. Returns whether an op with an effect is left."""
    effects = False
    for op in reversed(list(block.ops)[:-1]):
        inner = [erase_unused(nested) for region in op.regions for nested in region.blocks]
        if isinstance(op, _EFFECTS) or kernel.written_by(op) is not None or any(inner):
            effects = True
        elif not any(result.first_use for result in op.results):
            block.erase_op(op, safe_erase=False)
    return effects
