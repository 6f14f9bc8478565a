"""Global buffers. Elements of every type are packed in 32-bit words, and adjacent accesses are merged.

A narrow element whose place in its word is not static is accessed directly where the target has 8- or 16-bit storage.
"""

from collections.abc import Callable
from functools import cached_property

from xdsl.ir import Attribute

from irflow.compiler.device.model import moves_longs
from irflow.compiler.dialects.types import storage_bits
from irflow.compiler.emit.indices import Indices
from irflow.compiler.emit.scalars import Parts, Scalars
from irflow.compiler.ir.index import Index
from irflow_runtime.target import Target
from irflow_spirv import Builder, Capability, Decoration, Op, Scope, StorageClass


class Binding:
    """A descriptor, seen as words, vectors of four or narrow elements. Each view is declared when first used."""

    def __init__(self, builder: Builder, number: int, written: bool, target: Target) -> None:
        self.builder = builder
        self.number = number
        self.has_narrow = {1: target.storage8, 2: target.storage16}
        self._moves_longs = moves_longs(target)
        self._narrow: dict[int, tuple[int, int]] = {}
        self._decoration = Decoration.Aliased if written else Decoration.NonWritable

    @cached_property
    def words(self) -> int:
        return self.builder.storage_buffer(self.number, self.builder.u32, 4, self._decoration)

    @cached_property
    def vector_type(self) -> int:
        """Sixteen bytes."""
        b = self.builder
        return b.vector(b.integer_type(64), 2) if self._moves_longs else b.vector(b.u32, 4)

    @cached_property
    def vectors(self) -> int:
        return self.builder.storage_buffer(self.number, self.vector_type, 16, self._decoration)

    def narrow(self, size: int) -> tuple[int, int]:
        """The element type and the view. The type is only loaded, stored and converted, which needs no Int16."""
        if size not in self._narrow:
            b = self.builder
            b.require(Capability.StorageBuffer16BitAccess if size == 2 else Capability.StorageBuffer8BitAccess)
            element = b.type(Op.TypeInt, 8 * size, 0)
            self._narrow[size] = element, b.storage_buffer(self.number, element, size, self._decoration)
        return self._narrow[size]


