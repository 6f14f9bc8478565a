"""The numbers by which the `schedule` stage compares schedules. Another device is another instance."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class RunTerms:
    """What a subgroup does on a software driver: either a count of each thing, or the nanoseconds that one takes."""

    arithmetic: float
    """Scalar instructions."""
    gathers: float
    """Words loaded from addresses that differ between lanes."""
    broadcasts: float
    """Words loaded from one address."""
    stores: float
    """Words stored."""
    scattered: float
    """Those of the gathers and stores whose lanes each touch another cache line."""
    addresses: float
    """Addresses computed. A vector access needs only one."""
    cache_lines: float
    """Lines touched. A line that two workgroups share counts for both."""
    cache_misses: float
    """Lines of large tensors that the prefetcher misses, because they begin a workgroup's run of memory."""
    carried_values: float
    """Accumulators, once for each iteration of the loop that carries them."""
    chained_steps: float
    """Steps of a nested sum, such as one score of attention. Each waits for the last, however few sums there are."""
    iterations: float
    barriers: float
    uncached_instructions: float
    """Instructions by which a loop outgrows the processor's instruction cache, once for each iteration."""
    workgroup_starts: float


@dataclass(frozen=True)
class CompileTerms:
    """What a shader's code holds: either a count of each thing, or the microseconds that compiling one takes."""

    arithmetic: float
    gathers: float
    broadcasts: float
    stores: float
    register_pressure: float
    """Thousands of (accumulator, memory access) pairs. Each access is a branch that accumulators must live across."""
    load_pairs: float
    """Thousands of pairs of loads. Drivers compare each load with the others."""


@dataclass(frozen=True)
class LoopTerms:
    """What a phase's innermost loop holds: either a count of each thing, or the machine instructions that one takes."""

    arithmetic: float
    gathers: float
    broadcasts: float
    stores: float
    hoisted: float
    """Words that are loaded before the loop, and wait for it on the stack."""
    carried_values: float


@dataclass(frozen=True)
class SoftwarePrices:
    """A driver that runs shaders on the CPU.

    `python -m benchmarks.calibrate DEVICE` fits `run` and `compile`. The fit was then corrected, and the other fields
    chosen, by timing schedules that the model ranked close together.
    """

    run: RunTerms
    compile: CompileTerms
    loop: LoopTerms
    min_compile_budget: float
    """Microseconds: the budget of a kernel among very many."""
    compile_budget_exponent: float
    """Each of n kernels gets `compile_budget / n ** compile_budget_exponent`."""
    cached_instructions: int
    """The machine instructions that a loop can hold at full speed."""
    products: "SoftwarePrices | None" = None
    """For kernels that reuse all that they load, and so wait for instructions and not for memory. None if the same."""
    rolled_stores: float | None = None
    """The slowdown of a kernel with a `store_run`. None where `compile` misjudges the larger tiles that it allows."""
    long_vectors: float = 1
    """What a vector of two 64-bit integers costs, as a share of its four words."""
    compile_budget: float = 1.6e6
    """Microseconds that the driver may take over a program's only kernel. Longer compiles are steeply penalised."""
    expected_calls: int = 1000
    """The driver's compile time is spread over this many calls."""
    threads: int = 8
    max_lanes: int = 16
    cache_line_words: int = 16
    unprefetched_lines: int = 3
    """The lines at the start of a run of memory that are read before the prefetcher follows it."""
    cache_bytes: int = 1 << 19
    """Tensors up to this size cause no misses."""
    prologue_iterations: int = 4
    """A subgroup computes its position in about as long as this many iterations take."""


@dataclass(frozen=True)
class GpuPrices:
    """A GPU. Times are in units of one arithmetic instruction of a subgroup."""

    transaction: float
    """The time for each sector of global memory that an access touches."""
    memory_instruction: float
    """The time to issue a global load or store, and to compute its address."""
    cached_word: float
    """The time for each word that a lane moves through the cache."""
    shared_word: float
    """The time for each word that a lane moves to or from shared memory."""
    subword_store_factor: float
    """How many times its transactions a store of less than a word costs."""
    barrier: float
    subgroup_reduction: float
    """The time to reduce one value over a workgroup through subgroup ops."""
    iteration: float
    subgroup_start: float
    matrix_speedup: float
    """How many multiply-adds cooperative matrices do in the time of one."""
    resident_subgroups: int
    """With fewer subgroups than this, the device is bound by latency and not by throughput."""
    single_subgroup_factor: float
    """The slowdown of workgroups of one subgroup: a GPU holds too few workgroups to fill up with them."""
    registers: int
    """The values that a workitem of a kernel without shared tiles can hold, while enough others hide its loads."""
    loads_in_flight: int
    """The most elements of one access that are held in registers at once."""
    code_size: int
    """Instructions at which unrolling doubles the cost: it fills the instruction cache, and takes time to compile."""
    min_lanes: int
    """The subgroup size to assume where the target states a smaller one."""
    max_workgroup_size: int
    """The largest workgroup that the search starts from."""
    matrix_words: float = 0.5
    """The words that a lane reads and holds for each byte of a factor, in a subgroup of `min_lanes`.

    RDNA3 keeps a copy in every 16 lanes, so a wider subgroup does not make a lane's share smaller.
    """
    promoted_subgroups: int = 512
    """These fill the device in a promoted kernel, whose loads are few and early."""
    matrix_subgroups: int = 256
    """The same with cooperative matrices: two for each matrix unit."""
    cached_bytes: int = 1 << 16
    """A tensor up to this size stays in a core's cache."""
    cached_transaction: float = 1.0
    """The time for each sector of such a tensor."""
    global_latency: float = 100
    """What a subgroup loses by waiting for the loads of a promoted tile, after other subgroups have hidden some."""
    fill_start: float = 20
    """The time to find where a block of steps lies in one factor, and whether it is inside."""
    row_update: float = 100
    """The time that an online reduction takes, for each block of steps, to exchange and rescale a row's folds."""
    min_occupancy: float = 0.25
    """The share of a core's workitems that hides a promoted kernel's waits, in subgroups of `min_lanes`."""
    spare_registers: int = 28
    """Addresses and temporaries, beside the values that the model counts."""
    band: int = 8
    """The rows of tiles that neighbouring workgroups of a large product cover."""


