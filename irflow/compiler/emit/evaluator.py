"""Runs a tiled kernel at compile time as far as it can, and emits what is left.

Unrolled loops, register arrays and index arithmetic vanish here. Each op is evaluated once for
each distinct set of operands, which is what shares a load across a register tile.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, cast

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, IntegerType, MemRefType, StringAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from irflow.compiler.device.occupancy import may_unroll
from irflow.compiler.dialects import kernel
from irflow.compiler.dialects.kernel import Id, Space
from irflow.compiler.dialects.types import I1, I8, I32, I64, INDEX, element_type
from irflow.compiler.emit.buffers import OperandView
from irflow.compiler.emit.hoisting import Preheader, preheader_of
from irflow.compiler.emit.indices import PENDING
from irflow.compiler.emit.matrices import MatrixRegisters, add_dot_product
from irflow.compiler.emit.scalars import Parts
from irflow.compiler.emit.shared import Pool, SharedView
from irflow.compiler.emit.workgroup import Array, Workgroup
from irflow.compiler.ir import scalar_ops as ops
from irflow.compiler.ir.formulas import from_formula
from irflow.compiler.ir.index import INT32_MAX, INT32_MIN, Index
from irflow.compiler.ir.index_analysis import decide
from irflow.compiler.ir.scalar_ops import ScalarOp
from irflow.compiler.ir.values import constant_scalar
from irflow.diagnostics import error_at
from irflow_runtime.target import Target
from irflow_spirv import BuiltIn, LoopControl, Op

_IDS = {
    Id.WORKGROUP_X: (BuiltIn.WorkgroupId, 0),
    Id.WORKGROUP_Y: (BuiltIn.WorkgroupId, 1),
    Id.WORKITEM: (BuiltIn.LocalInvocationId, 0),
    Id.SUBGROUP: (BuiltIn.SubgroupId, 0),
    Id.LANE: (BuiltIn.SubgroupLocalInvocationId, 0),
}
_ATOMICS: dict[ScalarOp | None, Op] = {
    ops.ADDI: Op.AtomicIAdd,
    ops.MAXSI: Op.AtomicSMax,
    ops.MINSI: Op.AtomicSMin,
    ops.MAXUI: Op.AtomicUMax,
    ops.MINUI: Op.AtomicUMin,
    ops.ANDI: Op.AtomicAnd,
    ops.ORI: Op.AtomicOr,
    ops.XORI: Op.AtomicXor,
}

Step = Callable[[], None]


class Evaluator:
    """A value is an `int` or an `Index` while it is symbolic, `Parts` once it is emitted, or an array."""

    def __init__(self, group: Workgroup, arguments: dict[SSAValue, Any], target: Target) -> None:
        self.group = group
        self._loop_control = LoopControl.Any if may_unroll(target) else LoopControl.DontUnroll
        self.builder = group.builder
        self.scalars = group.scalars
        self.indices = group.indices
        self.values = {id(value): known for value, known in arguments.items()}
        """By `id`, which hashes much faster than an SSA value does."""
        self._buffers: list[OperandView | Pool] = [
            value for value in arguments.values() if isinstance(value, OperandView)
        ]
        self._memo: dict[tuple[Any, ...], Parts] = self.builder.scoped_table()
        self._step = cache(self._compile)
        self._steps = cache(lambda block: [self._step(op) for op in list(block.ops)[:-1]])
        self._preheader = cache(preheader_of)

    def run(self, block: Block, arguments: Iterable[Any] = ()) -> list[Parts]:
        """Evaluates a block, and returns the operands of its terminator."""
        self.values.update(zip(map(id, block.args), arguments, strict=False))
        for step in self._steps(block):
            step()
        self._flush()
        return [self.parts(value) for value in cast(Operation, block.last_op).operands]

    def _flush(self) -> None:
        for buffer in self._buffers:
            buffer.flush()

    def parts(self, value: SSAValue) -> Parts:
        known = self.values[id(value)]
        if type(known) is tuple:
            return known
        if isinstance(known, int):
            return self.scalars.constant(known, value.type)
        b = self.builder
        low = self.indices.id(known)
        if value.type != I64:
            return (low,)
        return (low, b.uint(0) if known.low >= 0 else b.pure(Op.ShiftRightArithmetic, b.u32, low, b.uint(31)))

    def _index(self, known: Any, low: int = INT32_MIN, high: int = INT32_MAX) -> Index:
        if not isinstance(known, tuple):
            return Index.of(known)
        number = self.builder.known.get(known[0])
        return Index.variable(known[0], low, high) if number is None else Index((int(number) + 2**31) % 2**32 - 2**31)

    def _compile(self, op: Operation) -> Step:
        """Each op is looked at once; what is then repeated is only the returned function."""
        match op:
            case kernel.IndexOp():
                return self._formula(op)
            case kernel.LoadOp():
                return self._load(op)
            case kernel.StoreOp():
                return self._store(op)
            case scf.ForOp() if kernel.UNROLL in op.attributes:
                return self._unrolled(op, self._steps(op.body.block))
        method = self._METHODS.get(type(op))
        if method is None:
            return self._arithmetic(op)
        return lambda: self.values.update(zip(map(id, op.results), method(self, op) or (), strict=True))

    def _formula(self, op: kernel.IndexOp, varying: set[SSAValue] | None = None) -> Step:
        formula = op.formula.data
        expression = from_formula(formula)
        values = self.values
        result = id(op.result)
        pending = {n: (PENDING + n,) for n, value in enumerate(op.operands) if value in (varying or ())}
        fetch = _fetcher([value for n, value in enumerate(op.operands) if n not in pending])
        # Unrolled counters mostly just move the constant, which needs no simplification.
        linear = [(n, stride) for n in range(len(op.operands)) if (stride := expression.stride(n)) is not None]
        memo: dict[Any, Index | int] = {}
        bases: dict[tuple[Any, ...], Index | int] = {}
        operands = [*map(id, op.operands)]

        def evaluate() -> Index | int:
            known: list[Any] = [pending.get(number) or values[operand] for number, operand in enumerate(operands)]
            shift = 0
            for number, stride in linear:
                if type(known[number]) is int:
                    shift += stride * known[number]
                    known[number] = 0
            if (base := bases.get(key := tuple(known))) is None:
                index = expression.substitute(lambda number: self._index(key[number], *formula.ranges[number]))
                base = bases[key] = index if index.terms else index.constant
            return base + shift

        def step() -> None:
            if (known := memo.get(key := fetch(values))) is None:
                known = memo[key] = evaluate()
            values[result] = known

        return step

    def _load(self, op: kernel.LoadOp) -> Step:
        values = self.values
        buffer, offset, result = id(op.buffer), id(op.offset), id(op.result)
        space = kernel.space_of(op.buffer)
        run = _run_of(op)
        seen: dict[tuple[Any, ...], Parts] = self.builder.scoped_table() if space not in (None, Space.REGISTERS) else {}

        def from_registers() -> None:
            values[result] = values[buffer][values[offset]]

        def from_array() -> None:
            # The tiler finishes writing an array, and waits at a barrier if it is shared, before reading it.
            if (key := (values[buffer], values[offset], self.group.barriers)) not in seen:
                seen[key] = key[0].load(self._index(key[1]))
            values[result] = seen[key]

        def from_buffer() -> None:
            at = values[offset]
            values[result] = values[buffer].load(at if type(at) is Index else self._index(at), run)

        def afresh() -> None:
            memory = values[buffer]
            at = self._index(values[offset])
            values[result] = memory.reload(at) if space is None else memory.load(at)

        if kernel.MUTABLE in op.attributes:
            return afresh

        def from_view() -> None:
            values[result] = values[buffer].load(self._index(values[offset]))

        if space is None:
            return from_buffer
        if isinstance(op.buffer.owner, kernel.ViewOp):
            return from_view
        return from_registers if space is Space.REGISTERS else from_array

    def _store(self, op: kernel.StoreOp) -> Step:
        values = self.values
        buffer, offset = id(op.buffer), id(op.offset)
        value = op.value

        def to_registers() -> None:
            values[buffer][values[offset]] = self.parts(value)

        def to_memory() -> None:
            values[buffer].store(self._index(values[offset]), self.parts(value))

        def at_once() -> None:
            to_memory()
            self._flush()

        if kernel.MUTABLE in op.attributes:
            return at_once
        return to_registers if kernel.space_of(op.buffer) is Space.REGISTERS else to_memory

    def _arithmetic(self, op: Operation) -> Step:
        values = self.values
        memo = self._memo
        operands = tuple(op.operands)
        fetch = _fetcher(operands)
        result = id(op.results[0])
        relaxed = kernel.RELAXED in op.attributes
        fold = self._FOLDS.get(ops.of(op))

        def emit() -> Parts:
            if fold and (folded := fold(self, op)) is not None:
                return folded
            parts = [*map(self.parts, operands)]
            return self.scalars.apply_relaxed(op, parts) if relaxed else self.scalars.apply(op, parts)

        def step() -> None:
            if (known := memo.get(key := (result, fetch(values)))) is None:
                known = memo[key] = emit()
            values[result] = known

        return step

    def _truth(self, value: SSAValue) -> bool | None:
        known = self.builder.known.get(self.parts(value)[0])
        return None if known is None else bool(known)

    def _fold_comparison(self, op: arith.CmpiOp) -> Parts | None:
        left, right = self.values[id(op.lhs)], self.values[id(op.rhs)]
        if isinstance(left, tuple) or isinstance(right, tuple):
            return None
        outcome = decide(ops.predicate_of(op), left, right)
        return None if outcome is None else (self.builder.boolean(outcome),)

    def _fold_select(self, op: arith.SelectOp) -> Parts | None:
        truth = self._truth(op.cond)
        if truth is None:
            return None
        return self.parts(op.lhs if truth else op.rhs)

    def _fold_logic(self, op: arith.AndIOp | arith.OrIOp) -> Parts | None:
        if op.result.type != I1:
            return None
        for side, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if (truth := self._truth(side)) is not None:
                return self.parts(other if truth == isinstance(op, arith.AndIOp) else side)
        return None

    def _constant(self, op: arith.ConstantOp) -> list[Any]:
        number = cast(int | float, constant_scalar(op.result))
        type_ = op.result.type
        symbolic = type_ in (INDEX, I32, I64) and INT32_MIN <= number <= INT32_MAX
        return [number if symbolic else self.scalars.constant(number, type_)]

    def _id(self, op: kernel.IdOp) -> list[Parts]:
        b, place = self.builder, _IDS[Id(_number(op.which))]
        if place[0] is BuiltIn.WorkgroupId and self.group.origin:
            return [(b.pure(Op.IAdd, b.u32, b.built_in(*place), self.group.origin[place[1]]),)]
        return [(b.built_in(*place),)]

    def _alloc(self, op: kernel.AllocOp) -> list[Any]:
        [count] = cast(MemRefType[Attribute], op.result.type).get_shape()
        space = kernel.space_of(op.result)
        element = element_type(op.result)
        if isinstance(matrices := op.attributes.get(kernel.MATRICES), kernel.MatricesAttr):
            return [MatrixRegisters(self.group, matrices.data, element, count)]
        if space is Space.REGISTERS:
            return [[None] * count]
        if any(isinstance(use.operation, kernel.ViewOp) for use in op.result.uses):
            self._buffers.append(Pool(self.group, count))
            return [self._buffers[-1]]
        return [Array(self.group, element, count, shared=space is Space.SHARED)]

    def _operands(self, op: Operation) -> list[Any]:
        return [self.values[id(operand)] for operand in op.operands]

    def _view(self, op: kernel.ViewOp) -> list[SharedView]:
        return [SharedView(self.values[id(op.pool)], _number(op.start), element_type(op.result), _number(op.size))]

    def _prefetch(self, op: kernel.PrefetchOp) -> None:
        buffer, offset = self._operands(op)
        buffer.prefetch(self._index(offset), _run_of(op))

    def _barrier(self, op: kernel.BarrierOp) -> None:
        self._flush()
        self.group.barrier(subgroup=kernel.SUBGROUP in op.attributes)

    def _all_reduce(self, op: kernel.AllReduceOp) -> list[Parts]:
        combiner = ops.BY_NAME[cast(StringAttr, op.kind).data]
        return [self.group.all_reduce(combiner, op.result.type, self.parts(op.value), kernel.SUBGROUP in op.attributes)]

    def _dot(self, op: kernel.DotOp) -> list[Parts]:
        words = [self.scalars.to_fields(I8, self.values[id(array)]) for array in (op.left, op.right)]
        signed = cast(DenseArrayBase[IntegerType], op.signed).get_values()
        return [add_dot_product(self.builder, words, signed, self.parts(op.total))]

    def _matrix_copy(self, op: kernel.MatrixCopyOp) -> None:
        source, at, destination, to = self._operands(op)
        if isinstance(destination, MatrixRegisters):
            destination.load(to, source, self._index(at), _number(op.pitch))
        else:
            source.store(at, destination, self._index(to), _number(op.pitch))

    def _matrix_product(self, op: kernel.MatrixProductOp) -> None:
        *factors, totals, number = self._operands(op)
        totals.add_product(number, *factors)

    def _update(self, op: kernel.UpdateOp) -> None:
        buffer = self.values[id(op.buffer)]
        offset = self._index(self.values[id(op.offset)])
        block = op.body.block
        *body, end = block.ops
        old, new = block.args[0], end.operands[0]
        atomic = kernel.ATOMIC in op.attributes
        opcode = _ATOMICS.get(ops.of(new.owner)) if body == [new.owner] else None
        if atomic and buffer.bits == 32 and not body and new is not old:
            buffer.update_word(offset, Op.AtomicExchange, self.parts(new))
        elif atomic and new.type == I32 and opcode is not None and old.has_one_use():
            [term] = [operand for operand in body[0].operands if operand is not old]
            buffer.update_word(offset, opcode, self.parts(term))
        else:
            buffer.update(offset, lambda value: self.run(block, [value])[0], atomic)

    def _part_types(self, values: Iterable[SSAValue]) -> list[int]:
        return [part for value in values for part in self.scalars.part_types(value.type)]

    def _grouped(self, ids: Sequence[int], values: Iterable[SSAValue]) -> list[Parts]:
        rest = iter(ids)
        return [tuple(next(rest) for _ in self.scalars.part_types(value.type)) for value in values]

    def _if(self, op: scf.IfOp) -> list[Parts]:
        self._flush()

        def arm(number: int) -> list[int]:
            return [part for block in op.regions[number].blocks for parts in self.run(block) for part in parts]

        [condition] = self.parts(op.cond)
        if not op.false_region.blocks:
            self.builder.replace_if(condition, [], [], lambda: arm(0))
            return []
        ids = self.builder.branch(condition, self._part_types(op.results), lambda: arm(0), lambda: arm(1))
        return self._grouped(ids, op.results)

    def _while(self, op: scf.WhileOp) -> list[Parts]:
        self._flush()
        head, body = op.before_region.block, op.after_region.block
        condition, *passed = self.run(head, [self.parts(operand) for operand in op.operands])

        def step(carried: list[int]) -> list[int]:
            results = self.run(head, self.run(body, self._grouped(carried[1:], op.results)))
            return [part for parts in results for part in parts]

        types = [self.builder.bool, *self._part_types(op.results)]
        ids = self.builder.loop_while(types, sum(passed, condition), lambda carried: carried[0], step)
        return self._grouped(ids[1:], op.results)

    def _unrolled(self, op: scf.ForOp, steps: list[Step]) -> Step:
        values = self.values
        counter = id(op.body.block.args[0])
        numbers = range(*(cast(int, constant_scalar(bound)) for bound in (op.lb, op.ub, op.step)))

        def repeat() -> None:
            for number in numbers:
                values[counter] = number
                for step in steps:
                    step()

        return repeat

    def _for(self, op: scf.ForOp) -> list[Parts]:
        b = self.builder
        block = op.body.block
        plan = self._preheader(op)
        if op.lb.type not in (INDEX, I32):
            raise error_at(op, "a loop inside a generic must count in index or i32")
        self._flush()
        for step in self._preheader_steps(block, plan):
            step()
        arrays = [array for array in plan.written if kernel.space_of(array) is Space.REGISTERS]
        matrices = [
            (registers, number)
            for registers in (self.values[id(array)] for array in arrays)
            if isinstance(registers, MatrixRegisters)
            for number in range(registers.shape.count)
        ]
        arrays = [array for array in arrays if not isinstance(self.values[id(array)], MatrixRegisters)]
        slots = [(self.values[id(a)], n, element_type(a)) for a in arrays for n in range(len(self.values[id(a)]))]
        part_types = [self.scalars.part_types(type_) for _, _, type_ in slots]
        (start,), (stop,), (stride,) = (self.parts(bound) for bound in (op.lb, op.ub, op.step))

        def gather(counter: int, carried: Iterable[Parts]) -> list[int]:
            registers = [array[number] for array, number, _ in slots]
            registers += [(array.matrix(number),) for array, number in matrices]
            return [counter, *(part for parts in (*carried, *registers) for part in parts)]

        def spread(ids: Sequence[int]) -> list[Parts]:
            rest = iter(ids[1 + len(self._part_types(op.results)) :])
            for (array, number, _), parts in zip(slots, part_types, strict=True):
                array[number] = tuple([next(rest) for _ in parts])
            for array, number in matrices:
                array.set_matrix(number, next(rest))
            return self._grouped(ids[1:], op.results)

        def body(ids: list[int]) -> list[int]:
            results = self.run(block, [(ids[0],), *spread(ids)])
            return gather(b.pure(Op.IAdd, b.u32, ids[0], stride), results)

        def more(ids: Sequence[int]) -> int:
            return b.pure(Op.SLessThan, b.bool, ids[0], stop)

        types = [b.u32, *self._part_types(op.results), *(part for parts in part_types for part in parts)]
        types += [array.type for array, _ in matrices]
        initial = gather(start, [self.parts(value) for value in op.iter_args])
        # A GPU's driver would unroll a few rounds of shared tiles too, and then spill the addresses that they share.
        has_barrier = any(isinstance(inner, kernel.BarrierOp) for inner in block.ops)
        control = LoopControl.DontUnroll if has_barrier else self._loop_control
        first, last = self.values[id(op.lb)], self.values[id(op.ub)]
        is_constant = isinstance(first, int) and isinstance(last, int) and first < last
        # Only if every lane leaves together: SwiftShader gives a lane that left early the values of a later round.
        if is_constant or kernel.ENTERED in op.attributes:
            return spread(b.loop_do(types, initial, lambda ids: (following := body(ids), more(following)), control))
        return spread(b.loop_while(types, initial, more, body, control))

    def _preheader_steps(self, block: Block, plan: Preheader) -> list[Step]:
        steps: list[Step] = []
        for op in plan.ops[block]:
            if isinstance(op, scf.ForOp):
                inner = self._preheader_steps(op.body.block, plan)
                steps += [self._unrolled(op, inner)] if kernel.UNROLL in op.attributes else inner
            elif op.results[0] not in plan.varying:
                steps.append(self._step(op))
            elif isinstance(op, kernel.IndexOp):
                steps.append(self._formula(op, plan.varying))
            elif isinstance(op, kernel.LoadOp) and isinstance(op.offset.owner, kernel.IndexOp):
                steps.append(self._address(op))
            elif isinstance(op, arith.DivfOp):
                steps.append(lambda divisor=op.rhs: self.scalars.prepare_divisor(divisor.type, self.parts(divisor)))
        return steps

    def _address(self, op: kernel.LoadOp) -> Step:
        values = self.values
        buffer, offset = id(op.buffer), id(op.offset)
        run = _run_of(op)
        seen: dict[int, object] = {}

        def step() -> None:
            if type(values[offset]) is int:
                return
            at = self._index(values[offset])
            # Offsets that differ only in their constant have one tuple of terms.
            if id(at.terms) not in seen:
                seen[id(at.terms)] = at
                values[buffer].prepare(at, run)

        return step

    _FOLDS: dict[ScalarOp | None, Callable[..., Parts | None]] = {
        ops.CMPI: _fold_comparison,
        ops.SELECT: _fold_select,
        ops.ANDI: _fold_logic,
        ops.ORI: _fold_logic,
    }
    _METHODS: dict[type, Callable[..., list[Any] | None]] = {
        arith.ConstantOp: _constant,
        kernel.IdOp: _id,
        kernel.AllocOp: _alloc,
        kernel.BarrierOp: _barrier,
        kernel.AllReduceOp: _all_reduce,
        kernel.ViewOp: _view,
        kernel.PrefetchOp: _prefetch,
        kernel.DotOp: _dot,
        kernel.MatrixCopyOp: _matrix_copy,
        kernel.MatrixProductOp: _matrix_product,
        kernel.UpdateOp: _update,
        scf.IfOp: _if,
        scf.WhileOp: _while,
        scf.ForOp: _for,
    }


def _fetcher(operands: Sequence[SSAValue]) -> Callable[[dict[int, Any]], Any]:
    return operator.itemgetter(*map(id, operands)) if operands else lambda _: ()


def _number(attribute: Attribute) -> int:
    return cast(IntegerAttr, attribute).value.data


def _run_of(op: Operation) -> int:
    run = op.attributes.get(kernel.RUN)
    return run.value.data if isinstance(run, IntegerAttr) else 1
