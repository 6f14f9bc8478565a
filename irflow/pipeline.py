"""The compiler: its stages, and the passes of each, in order.

Passes are named here and imported when first used, which keeps start-up short.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xdsl.context import Context
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.passes import ModulePass

STAGES: dict[str, tuple[str, ...]] = {
    "import": (
        "frontend.importing.entry.SelectEntry",
        "frontend.importing.inline.InlineCalls",
        "frontend.importing.tuples.FlattenTuples",
        "frontend.importing.regions.InlineRegions",
        "frontend.importing.layouts.ExpandBitcasts",
        "frontend.importing.verify.VerifyProgram",
        "frontend.importing.entry.RecordSignature",
        "frontend.importing.nibbles.WidenNibbles",
    ),
    "lower": (
        "frontend.linalg.lift.LiftBuffers",
        "frontend.hlo.lower.LowerHlo",
        "frontend.linalg.lower.LowerLinalg",
        "frontend.linalg.float64.DemoteFloat64",
        "frontend.scalars.place.PlaceScalars",
        "frontend.scalars.sizes.UnifySizes",
    ),
    "fuse": (
        "ir.cleanup.CleanUp",
        "fusion.elementwise.FuseElementwise",
        "fusion.reshapes.DropUnitDimensions",
        "fusion.reshapes.ExpandLoops",
        "fusion.elementwise.FuseElementwise",
        "fusion.reindex.ReindexReductions",
        "ir.cleanup.CleanUp",
    ),
    "rewrite": (
        "fusion.rewrites.one_pass.FuseAttention",
        "fusion.rewrites.winograd.UseWinograd",
        "fusion.rewrites.split.SplitReductions",
        "fusion.rewrites.one_pass.FuseStatistics",
        "fusion.rewrites.packing.PackOperands",
        "ir.cleanup.CleanUp",
    ),
    "dispatch": (
        "fusion.views.FormViews",
        "fusion.wide.SplitWideGenerics",
        "fusion.dispatches.FormDispatches",
        "fusion.dispatches.ShareKernels",
        "fusion.collapse.CollapseLoops",
        "fusion.dispatches.ShareKernels",
    ),
    "bufferize": (
        "buffers.fills.MaterializeFills",
        "buffers.hoist.HoistConstants",
        "buffers.bufferize.Bufferize",
        "buffers.recycle.RecycleBuffers",
        "buffers.arenas.PlanArenas",
        "codegen.boundary.BufferizeKernels",
    ),
    "schedule": ("codegen.schedule.ScheduleKernels",),
    "tile": ("codegen.tile.TileKernels",),
}


def load_pass(path: str) -> type[ModulePass]:
    """The pass at a path such as `fusion.elementwise.FuseElementwise`."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"irflow.{module}"), name)


def run_stages(context: Context, module: ModuleOp, first: str = "import", last: str = "tile") -> None:
    names = list(STAGES)
    for stage in names[names.index(first) : names.index(last) + 1]:
        for path in STAGES[stage]:
            load_pass(path)().apply(context, module)
