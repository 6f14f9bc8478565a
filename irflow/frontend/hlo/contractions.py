"""Dots and convolutions: each is one generic that sums products."""

from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects.builtin import ComplexType
from xdsl.ir import Attribute, SSAValue

from irflow.diagnostics import error_at
from irflow.dialects.stablehlo import attributes as attrs
from irflow.frontend.hlo.complex import Complex, is_complex, part_type
from irflow.frontend.hlo.elementwise import converted
from irflow.frontend.hlo.movement import pad
from irflow.frontend.hlo.reductions import count_windows, total
from irflow.frontend.hlo.scalars import convert
from irflow.frontend.hlo.site import Rule, Site, agree
from irflow.frontend.hlo.sizes import Extent
from irflow.ir.builder import Body
from irflow.ir.index import Index
from irflow.ir.scalar import Scalar
from irflow.ir.types import F32, F64, I1, Size, element_type, is_integer, static_shape

Positions = Sequence[Sequence[Extent]]


def _accumulator(site: Site, operands: Sequence[SSAValue]) -> Attribute:
    """A type that holds the operands and the result, and has at least 32 bits if it is a float."""
    types = [site.element, *map(element_type, operands)]
    if all(map(is_integer, types)):
        return site.element
    part = F64 if F64 in map(part_type, types) else F32
    return ComplexType(part) if any(map(is_complex, types)) else part


def _contract(
    site: Site,
    operands: Sequence[SSAValue],
    shape: Sequence[Size],
    extents: Sequence[Size],
    where: Callable[..., Positions],
) -> SSAValue:
    """The sum over `extents` of the product of the operands' elements at `where(*loops)`."""
    b, wide = site.b, _accumulator(site, operands)

    def term(at: Body, *loops: Index) -> Scalar:
        product, *others = (
            convert(b.read(at, x, position, whole=False).as_unsigned(site.unsigned(number)), wide)
            for number, (x, position) in enumerate(zip(operands, where(*loops), strict=True))
        )
        for other in others:
            if is_complex(wide):
                product = (Complex.of(product) * Complex.of(other)).pack()
            else:
                product = product & other if wide == I1 else product * other
        return product

    sums = total(b, shape, extents, wide, term) if extents else b.generate(shape, term)
    return converted(b, sums, site.element, to_unsigned=site.unsigned_result)


