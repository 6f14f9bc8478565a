"""The cost model: which of the legal kernels are worth making."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from irflow.fusion.boundaries import Boundary
from irflow.fusion.costs import DISPATCH, LOAD, ROUND_TRIP, points
from irflow.fusion.graph import Node
from irflow.fusion.legality import Layout
from irflow.ir.types import byte_size, dynamic_sizes, element_type, static_shape
from irflow_runtime.target import Target

_MAX_OPERANDS = 24
"""Leaves push constants for sizes."""
_MAX_MEMBERS = 48
_MAX_REDUCTIONS = 6
_MAX_EXTRA_OPS = 1024
"""Ops that a kernel's code may hold beyond one copy of each body."""
_TILING_GAIN = 4
"""How much faster a contraction runs when it has all its parallel loops to tile."""
_MAX_SERIAL = 1 << 13
"""Points of reductions that one tile may run through, when some of their parallel loops are inner ones."""
_MAX_SCRATCH = 1024
_MAX_PASS_COST = 128
"""What the passes over a row may repeat for each element, as softmax repeats its exponential."""
_CHEAP_COST, _CHEAP_SIZE = 20, 64
_LARGE_CONSTANT_BYTES = 1 << 20


def binding_limit(target: Target) -> int:
    return min(target.max_bindings, _MAX_OPERANDS)


@dataclass(frozen=True)
class Footprint:
    """A generic, together with the cheap producers that are copied into it."""

    cost: float
    size: int
    extracts: int
    bytes_read: int
    bytes_written: int

    @property
    def expands(self) -> bool:
        """Whether storing it takes much more memory than its inputs do, as with dequantised weights."""
        return self.bytes_written >= 1.75 * self.bytes_read


def footprint(node: Node, copied: Mapping[Node, Footprint]) -> Footprint:
    cost, size, bytes_read = node.work.cost, node.work.size + len(node.reads), 0
    extracts = sum(bool(node.work.loops_of(extract.result)) for extract in node.work.extracts)
    for read in node.reads:
        elements = points(static_shape(read.source))
        share = min(node.points / max(elements, 1), 1)
        if read.producer is not None and (inner := copied.get(read.producer)):
            cost, size, extracts = cost + inner.cost - LOAD, size + inner.size, extracts + inner.extracts
            bytes_read += int(inner.bytes_read * share)
        else:
            bytes_read += int(elements * share) * byte_size(element_type(read.source))
    written = sum(node.points * byte_size(element_type(result)) for result in node.op.results)
    return Footprint(cost, size, extracts, bytes_read, written)


def is_cheap(node: Node, total: Footprint) -> bool:
    """Whether every reader may compute it for itself, even in a contraction's loads: padding, conversion, a mask."""
    if node.is_root or node.in_memory or node.work.expensive or (node.is_constant and not total.expands):
        return False
    if total.cost > _CHEAP_COST or total.size > _CHEAP_SIZE or total.extracts > 1:
        return False
    return total.bytes_read <= (2 if len(node.reads) == 1 else 1.25) * total.bytes_written + 64


def is_hoisted(node: Node, total: Footprint) -> bool:
    """Whether it should be computed at load. What would unpack large weights for good is not."""
    return node.is_constant and not (total.expands and total.bytes_read > _LARGE_CONSTANT_BYTES)


def is_large_contraction(node: Node) -> bool:
    return node.is_contraction and not _are_small([node], node.points)


def _are_small(reductions: Sequence[Node], sharers: int) -> bool:
    """Whether launching the reductions would cost more than running them badly, on `sharers` workitems or teams."""
    total = sum(node.points * (_TILING_GAIN if node.is_contraction else 1) for node in reductions)
    is_static = not any(dynamic_sizes(node.extents) for node in reductions)
    return is_static and total <= DISPATCH and sum(node.points for node in reductions) <= _MAX_SERIAL * sharers


def objection(
    layout: Layout,
    parts: Sequence[Layout],
    footprints: Mapping[Node, Footprint],
    copies: frozenset[Node],
    target: Target,
) -> Boundary | None:
    """Why the kernel is worse than the `parts` that it would replace, if it is."""
    owned = [node for node in layout.members if node not in copies]
    if any(is_hoisted(node, footprints[node]) for node in owned) and not all(node.is_constant for node in owned):
        return Boundary.CONSTANT
    passes = _passes(layout)
    return (
        _parallelism(layout)
        or _recomputation(layout, passes, {node: footprints[node].cost for node in owned})
        or excess(layout, parts, target)
    )


