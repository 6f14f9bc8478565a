"""The device model: every price and size by which the compiler chooses between programs that give the same result.

A `Target` says what a device can do, and a `DeviceModel` what is fast on it. To add a device, add an instance
below, usually as `replace(GPU, ...)`, and have `device_model` select it.

The prices here are estimates, chosen by timing on software drivers. None was measured on a GPU.
"""

from dataclasses import dataclass, replace

from irflow.compiler.device import loop_prices, schedule_prices
from irflow.compiler.device.instructions import INSTRUCTIONS, WITH_HALVES, InstructionCounts
from irflow.compiler.device.loop_prices import LoopPrices
from irflow.compiler.device.schedule_prices import GpuPrices, SoftwarePrices
from irflow_runtime.target import MIB, Target


@dataclass(frozen=True)
class OpPrices:
    """The unit is one simple scalar op, such as an addition, at one point of a generic's loops."""

    hoisted_op: float = 0.25
    """What the code generator mostly folds or hoists: arithmetic on positions, and ops on loop-invariant values."""
    load: float = 2
    gather: float = 8
    """A load from a position that depends on data."""
    division: float = 8
    """By anything but a constant."""
    function: float = 12
    """A routine of many instructions, such as `exp`."""
    round_trip: float = 8
    """Storing an element, and loading it in another dispatch."""
    dispatch: int = 1 << 17
    """Launching a kernel and waiting for it."""
    expensive: float = 8
    """From this price on, an op is not repeated in each of its readers."""


@dataclass(frozen=True)
class FusionLimits:
    """How much a kernel may lose by fusion. A point is one iteration of a generic's loops."""

    modest_points: int = 1 << 19
    """A reduction of this size loses less than a dispatch costs in a worse register tile, or with scalar loads."""
    tiling_speedup: int = 4
    """How many times as fast a contraction runs when it has all its parallel loops to tile."""
    register_reuse: int = 4
    """Points of a register tile that share a value which is the same along one of its loops."""
    contraction_register_reuse: int = 8
    """The same, in a contraction."""
    max_serial_points: int = 1 << 13
    """What one tile may run through, when some parallel loops of its reductions are inner loops."""
    max_scratch_elements: int = 1024
    """Results of such reductions that one tile may keep."""
    max_repeated_cost: float = 128
    """Scalar ops that the passes over a row may repeat for each element, as softmax repeats its exponential."""
    max_cheap_cost: float = 20
    """Scalar ops, for each element, of a producer that every reader may compute for itself."""
    max_cheap_ops: int = 64
    """The code size of such a producer."""
    max_instructions: int = 8000
    """In the code for one point of a kernel. A driver's compile time grows with the square of a shader's length."""


@dataclass(frozen=True)
class Streaming:
    """What a product takes into its kernel when it reads its matrix once, for one vector or a few."""

    repeated_ops: int
    """Scalar ops that its tiles may repeat, all together, to save a dispatch before it."""
    max_vectors: int = 4
    """With more, it gains from tiles that share the matrix."""
    min_depth: int = 32
    """The fewest terms in one of its sums."""
    min_points: int = 1 << 11
    """Its fewest multiply-adds. Smaller products fuse with anything as they are."""
    max_sums: int = 12
    """That one point of its parallel loops may keep, when it is merged with others or computes results in pairs."""
    min_tiles: int = 16
    """The fewest such points that merging may leave."""


@dataclass(frozen=True)
class ContractionPrices:
    """The unit is one multiply-add of a well tiled contraction. These choose between algorithms."""

    word: float
    """Loading or storing one 32-bit word of an intermediate tensor."""
    dispatch: float = 1 << 21
    online_registers: int | None = None
    """Words that an online reduction can keep live at full speed. With twice as many, a multiply-add costs two.

    None where no such slowdown has been measured.
    """
    online_widening: float = 0
    """Widening a 16-bit key or value, where an online reduction has no shared tiles and does that for each query."""