def _einsum(site: Site, terms: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> SSAValue:
    """`terms` and `output` label the dimensions of the operands and of the result."""
    b, found = site.b, dict[Hashable, list[Index]]()
    for x, labels in zip(site.operands, terms, strict=True):
        for label, size in zip(labels, b.shape(x), strict=True):
            found.setdefault(label, []).append(size)
    sizes = {label: agree(b, extents) for label, extents in found.items()}
    summed = [label for label in sizes if label not in output]
    shape, extents = site.result_shape([sizes[label] for label in output]), b.sizes([sizes[label] for label in summed])
    order = [*output, *summed]
    loops = dict(zip(order, (*shape, *extents), strict=True))
    operands = [
        b.reshape(x, [loops[label] for label in labels]) for x, labels in zip(site.operands, terms, strict=True)
    ]
    return _contract(site, operands, shape, extents, lambda *p: [[p[order.index(n)] for n in term] for term in terms])


def _dot_general(site: Site, numbers: attrs.DotDimensions | None = None) -> SSAValue:
    numbers = numbers or attrs.dot_dimensions(site.op)
    left_rank, right_rank = (len(static_shape(x)) for x in site.operands)
    left_shared = (*numbers.lhs_batching_dimensions, *numbers.lhs_contracting_dimensions)
    shared = dict(
        zip((*numbers.rhs_batching_dimensions, *numbers.rhs_contracting_dimensions), left_shared, strict=True)
    )
    left, right = range(left_rank), [shared.get(axis, left_rank + axis) for axis in range(right_rank)]
    free = [label for label in (*left, *right) if label not in left_shared]
    return _einsum(site, (left, right), (*numbers.lhs_batching_dimensions, *free))


def _dot(site: Site) -> SSAValue:
    return _dot_general(site, attrs.DotDimensions((), (), (len(static_shape(site.operands[0])) - 1,), (0,)))


def _configured_einsum(site: Site) -> SSAValue:
    config = attrs.text(site.op, "einsum_config").replace(" ", "")
    inputs, arrow, output = config.partition("->")
    ranks = [len(static_shape(value)) for value in (*site.operands, site.op.results[0])]
    if not arrow:
        output = "..." * ("..." in inputs) + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))

    def labels(term: str, rank: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    parts = [labels(term, rank) for term, rank in zip((*inputs.split(","), output), ranks, strict=False)]
    known = {label for part in parts[:-1] for label in part}
    if inputs.count(",") != len(ranks) - 2 or list(map(len, parts)) != ranks or len(known & {*parts[-1]}) != ranks[-1]:
        raise error_at(site.op, f"the configuration '{config}' does not fit the operands and the result")
    return _einsum(site, parts[:-1], parts[-1])


def _convolution(site: Site) -> SSAValue:
    b, op, (x, kernel, *rest) = site.b, site.op, site.operands
    numbers = attrs.conv_dimensions(op)
    count = len(numbers.input_spatial_dimensions)
    strides, spreads, gaps = (
        attrs.ints(op, name, (1,) * count) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = site.numbers(2) if rest else [amount for pair in attrs.pairs(op, "padding", count) for amount in pair]
    mirrored = attrs.flags(op, "window_reversal", count)
    feature_groups, batch_groups = (attrs.integer(op, f"{kind}_group_count", 1) for kind in ("feature", "batch"))

    def spatial(amounts: Sequence[Extent]) -> list[Extent]:
        return _ordered(
            (numbers.input_batch_dimension, numbers.input_feature_dimension),
            numbers.input_spatial_dimensions,
            0,
            0,
            *amounts,
        )

    if any(amount != 1 for amount in spreads) or any(Index.of(amount) != Index() for amount in padding):
        zero = b.full((), 0, element_type(x))
        x = pad(b, x, zero, spatial(padding[::2]), spatial(padding[1::2]), spatial([n - 1 for n in spreads]))
    image, weights, groups = b.shape(x), b.shape(kernel), feature_groups * batch_groups
    taps = [weights[axis] for axis in numbers.kernel_spatial_dimensions]
    lengths = [image[axis] for axis in numbers.input_spatial_dimensions]
    channels, features = (
        weights[numbers.kernel_input_feature_dimension],
        weights[numbers.kernel_output_feature_dimension],
    )
    batch, per_group = image[numbers.input_batch_dimension] // batch_groups, features // groups
    agree(b, [image[numbers.input_feature_dimension], channels * feature_groups])
    agree(b, [image[numbers.input_batch_dimension], batch * batch_groups])
    agree(b, [features, per_group * groups])
    outer = (numbers.output_batch_dimension, numbers.output_feature_dimension)
    windows = [count_windows(b, *sizes) for sizes in zip(lengths, taps, strides, gaps, strict=True)]
    shape = site.result_shape(_ordered(outer, numbers.output_spatial_dimensions, batch, features, *windows))
    # Two loops run over the features, one over the groups and one inside a group, so that every map is linear.
    axis, split = numbers.output_feature_dimension, groups > 1 and per_group != Index(1)
    loops = (*shape[:axis], groups, b.size(per_group), *shape[axis + 1 :]) if split else shape

    def where(*p: Index) -> Positions:
        *offsets, channel = p[len(loops) :]
        group = p[axis] if groups > 1 else Index()
        out = [*p[:axis], group * per_group + p[axis + 1], *p[axis + 2 :]] if split else p
        places = [
            out[a] * s + k * g
            for a, s, k, g in zip(numbers.output_spatial_dimensions, strides, offsets, gaps, strict=True)
        ]
        sample = out[numbers.output_batch_dimension] + (group * batch if batch_groups > 1 else 0)
        feature = channel + (group * channels if feature_groups > 1 else 0)
        flipped = [size - 1 - k if mirror else k for size, k, mirror in zip(taps, offsets, mirrored, strict=True)]
        image_axes = (numbers.input_batch_dimension, numbers.input_feature_dimension)
        kernel_axes = (numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension)
        return (
            _ordered(image_axes, numbers.input_spatial_dimensions, sample, feature, *places),
            _ordered(kernel_axes, numbers.kernel_spatial_dimensions, channel, out[axis], *flipped),
        )

    return b.reshape(_contract(site, (x, kernel), loops, b.sizes((*taps, channels)), where), shape)


def _ordered(first: Sequence[int], spatial: Sequence[int], *values: Extent) -> list[Extent]:
    """`values`, which go with the axes `first` and then `spatial`, in the order of the axes."""
    placed = dict(zip((*first, *spatial), values, strict=True))
    return [placed[axis] for axis in range(len(placed))]


RULES: dict[str, Rule] = {
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.einsum": _configured_einsum,
    "stablehlo.unary_einsum": _configured_einsum,
    "stablehlo.convolution": _convolution,
    "stablehlo.dynamic_conv": _convolution,
}