SWIFTSHADER = SoftwarePrices(
    run=RunTerms(
        arithmetic=0.2,
        gathers=5.5,
        broadcasts=4,
        stores=5.5,
        scattered=0,
        addresses=2.6,
        cache_lines=1,
        cache_misses=50,
        carried_values=2.0,
        chained_steps=0,
        iterations=10,
        barriers=900,
        uncached_instructions=0.15,
        workgroup_starts=300,
    ),
    compile=CompileTerms(
        arithmetic=29, gathers=260, broadcasts=50, stores=100, register_pressure=4100, load_pairs=1900
    ),
    loop=LoopTerms(arithmetic=0.5, gathers=40, broadcasts=40, stores=40, hoisted=40, carried_values=0),
    min_compile_budget=0.9e6,
    compile_budget_exponent=0.3,
    cached_instructions=800,
)
"""Four lanes. Fitted on a Xeon."""

_LAVAPIPE_STREAMS = SoftwarePrices(
    run=RunTerms(
        arithmetic=0.075,
        gathers=5.1,
        broadcasts=0.83,
        stores=10,
        scattered=0,
        addresses=3.3,
        cache_lines=3.1,
        cache_misses=10,
        carried_values=0.88,
        chained_steps=0,
        iterations=4,
        barriers=100,
        uncached_instructions=0.13,
        workgroup_starts=150,
    ),
    compile=CompileTerms(
        arithmetic=70, gathers=2700, broadcasts=300, stores=500, register_pressure=10000, load_pairs=700
    ),
    loop=LoopTerms(arithmetic=0.5, gathers=8, broadcasts=8, stores=8, hoisted=8, carried_values=0),
    min_compile_budget=0.2e6,
    compile_budget_exponent=0.5,
    cached_instructions=4000,
    rolled_stores=1.05,
)
"""Run times were fitted on a Xeon, but for `iterations`. That and the compile times are from an EPYC."""

_LAVAPIPE_PRODUCTS = replace(
    _LAVAPIPE_STREAMS,
    run=RunTerms(
        arithmetic=0.14,
        gathers=4.4,
        broadcasts=0.61,
        stores=21,
        scattered=0.75,
        addresses=0.16,
        cache_lines=0.074,
        cache_misses=0.64,
        carried_values=0.83,
        chained_steps=1.1,
        iterations=3.5,
        barriers=100,
        uncached_instructions=0.11,
        workgroup_starts=8.7,
    ),
    compile=CompileTerms(
        arithmetic=22, gathers=2800, broadcasts=210, stores=1900, register_pressure=6600, load_pairs=610
    ),
    loop=LoopTerms(arithmetic=2, gathers=40, broadcasts=12, stores=40, hoisted=1, carried_values=10),
    cached_instructions=2550,
    rolled_stores=1.07,
    long_vectors=0.5,
)
"""Fitted on an EPYC with AVX2. There an instruction takes nearly twice as long once its loop outgrows the op cache."""

LAVAPIPE = replace(_LAVAPIPE_STREAMS, products=_LAVAPIPE_PRODUCTS)
"""Lavapipe 26, with eight lanes."""

DESKTOP_GPU = GpuPrices(
    transaction=3.0,
    memory_instruction=4.0,
    cached_word=2.0,
    shared_word=1.0,
    subword_store_factor=4,
    barrier=30.0,
    subgroup_reduction=12,
    iteration=3.0,
    subgroup_start=30.0,
    matrix_speedup=8,
    resident_subgroups=1024,
    single_subgroup_factor=1.25,
    registers=128,
    loads_in_flight=16,
    code_size=20_000,
    min_lanes=32,
    max_workgroup_size=256,
)
"""A mid-range card, estimated from vendors' published figures and not fitted to any GPU. `irflow tune` measures."""