class OperandView:
    """One operand of a kernel, which starts `base` vectors into its binding.

    Stores are held back until they fill a word or a vector, or until `flush`.
    """

    def __init__(
        self, scalars: Scalars, indices: Indices, binding: Binding, base: Index, element: Attribute, scope: Scope
    ) -> None:
        self.builder = binding.builder
        self.scalars = scalars
        self.indices = indices
        self.binding = binding
        self.base = base
        self.element = element
        self.scope = scope
        self.bits = storage_bits(element)
        self.per_word = max(32 // self.bits, 1)
        self._native = binding.has_narrow.get(self.bits // 8, False)
        self._vector = self.builder.vector(self.builder.u32, 4)
        self._loaded: dict[object, object] = self.builder.scoped_table()
        self._fields: dict[Index, dict[Index, Parts]] = {}
        self._words: dict[Index, dict[int, int]] = {}

    def _word_indices(self, offset: Index) -> list[Index]:
        if self.bits == 32:
            return [offset]
        count = self.bits // 32
        return [offset * count + word for word in range(count)] if count else [offset // self.per_word]

    def _pointer(self, word: Index) -> int:
        b = self.builder
        at = self.indices.id(self.base * 4 + word)
        return b.access(StorageClass.StorageBuffer, b.u32, self.binding.words, b.uint(0), at)

    def _vector_pointer(self, vector: Index) -> int:
        b = self.builder
        at = self.indices.id(self.base + vector)
        return b.access(StorageClass.StorageBuffer, self.binding.vector_type, self.binding.vectors, b.uint(0), at)

    def _cast_vector(self, vector: int, type_: int) -> int:
        """Between four words and the binding's vectors."""
        return vector if self.binding.vector_type == self._vector else self.builder.pure(Op.Bitcast, type_, vector)

    def _is_alone(self, offset: Index) -> bool:
        """Whether the element's place in its word is known only at run time."""
        return offset.alignment() % self.per_word != 0

    def _narrow_index(self, offset: Index) -> Index:
        return self.base * (4 * self.per_word) + offset

    def _narrow_pointer(self, offset: Index) -> tuple[int, int]:
        b = self.builder
        element, view = self.binding.narrow(self.bits // 8)
        at = self.indices.id(self._narrow_index(offset))
        return element, b.access(StorageClass.StorageBuffer, element, view, b.uint(0), at)

    def _is_wide(self, word: Index, run: int) -> bool:
        return run * self.bits >= 128 and word.alignment() % 4 == 0

    def prepare(self, offset: Index, run: int) -> None:
        if self._native and self._is_alone(offset):
            return self.indices.prepare(self._narrow_index(offset))
        word = self._word_indices(offset)[0]
        self.indices.prepare(self.base + word // 4 if self._is_wide(word, run) else self.base * 4 + word)

    def load(self, offset: Index, run: int) -> Parts:
        """An element of a buffer that the kernel does not write."""
        value = self._loaded.get(offset)
        if value is None and self._native and self._is_alone(offset):
            b = self.builder
            word = b.pure(Op.UConvert, b.u32, self._load_narrow(offset))
            value = self._loaded[offset] = self.scalars.from_words(self.element, [word])
        elif value is None:
            words = [self._load_word(word, run) for word in self._word_indices(offset)]
            value = self._loaded[offset] = self._decode(words, offset)
        assert isinstance(value, tuple)
        return value

    def reload(self, offset: Index) -> Parts:
        """An element that this workitem may have written."""
        b = self.builder
        return self._decode([b.load(b.u32, self._pointer(word)) for word in self._word_indices(offset)], offset)

    def prefetch(self, offset: Index, run: int) -> None:
        """Emits the load of an element, but nothing that would wait for it."""
        if self._native and self._is_alone(offset):
            self._load_narrow(offset)
        else:
            for word in self._word_indices(offset):
                self._load_word(word, run)

    def _load_narrow(self, offset: Index) -> int:
        return self.builder.pure(Op.Load, *self._narrow_pointer(offset))

    def _load_word(self, word: Index, run: int) -> int:
        # `pure`, since nothing writes these words while the kernel runs.
        b = self.builder
        if not self._is_wide(word, run):
            return b.pure(Op.Load, b.u32, self._pointer(word))
        vector = b.pure(Op.Load, self.binding.vector_type, self._vector_pointer(word // 4))
        return b.pure(Op.CompositeExtract, b.u32, self._cast_vector(vector, self._vector), word.constant % 4)

    def _shift(self, offset: Index) -> Index:
        return offset % self.per_word * self.bits

    def _decode(self, words: list[int], offset: Index) -> Parts:
        if self.per_word > 1:
            field = offset % self.per_word
            if not field.terms:
                return self.scalars.from_field(self.element, words[0], field.constant)
            shift = self.indices.id(self._shift(offset))
            words = [self.builder.pure(Op.ShiftRightLogical, self.builder.u32, words[0], shift)]
        return self.scalars.from_words(self.element, words)

    def store(self, offset: Index, value: Parts) -> None:
        if self.per_word == 1:
            words = self.scalars.to_words(self.element, value)
            for index, word in zip(self._word_indices(offset), words, strict=True):
                self._store_word(index, word)
        elif self._is_alone(offset):
            self._store_alone(offset, value)
        else:
            word = offset // self.per_word
            fields = self._fields.setdefault(word, {})
            fields[offset] = value
            if len(fields) == self.per_word:
                values = [fields[at] for at in sorted(self._fields.pop(word), key=lambda at: at.constant)]
                self._store_word(word, self.scalars.to_fields(self.element, values))

    @property
    def _ones(self) -> int:
        return self.builder.uint((1 << self.bits) - 1)

    def _field(self, bits: int, offset: Index) -> int:
        b = self.builder
        shift = self._shift(offset)
        return b.pure(Op.ShiftLeftLogical, b.u32, bits, self.indices.id(shift)) if shift.high else bits

    def _store_word(self, word: Index, value: int) -> None:
        b = self.builder
        if word.alignment() % 4:
            return b.store(self._pointer(word), value)
        vector = word // 4
        words = self._words.setdefault(vector, {})
        words[word.constant % 4] = value
        if len(words) == 4:
            del self._words[vector]
            whole = b.pure(Op.CompositeConstruct, self._vector, *(words[number] for number in range(4)))
            b.store(self._vector_pointer(vector), self._cast_vector(whole, self.binding.vector_type))

    def _store_alone(self, offset: Index, value: Parts) -> None:
        """The rest of the word belongs to other workitems."""
        b = self.builder
        [bits] = self.scalars.to_words(self.element, value)
        if self._native:
            element, pointer = self._narrow_pointer(offset)
            return b.store(pointer, b.pure(Op.UConvert, element, bits))
        pointer = self._pointer(offset // self.per_word)
        self._atomic(Op.AtomicAnd, pointer, b.pure(Op.Not, b.u32, self._field(self._ones, offset)))
        self._atomic(Op.AtomicOr, pointer, self._field(bits, offset))

    def _atomic(self, opcode: Op, pointer: int, *operands: int) -> int:
        b = self.builder
        return b.emit(opcode, b.u32, pointer, b.uint(self.scope), b.uint(0), *operands)

    def flush(self) -> None:
        for fields in self._fields.values():
            for offset, value in fields.items():
                self._store_alone(offset, value)
        for vector, words in self._words.items():
            for number, value in words.items():
                self.builder.store(self._pointer(vector * 4 + number), value)
        self._fields.clear()
        self._words.clear()

    def update_word(self, offset: Index, opcode: Op, operand: Parts) -> None:
        """One atomic instruction on a 32-bit element."""
        self._atomic(opcode, self._pointer(offset), *self.scalars.to_words(self.element, operand))

    def update(self, offset: Index, change: Callable[[Parts], Parts], atomic: bool) -> None:
        b = self.builder
        pointers = [self._pointer(word) for word in self._word_indices(offset)]

        def changed(words: list[int]) -> tuple[int, ...]:
            return self.scalars.to_words(self.element, change(self._decode(words, offset)))

        if not atomic and self.per_word == 1:
            for pointer, word in zip(pointers, changed([b.load(b.u32, p) for p in pointers]), strict=True):
                b.store(pointer, word)
            return
        [pointer] = pointers

        def attempt(carried: list[int]) -> tuple[list[int], int]:
            [new] = changed(carried)
            if self.per_word > 1:
                mask = b.pure(Op.Not, b.u32, self._field(self._ones, offset))
                others = b.pure(Op.BitwiseAnd, b.u32, carried[0], mask)
                new = b.pure(Op.BitwiseOr, b.u32, others, self._field(new, offset))
            found = self._atomic(Op.AtomicCompareExchange, pointer, b.uint(0), new, carried[0])
            return [found], b.pure(Op.INotEqual, b.bool, found, carried[0])

        b.loop_do([b.u32], [self._atomic(Op.AtomicLoad, pointer)], attempt)
