"""Emits the scalar ops of core IR as SPIR-V. Only f64 needs more than 32-bit shader types."""

from irflow.backend.scalars.emitter import Scalars, loop_iterations
from irflow.backend.scalars.values import Parts

__all__ = ["Parts", "Scalars", "loop_iterations"]
