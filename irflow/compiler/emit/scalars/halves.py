"""f16 through the device's own instructions. `elements.Float16` is for devices that would flush or truncate."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from irflow.compiler.dialects.types import F16
from irflow.compiler.emit.scalars.elements import Float, Rule, element_of, nearest_half
from irflow.compiler.emit.scalars.reals import Single
from irflow.compiler.emit.scalars.values import Parts, Word
from irflow.compiler.ir import scalar_ops as ops
from irflow.compiler.ir.scalar_ops import ScalarOp
from irflow_runtime.target import Target
from irflow_spirv import Builder, Glsl, Op

_ARITHMETIC = {ops.ADDF: Op.FAdd, ops.SUBF: Op.FSub, ops.MULF: Op.FMul}
"""f32 has over twice the digits of f16, so these give what computing in f32 and rounding would."""
_SIGNS = 0x80008000
_BOTH_LANES = 0x00010001
_WHOLE_ULP = 1024
"""The least f16 whose last bit counts 1."""
_TO_OVERFLOW = 2.0**112
"""Times this, an f32 overflows exactly if it is too large for an f16."""
_ON_BITS: dict[ScalarOp, Callable[[Word], Word]] = {
    ops.NEGF: lambda pair: pair ^ _SIGNS,
    ops.ABSF: lambda pair: pair & ~_SIGNS,
}


def _rounded(number: Any) -> np.float16:
    with np.errstate(over="ignore"):
        return np.float16(number)


class NativeHalf(Float):
    """A SPIR-V f16.

    The two elements of a word are a *pair*. An op on the same lane of pairs is emitted for both lanes, as one packed
    instruction where there is one, and its result is a pair again. The other lane then finds its value already there.
    """

    features = ("round_to_even16", "special_values16", "keeps_subnormals16")

    def __init__(self, builder: Builder, software: bool) -> None:
        self.half = builder.float_type(16)
        super().__init__(builder, F16, (self.half,))
        self._pair = builder.vector(self.half, 2)
        self.packs = not software
        self._emulated = element_of(builder, F16) if software else None
        """Narrows for a software driver. Lavapipe's own conversion takes some sixty instructions."""
        self._widened: dict[Parts, Single] = builder.scoped_table()
        """The f32 of each value narrowed that way. Its encoding is dropped where only another op takes it."""
        self._lanes: dict[int, tuple[int, int]] = {}
        """For a value that is part of a pair: the pair, and its lane."""
        self._weights: set[int] = set()
        """The pairs that come from quantised integers. Their lanes mostly share a scale."""

    def value(self, parts: Parts) -> Any:
        # Both conversions are `precise`, or Mesa would drop a rounding that is widened again at once.
        b = self.b
        if parts in self._widened:
            return self._widened[parts]
        known = b.known.get(parts[0])
        return Single(b, b.precise(Op.FConvert, b.f32, *parts) if known is None else b.float32(known))

    def exact(self, value: Any) -> Parts:
        if value.known is not None:
            return self.constant(value.known)
        if self._emulated is None:
            return (self.b.precise(Op.FConvert, self.half, value.id),)
        parts = self.from_words(self._emulated.to_words(value.parts))
        self._widened.setdefault(parts, value)
        return parts

    def rounded(self, value: Any) -> Parts:
        is_emulated = self._emulated is not None and value.known is None
        return self.exact(nearest_half(value) if is_emulated else value)

    def constant(self, number: Any) -> Parts:
        return (self.b.float16(float(_rounded(number))),)

    def from_words(self, words: Sequence[int]) -> Parts:
        return (self.b.pure(Op.CompositeExtract, self.half, self.b.pure(Op.Bitcast, self._pair, *words), 0),)

    def to_words(self, parts: Parts) -> Parts:
        return (self.to_fields([parts, self.constant(0)]),)

    def from_integer(self, word: Word) -> Parts:
        return (self.b.pure(Op.ConvertSToF, self.half, word.signed_id),)

    def from_integer_field(self, word: int, number: int, bits: int, signed: bool) -> Parts:
        """One of the integers in a word, paired with the one that lies 16 bits away. Nothing is converted.

        Put into the significand of 1024, where the last bit counts 1, the integer n makes 1024 + n.
        """
        b = self.b
        lane, place = divmod(number * bits, 16)
        byte, place = divmod(place, 8)
        bias = 1 << bits - 1 if signed else 0
        unsigned = Word(b, word) ^ sum(bias << start for start in range(0, 32, bits))
        large = np.float16(_WHOLE_ULP >> place)
        fields = unsigned >> 8 * byte & (((1 << bits) - 1) << place) * _BOTH_LANES
        sums = b.pure(Op.Bitcast, self._pair, (fields | int(large.view(np.uint16)) * _BOTH_LANES).id)
        pair = b.precise(Op.FAdd, self._pair, sums, self._repeated(self.constant(-large - bias)))
        self._weights.add(pair)
        return self._lane(pair, lane)

    def _repeated(self, value: Parts) -> int:
        if value[0] in self.b.known:
            return self.b.constant(Op.ConstantComposite, self._pair, *value, *value)
        return self._paired(value, value)

    def from_field(self, word: int, number: int) -> Parts:
        return self._lane(self.b.pure(Op.Bitcast, self._pair, word), number)

    def to_fields(self, values: Sequence[Parts]) -> int:
        return self.b.pure(Op.Bitcast, self.b.u32, self._paired(*values))

    def _paired(self, low: Parts, high: Parts) -> int:
        return self.b.pure(Op.CompositeConstruct, self._pair, *low, *high)

    def _lane(self, pair: int, lane: int) -> Parts:
        made = self.b.pure(Op.CompositeExtract, self.half, pair, lane)
        if self.packs:
            self._lanes[made] = pair, lane
        return (made,)

    def _pairs_of(self, operands: Sequence[Parts]) -> tuple[list[int], int] | None:
        """The pair of each operand and their common lane, if they have one. A constant fills both lanes."""
        variables = [id_ for (id_,) in operands if id_ not in self.b.known]
        if not all(id_ in self._lanes for id_ in variables):
            return None
        lanes = {self._lanes[id_][1] for id_ in variables}
        if len(lanes) != 1:
            return None
        pairs = [self._lanes[id_][0] if id_ in variables else self._repeated((id_,)) for (id_,) in operands]
        return pairs, lanes.pop()

    def _on_weights(self, row: ScalarOp, operands: Sequence[Parts]) -> Parts | None:
        """If one operand is a quantised weight, the op is done on its pair, with the other operand in both lanes."""
        places = [self._lanes.get(id_, (0, 0)) for (id_,) in operands]
        lanes = [lane for pair, lane in places if pair in self._weights]
        if len(lanes) != 1:
            return None
        both = zip(places, operands, strict=True)
        pairs = [pair if pair in self._weights else self._repeated(value) for (pair, _), value in both]
        self._weights.add(made := self._instruction(row, self._pair, pairs))
        return self._lane(made, *lanes)

    def _instruction(self, row: ScalarOp, type_: int, operands: Sequence[int]) -> int:
        """On f16s, or on pairs."""
        b = self.b
        if row in _ARITHMETIC:
            return b.precise(_ARITHMETIC[row], type_, *operands)
        if type_ == self.half:
            return self.from_words(_ON_BITS[row](Word(b, *self.to_words(tuple(operands)))).parts)[0]
        return b.pure(Op.Bitcast, type_, _ON_BITS[row](Word(b, b.pure(Op.Bitcast, b.u32, *operands))).id)

    def specialised(self, row: ScalarOp, rule: Rule) -> Rule:
        b = self.b

        def native(*operands: Parts) -> Parts:
            ids = [id_ for (id_,) in operands]
            if any(b.known.get(id_) in (0, -1) for id_ in ids) or (row is ops.SUBF and ids[0] == ids[1]):
                return in_each_lane(*operands)  # Drivers fold these as if all numbers were finite: see `unfolded`.
            if scaled := self._on_weights(row, operands):
                return scaled
            if found := self._pairs_of(operands):
                return self._lane(self._instruction(row, self._pair, found[0]), found[1])
            return (self._instruction(row, self.half, ids),)

        def in_each_lane(*operands: Parts) -> Parts:
            found = self._pairs_of(operands)
            if found is None:
                return rule(*operands)
            pairs, lane = found

            def operands_of(lane: int) -> list[Parts]:
                both = zip(operands, pairs, strict=True)
                return [parts if parts[0] in b.known else self._lane(pair, lane) for parts, pair in both]

            key = (row, *pairs)
            if key not in results:
                results[key] = self._paired(rule(*operands_of(0)), rule(*operands_of(1)))
            return self._lane(results[key], lane)

        results: dict[tuple[object, ...], int] = b.scoped_table()
        return native if row in _ARITHMETIC or row in _ON_BITS else in_each_lane