def excess(layout: Layout, parts: Sequence[Layout], target: Target) -> Boundary | None:
    """The limit that the kernel exceeds, and none of its `parts` did."""
    if layout.operands > max(binding_limit(target), *(part.operands for part in parts)):
        return Boundary.BINDINGS
    extra = sum(
        (node.work.size + len(node.reads)) * (sum(copies for copies, _ in passes.values()) - 1)
        for node, passes in _passes(layout).items()
    )
    reductions = sum(node.is_root for node in layout.members)
    if extra > _MAX_EXTRA_OPS or len(layout.members) > _MAX_MEMBERS or reductions > _MAX_REDUCTIONS:
        return Boundary.CODE_SIZE
    return None


def walk_together(layout: Layout) -> bool:
    """Whether kernels that only read the same tensor gain from being one: they must share all their parallel loops."""
    return not any(
        anchor.is_contraction or layout.missing_extents(anchor) or (anchor.is_root and layout.inner_extents(anchor))
        for anchor in layout.outer
    )


def _parallelism(layout: Layout) -> Boundary | None:
    reductions = [anchor for anchor in layout.outer if any(anchor.reduces)]
    if any(map(is_large_contraction, reductions)):
        alone = len(reductions) == 1 and not any(map(layout.inner_extents, layout.outer))
        return None if alone else Boundary.CONTRACTION
    in_scratch = [anchor for anchor in reductions if layout.inner_extents(anchor)]
    scratch = sum(points(layout.inner_extents(anchor)) * len(anchor.op.results) for anchor in in_scratch)
    if in_scratch and (scratch > _MAX_SCRATCH or not _are_small(reductions, points(layout.extents))):
        return Boundary.PARALLELISM
    # A stored generic may have inner loops about as long as those that a reduction already has.
    longest = max((anchor.points // max(points(layout.extents), 1) for anchor in reductions), default=0)
    for anchor in layout.outer:
        inner = layout.inner_extents(anchor)
        if not anchor.is_root and inner and points(inner) > (4 * longest if longest else 0):
            return Boundary.PARALLELISM
    return None


Passes = dict[Node, dict[Node | None, tuple[int, int]]]
"""For each generic and each pass that evaluates it: the copies of its body, and the evaluations of those.
A pass is the inner loops of an anchor. None is the code outside them, where anchors share values."""


def _passes(layout: Layout) -> Passes:
    passes: Passes = defaultdict(dict)
    for anchor, trace in layout.traces.items():
        outer = layout.outer[anchor]
        for node, positions in trace.visits.items():
            copies, evaluations = Counter[Node | None](), Counter[Node | None]()
            for position in positions:
                inner = [loop for index in position for loop in index.variables() if loop >= 0 and outer[loop] < 0]
                key = anchor if inner else None
                copies[key] += 1
                if any(anchor.reduces[loop] for loop in inner):
                    evaluations[key] += anchor.points
                else:
                    evaluations[key] += points(
                        anchor.extents[loop] for loop in anchor.axes if inner or outer[loop] >= 0
                    )
            for key in copies:
                passes[node][key] = max(passes[node].get(key, (0, 0)), (copies[key], evaluations[key]))
    return passes


def _recomputation(layout: Layout, passes: Passes, costs: Mapping[Node, float]) -> Boundary | None:
    waste = 0.0
    for node, cost in costs.items():
        if node.is_root:
            continue
        counts = [evaluations for _, evaluations in passes[node].values()]
        repeats = sum(max(count - node.points, 0) for count in counts)
        if (len(counts) - 1) * cost > _MAX_PASS_COST:
            repeats = max(sum(counts) - node.points, 0)
        saved = 0 if node in layout.outer else node.points * ROUND_TRIP
        # Each repeat replaces a load of the stored value.
        waste += max(repeats * (cost - LOAD) - saved, 0)
    return Boundary.RECOMPUTATION if waste > DISPATCH else None