@dataclass(frozen=True)
class ReductionSizes:
    """A step is one iteration of a reduction's loops, and a row is the steps that give one result."""

    parallel_rows: int
    """How many independent rows keep the device busy."""
    min_chunk_steps: int
    """The fewest steps that are worth a row of their own."""
    min_split_steps: int
    """A shorter row is not worth a second dispatch."""
    resident_steps: int
    """A row of this length stays in registers or the cache, so that a second pass over it costs nothing."""
    max_head_elements: int = 256
    """In attention, a workitem keeps one query and one row of the result in registers."""
    min_queries: int = 8
    """With fewer, attention's scores are no larger than its keys, and separate kernels have more workitems."""
    attention_tiles: int = 0
    """The workgroups that an attention needs to keep the device busy. With far fewer, its keys are cut into chunks."""
    min_chunk_keys: int = 256
    partials_at_once: int = 1 << 20
    """The partial results that a workitem loads between two barriers. A GPU's compiler may hold them all at once."""


@dataclass(frozen=True)
class PackingThreshold:
    """The least operand of a contraction that repays a copy into panels."""

    reuse: int
    """Results that each element takes part in."""
    bytes: int


@dataclass(frozen=True)
class Packing:
    panel_elements: int
    """The width of a panel, which is about that of a workgroup's tile."""
    each_call: PackingThreshold | None
    """For an operand that is not constant, and so outgrows the cache. None if the copy never pays."""
    once: PackingThreshold = PackingThreshold(reuse=8, bytes=1 << 14)
    """For weights. A matrix-vector product streams them in any layout, and small ones stay in the cache."""


@dataclass(frozen=True)
class DeviceModel:
    contractions: ContractionPrices
    reductions: ReductionSizes
    packing: Packing
    schedule: SoftwarePrices | GpuPrices
    """Its type also selects the cost model of the `schedule` stage."""
    instructions: InstructionCounts = INSTRUCTIONS
    ops: OpPrices = OpPrices()
    fusion: FusionLimits = FusionLimits()
    loops: LoopPrices = loop_prices.GPU
    streaming: Streaming = Streaming(repeated_ops=1 << 24)
    moves_longs: bool = False
    """An access costs the same for each component, so 16 bytes are best moved as two 64-bit integers."""
    multiplies_narrow: bool = False
    """It may have matrix units or dot products, so a contraction should see its factors before they are widened."""


GPU = DeviceModel(
    contractions=ContractionPrices(word=40),
    reductions=ReductionSizes(
        parallel_rows=1024,
        min_chunk_steps=1 << 11,
        min_split_steps=1 << 15,
        resident_steps=4096,
        min_queries=1,
        attention_tiles=128,
        partials_at_once=64,
    ),
    packing=Packing(panel_elements=64, each_call=None),
    schedule=schedule_prices.DESKTOP_GPU,
)

GPU_WITH_HALVES = replace(GPU, instructions=WITH_HALVES, multiplies_narrow=True)

LAVAPIPE = DeviceModel(
    contractions=ContractionPrices(word=20, online_widening=2),
    reductions=ReductionSizes(parallel_rows=128, min_chunk_steps=1 << 12, min_split_steps=1 << 16, resident_steps=255),
    packing=Packing(panel_elements=32, each_call=PackingThreshold(reuse=1024, bytes=4 * MIB)),
    schedule=schedule_prices.LAVAPIPE,
    loops=loop_prices.SOFTWARE,
    streaming=Streaming(repeated_ops=1 << 17),
    moves_longs=True,
)

SWIFTSHADER = replace(
    LAVAPIPE,
    contractions=ContractionPrices(word=6, online_registers=64, online_widening=4),
    schedule=schedule_prices.SWIFTSHADER,
)


def device_model(target: Target) -> DeviceModel:
    if not target.software:
        return GPU_WITH_HALVES if target.float16 and target.keeps_subnormals16 else GPU
    return SWIFTSHADER if target.subgroup_size <= 4 else LAVAPIPE


def moves_longs(target: Target) -> bool:
    """Whether a vector of 16 bytes is loaded and stored as two 64-bit integers."""
    return target.int64 and device_model(target).moves_longs
