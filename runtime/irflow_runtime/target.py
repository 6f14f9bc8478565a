"""What the compiler may assume about the device that will run a module."""

import dataclasses
import json
from dataclasses import dataclass

from irflow_runtime.errors import ArgumentError

MIB = 1 << 20


@dataclass(frozen=True)
class Target:
    """Limits and features. The defaults are those that Vulkan 1.1 guarantees."""

    name: str
    software: bool = False
    """The driver runs shaders on the CPU, which wants other schedules than a GPU."""
    subgroup_size: int = 32
    """A hint for schedules; no shader's result depends on it."""
    max_workitems: int = 128
    max_workgroups: int = 65535
    max_shared_bytes: int = 16384
    max_bindings: int = 4
    max_buffer_bytes: int = 128 * MIB
    max_push_constant_bytes: int = 128
    max_loop_iterations: int | None = 65535
    """Summed over a workitem's loops. Older lavapipe stops looping there, without an error."""
    subgroup_arithmetic: bool = False
    float64: bool = False
    int64: bool = False
    float16: bool = False
    storage16: bool = False
    storage8: bool = False
    cooperative_matrices: tuple[tuple[int, int, int], ...] = ()
    """The (M, N, K) shapes of f16 products that accumulate in f32."""

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> "Target":
        fields = json.loads(text)
        shapes = tuple((m, n, k) for m, n, k in fields.pop("cooperative_matrices", ()))
        return Target(**fields, cooperative_matrices=shapes)


NAMED_TARGETS = {
    "portable": Target("portable"),
    "gpu": Target(
        "gpu",
        max_workitems=256,
        max_shared_bytes=32768,
        max_bindings=24,
        max_buffer_bytes=1024 * MIB,
        subgroup_arithmetic=True,
    ),
    "cpu": Target("cpu", software=True, subgroup_size=8, max_workitems=256, max_shared_bytes=32768, max_bindings=24),
}


def _is_possible(value: object, usual: object) -> bool:
    """Whether a field, whose value in the portable target is `usual`, can hold `value`."""
    if isinstance(usual, tuple):
        shapes = value if isinstance(value, tuple) else [()]
        return all(isinstance(s, tuple) and len(s) == 3 and all(_is_possible(n, 1) for n in s) for s in shapes)
    return type(value) is type(usual) and (type(value) is not int or value > 0)


def resolve_target(target: Target | str | None) -> Target:
    if isinstance(target, Target):
        for name, usual in vars(NAMED_TARGETS["portable"]).items():
            value = getattr(target, name)
            if not _is_possible(value, usual) and not (name == "max_loop_iterations" and value is None):
                raise ArgumentError(f"a target's {name} cannot be {value!r}")
        return target
    if target is None:
        return NAMED_TARGETS["portable"]
    if not isinstance(target, str) or target not in NAMED_TARGETS:
        raise ArgumentError(f"unknown target {target!r}: use device.target or one of {', '.join(NAMED_TARGETS)}")
    return NAMED_TARGETS[target]
