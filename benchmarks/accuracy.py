"""Measures each math function's greatest error, in ULP, and prints the table of `docs/numerics.md`.

python benchmarks/accuracy.py [--device NAME]... [--points N] [--worst] [FUNCTION]...
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np
from tqdm import tqdm

import irflow
import irflow_runtime

Range = tuple[float, float]
ALL, POSITIVE, UNIT = (-np.inf, np.inf), (0, np.inf), (-1, 1)


@dataclass(frozen=True)
class Function:
    op: str
    exact: Callable[..., Any]
    """A NumPy function, run on long doubles, or a function of mpmath's numbers, run on a twentieth of the points."""
    ranges: tuple[Range, ...] = (ALL,)


def _erfc(x: Any) -> Any:
    return mp.erfc(min(max(x, -40), 40))


FUNCTIONS = {
    "divide": Function("stablehlo.divide", np.divide, (ALL, ALL)),
    "sqrt": Function("math.sqrt", np.sqrt, (POSITIVE,)),
    "rsqrt": Function("math.rsqrt", lambda x: 1 / mp.sqrt(x), (POSITIVE,)),
    "cbrt": Function("math.cbrt", np.cbrt),
    **{name: Function(f"math.{name}", getattr(np, name)) for name in ("exp", "exp2", "expm1")},
    **{name: Function(f"math.{name}", getattr(np, name), (POSITIVE,)) for name in ("log", "log2", "log10")},
    "log1p": Function("math.log1p", np.log1p, ((-1, np.inf),)),
    "pow": Function("math.powf", np.power, (POSITIVE, ALL)),
    **{name: Function(f"math.{name}", getattr(np, name)) for name in ("sin", "cos", "tan", "atan")},
    **{name: Function(f"math.{name}", getattr(np, name), (UNIT,)) for name in ("asin", "acos")},
    "atan2": Function("math.atan2", np.atan2, (ALL, ALL)),
    **{name: Function(f"math.{name}", getattr(np, name)) for name in ("sinh", "cosh", "tanh", "asinh")},
    "acosh": Function("math.acosh", np.acosh, ((1, np.inf),)),
    "atanh": Function("math.atanh", np.atanh, (UNIT,)),
    "erf": Function("math.erf", mp.erf),
    "erfc": Function("math.erfc", _erfc),
    "logistic": Function("stablehlo.logistic", lambda x: 1 / (1 + mp.exp(-max(x, -1000)))),
    "erf_inv": Function("chlo.erf_inv", mp.erfinv, (UNIT,)),
    "lgamma": Function("chlo.lgamma", mp.loggamma, (POSITIVE,)),
    "digamma": Function("chlo.digamma", mp.digamma, (POSITIVE,)),
    "zeta": Function("chlo.zeta", mp.zeta, ((1, 10), (0.01, 100))),
    "bessel_i1e": Function("chlo.bessel_i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), ((-1e6, 1e6),)),
}


def sample(random: np.random.Generator, dtype: Any, limits: Range, count: int) -> np.ndarray:
    """A mixture of every magnitude, ordinary sizes and numbers near 1."""
    info, signs = np.finfo(dtype), random.choice([-1, 1], (2, count))
    kinds = [
        signs[0] * 2 ** random.uniform(info.minexp, info.maxexp - 0.01, count),
        signs[0] * 2 ** random.uniform(-12, 12, count),
        signs[0] * (1 + signs[1] * 2 ** random.uniform(-info.nmant, 0, count)),
        *(random.uniform(-end, end, count) for end in (2, 10, 0.7 * info.maxexp)),
    ]
    x = np.concatenate(kinds).astype(dtype)
    return random.choice(x[(x > limits[0]) & (x < limits[1])], count, replace=False)


def exact_values(function: Function, arrays: list[np.ndarray]) -> np.ndarray:
    if isinstance(function.exact, np.ufunc):
        return function.exact(*(array.astype(np.longdouble) for array in arrays))
    with mp.workdps(40):
        values = [function.exact(*map(mp.mpf, row)) for row in zip(*(array.tolist() for array in arrays), strict=True)]
        return np.array(
            [np.ldexp(np.longdouble(mp.nstr(m, 25)), np.clip(e, -9999, 9999)) for m, e in map(mp.frexp, values)]
        )


def program(function: Function, element: str, count: int) -> str:
    tensor, arity = f"tensor<{count}x{element}>", len(function.ranges)
    arguments = ", ".join(f"%x{number}: {tensor}" for number in range(arity))
    operands = ", ".join(f"%x{number}" for number in range(arity))
    return f"""
    func.func @main({arguments}) -> {tensor} {{
      %y = "{function.op}"({operands}) : ({", ".join([tensor] * arity)}) -> {tensor}
      return %y : {tensor}
    }}"""


def errors(got: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """In ULP. A result below the least normal number may be anything that is as small."""
    info = np.finfo(got.dtype)
    error = np.abs(got - exact) / np.ldexp(np.longdouble(1), np.frexp(exact)[1] - 1 - info.nmant)
    excused = (np.isinf(got) & (got == exact.astype(got.dtype))) | (np.maximum(abs(exact), abs(got)) <= info.tiny)
    return np.where(excused, 0, np.where(np.isnan(error), np.inf, error))


def measure(function: Function, dtype: Any, devices: list[irflow.Device], points: int, worst: bool) -> list[str]:
    random, count = np.random.default_rng(0), points if isinstance(function.exact, np.ufunc) else points // 20
    arrays = [sample(random, dtype, limits, count) for limits in function.ranges]
    exact, text, cells = exact_values(function, arrays), program(function, f"f{np.finfo(dtype).bits}", count), []
    for device in devices:
        error = errors(np.asarray(device.load(irflow.compile(text, device.target))(*arrays)[0]), exact)
        where = ", ".join(str(array[error.argmax()]) for array in arrays)
        cells.append(f"{error.max():.1f}" + (f" at {where}" if worst else ""))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", metavar="FUNCTION", help=f"any of {', '.join(FUNCTIONS)}")
    parser.add_argument("--device", action="append", help="part of a device's name; by default, every device")
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--worst", action="store_true", help="also print the argument with the greatest error")
    options = parser.parse_args()
    if unknown := set(options.functions) - set(FUNCTIONS):
        parser.error(f"unknown function: {', '.join(sorted(unknown))}")
    devices = [
        irflow.Device(name, "vulkan") for name in options.device or [info.index for info in irflow_runtime.devices()]
    ]
    columns = {np.float32: devices, np.float64: [device for device in devices if device.target.float64]}
    titles = [f"f{np.finfo(dtype).bits}, {device.name}" for dtype, users in columns.items() for device in users]
    print("| " + " | ".join(["Function", *titles]) + " |\n|---|" + "--:|" * len(titles))
    for name in tqdm(options.functions or FUNCTIONS, leave=False, disable=not sys.stderr.isatty()):
        cells = [f"`{name}`"]
        for dtype, users in columns.items():
            with np.errstate(all="ignore"):
                cells += measure(FUNCTIONS[name], dtype, users, options.points, options.worst) if users else []
        tqdm.write("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
