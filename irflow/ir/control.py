"""The values that `scf.if`, `scf.for` and `scf.while` carry, seen the same way for all three."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, SSAValue, SSAValues

ControlOp = scf.IfOp | scf.ForOp | scf.WhileOp


@dataclass(frozen=True, eq=False)
class Channel:
    """Each of `targets` (block arguments and results) takes the value of one of `sources` (op, operand number)."""

    sources: tuple[tuple[Operation, int], ...]
    targets: tuple[SSAValue, ...]

    @property
    def values(self) -> list[SSAValue]:
        return [op.operands[number] for op, number in self.sources]


def blocks_of(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def terminator(block: Block) -> Operation:
    return cast(Operation, block.last_op)


def channels(op: ControlOp) -> list[Channel]:
    """For a `while`, the arguments of its first region come first, and then those of its second."""
    blocks = blocks_of(op)
    ends = [terminator(block) for block in blocks]
    if isinstance(op, scf.IfOp):
        return [Channel(((ends[0], n), (ends[1], n)), (result,)) for n, result in enumerate(op.results)]
    if isinstance(op, scf.ForOp):
        return [Channel(((op, 3 + n), (ends[0], n)), (blocks[0].args[1 + n], r)) for n, r in enumerate(op.results)]
    return [
        *(Channel(((op, n), (ends[1], n)), (argument,)) for n, argument in enumerate(blocks[0].args)),
        *(Channel(((ends[0], 1 + n),), (blocks[1].args[n], result)) for n, result in enumerate(op.results)),
    ]


def is_defined_inside(value: SSAValue, op: Operation) -> bool:
    owner = value.owner
    return owner is not op and op.is_ancestor(owner)


def add_result(op: ControlOp, type_: Attribute) -> SSAValue:
    """Changes `op` in place, so that references to it and to its other results stay valid."""
    op.results = SSAValues((*op.results, OpResult(type_, op, len(op.results))))
    return op.results[-1]


def remove_channels(op: ControlOp, unwanted: Iterable[Channel]) -> None:
    """Stops carrying values whose targets have no use, except by each other."""
    operands: dict[Operation, set[int]] = {}
    targets: dict[SSAValue, None] = {}
    for channel in unwanted:
        targets |= dict.fromkeys(channel.targets)
        for user, number in channel.sources:
            operands.setdefault(user, set()).add(number)
    for user, numbers in operands.items():
        user.operands = [value for number, value in enumerate(user.operands) if number not in numbers]
    for target in targets:
        if isinstance(target, BlockArgument):
            target.block.erase_arg(target)
    op.results = SSAValues(tuple(result for result in op.results if result not in targets))
    for number, result in enumerate(op.results):
        result.index = number


def drop_invariants(op: ControlOp) -> None:
    """Replaces each carried value that always equals one value from outside by that value."""
    carried = channels(op)
    channel_of = {target: channel for channel in carried for target in channel.targets}
    invariant: dict[Channel, SSAValue] = {}
    for channel in carried:
        seen, pending, origins = {channel}, [channel], set[SSAValue]()
        while pending and len(origins) < 2:
            for value in pending.pop().values:
                if value not in channel_of:
                    origins.add(value)
                elif channel_of[value] not in seen:
                    seen.add(channel_of[value])
                    pending.append(channel_of[value])
        if len(origins) == 1 and not is_defined_inside(origin := origins.pop(), op):
            invariant[channel] = origin
    invariant = {c: value for c, value in invariant.items() if all(t.type == value.type for t in c.targets)}
    for channel, value in invariant.items():
        for target in channel.targets:
            target.replace_all_uses_with(value)
    remove_channels(op, invariant)
