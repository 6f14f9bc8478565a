"""A compiled program: shaders, and the host program that launches them."""

from dataclasses import dataclass

from irflow_runtime.kernel import Kernel
from irflow_runtime.steps import Dispatch, HostProgram, walk
from irflow_runtime.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    kernels: tuple[Kernel, ...]
    program: HostProgram
    target: Target

    @property
    def dispatch_count(self) -> int:
        """The dispatches of a call. A loop's body counts once."""
        return sum(isinstance(step, Dispatch) for step in walk(self.program.steps))

    @property
    def transient_bytes(self) -> int:
        """Peak device memory besides arguments, results and constants."""
        return self.program.transient_bytes