class ConvertedHalf(Float):
    """The bits of an f16, in the low half of a word. Its conversions need no 16-bit type, which Kompute lacks."""

    features = ("converts_halves",)

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder, F16, (builder.u32,))
        self._singles = builder.vector(builder.f32, 2)
        self._widened: dict[Parts, Single] = builder.scoped_table()
        """The f32 of each computed value. Packing is slow, and is dropped where only another op takes the result."""
        self._integers: set[Parts] = set()

    def _remembered(self, unrounded: Single, rounded: Single) -> Parts:
        self._widened.setdefault(parts := self.exact(unrounded), rounded)
        return parts

    def rounded(self, value: Any) -> Parts:
        return self._remembered(value, nearest_half(value))

    def from_integer(self, word: Word) -> Parts:
        value = Single.from_int(word)
        self._integers.add(parts := self._remembered(value, value))
        return parts

    def specialised(self, row: ScalarOp, rule: Rule) -> Rule:
        def multiply(left: Parts, right: Parts) -> Parts:
            """A whole multiple of an f16 is exact where it is subnormal, so it rounds at a fixed place."""
            if self._integers.isdisjoint((left, right)) or left[0] in self.b.known or right[0] in self.b.known:
                return rule(left, right)
            product = self.value(left) * self.value(right)
            nearest = Single.from_words((product.top + (product.top >> 13 & 1) + 0xFFF) & -(1 << 13))
            return self._remembered(product, cast(Single, nearest * _TO_OVERFLOW * (1 / _TO_OVERFLOW)))

        return multiply if row is ops.MULF else rule

    def value(self, parts: Parts) -> Any:
        b = self.b
        if parts in self._widened:
            return self._widened[parts]
        if parts[0] in b.known:
            return Single(b, b.float32(float(np.uint16(int(b.known[parts[0]]) & 0xFFFF).view(np.float16))))
        return Single(b, b.pure(Op.CompositeExtract, b.f32, b.glsl(Glsl.UnpackHalf2x16, self._singles, *parts), 0))

    def exact(self, value: Any) -> Parts:
        b = self.b
        pair = b.pure(Op.CompositeConstruct, self._singles, value.id, b.float32(0))
        return (b.precise(Op.ExtInst, b.u32, b.glsl_set, Glsl.PackHalf2x16, pair),)

    def constant(self, number: Any) -> Parts:
        return (self.b.uint(int(_rounded(number).view(np.uint16))),)

    def from_words(self, words: Sequence[int]) -> Parts:
        return tuple(words)

    def to_words(self, parts: Parts) -> Parts:
        return (Word(self.b, *parts) & 0xFFFF).parts


def device_half(builder: Builder, target: Target) -> Float | None:
    """The best way to hold an f16 that the target computes with as IEEE 754 says, if it has one."""
    if target.float16 and all(map(target.offers, NativeHalf.features)) and builder.decorates_precise:
        return NativeHalf(builder, target.software)
    return ConvertedHalf(builder) if target.converts_halves else None
