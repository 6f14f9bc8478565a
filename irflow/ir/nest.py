"""A `linalg.generic` as a loop nest over `Index` expressions.

A loop's extent is the size of the first dimension that the loop indexes directly, looking at
outputs and then inputs. Later operands may be larger, which lets a slice be just a map. Where
that rule would not give the extent, a leading `tensor.empty` input carries it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from xdsl.dialects import tensor
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, i32
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from irflow.ir import affine
from irflow.ir.index import INT32_MAX, Index
from irflow.ir.types import I1, Size, dynamic_sizes, tensor_type
from irflow.ir.values import shape_of


@dataclass(frozen=True)
class Access:
    """An operand, and the map from the nest's loops (variables 0, 1, ...) to a position in it."""

    tensor: SSAValue
    position: tuple[Index, ...]


@dataclass(frozen=True)
class Nest:
    """The arguments of `body` are one element of each input and then of each output."""

    extents: tuple[Size, ...]
    reduces: tuple[bool, ...]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    body: Block

    @property
    def loops(self) -> tuple[Index, ...]:
        return loop_variables(self.extents)

    @property
    def yielded(self) -> Sequence[SSAValue]:
        return cast(Operation, self.body.last_op).operands

    @staticmethod
    def read(op: GenericOp) -> "Nest":
        operands, count = op.operands, len(op.inputs)
        maps = [attribute.data.results for attribute in op.indexing_maps.data]
        reduces = tuple(kind.data is IteratorType.REDUCTION for kind in op.iterator_types.data)
        found: dict[int, Size] = {}
        for number in (*range(count, len(operands)), *range(count)):
            for axis, expression in enumerate(maps[number]):
                if isinstance(expression, affine.AffineDimExpr) and expression.position not in found:
                    found[expression.position] = shape_of(operands[number])[axis]
        extents = tuple(found[loop] for loop in range(len(reduces)))
        loops = loop_variables(extents)
        accesses = tuple(
            Access(operand, tuple(affine.evaluate(expression, loops) for expression in results))
            for operand, results in zip(operands, maps, strict=True)
        )
        return Nest(extents, reduces, accesses[:count], accesses[count:], op.body.block)

    def build(self) -> list[Operation]:
        """Ops to insert in order; the last is the generic. It takes `body` away from its old owner."""
        inputs, ops = self.inputs, list[Operation]()
        if unsized := self._unsized_loops():
            shape = [self.extents[loop] for loop in unsized]
            ops.append(tensor.EmptyOp.create(operands=dynamic_sizes(shape), result_types=[tensor_type(shape, I1)]))
            inputs = (Access(ops[0].results[0], tuple(self.loops[loop] for loop in unsized)), *inputs)
            self.body.insert_arg(I1, 0)
        if self.body.parent is not None:
            self.body.parent.detach_block(self.body)
        accesses = (*inputs, *self.outputs)
        generic = GenericOp.create(
            operands=[access.tensor for access in accesses],
            result_types=[access.tensor.type for access in self.outputs],
            properties={
                "indexing_maps": ArrayAttr([affine.affine_map(len(self.extents), a.position) for a in accesses]),
                "iterator_types": _iterator_types(self.reduces),
                "operandSegmentSizes": _segments(len(inputs), len(self.outputs)),
            },
            regions=[Region(self.body)],
        )
        return [*ops, generic]

    def _unsized_loops(self) -> list[int]:
        found: dict[int, Size] = {}
        for access in (*self.outputs, *self.inputs):
            for axis, index in enumerate(access.position):
                if (loop := index.bare) is not None and loop not in found:
                    found[loop] = shape_of(access.tensor)[axis]
        return [loop for loop, extent in enumerate(self.extents) if found.get(loop) != extent]


def loop_variables(extents: Sequence[Size]) -> tuple[Index, ...]:
    return _variables(tuple(max(size - 1, 0) if isinstance(size, int) else INT32_MAX - 1 for size in extents))


@lru_cache(maxsize=4096)
def _variables(highs: tuple[int, ...]) -> tuple[Index, ...]:
    return tuple(Index.variable(number, 0, high) for number, high in enumerate(highs))


@lru_cache(maxsize=256)
def _iterator_types(reduces: tuple[bool, ...]) -> Attribute:
    return ArrayAttr([IteratorTypeAttr.reduction() if flag else IteratorTypeAttr.parallel() for flag in reduces])


@lru_cache(maxsize=256)
def _segments(inputs: int, outputs: int) -> Attribute:
    return DenseArrayBase.from_list(i32, [inputs, outputs])
