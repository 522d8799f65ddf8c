"""Seeded arguments for expressions, by name."""

import zlib

import numpy as np
from numpy_functions.harness import Case

REAL = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint32",
    "int32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
ALL = [*REAL, "complex64", "complex128"]

# Random arrays of the type under test. Those in HOLED have NaN in places, if the type has it.
SHAPES = {
    "s": (),
    "one": (1,),
    "u": (3,),
    "v": (7,),
    "w": (7,),
    "long": (67,),
    "taps": (20,),
    "row": (5,),
    "col": (4, 1),
    "m": (4, 5),
    "n": (4, 5),
    "tall": (5, 3),
    "sq": (4, 4),
    "sqs": (2, 3, 3),
    "c": (2, 3, 4),
    "d": (2, 4, 5),
    "none": (0,),
    "e": (0, 3),
    "h": (4, 5),
    "hv": (67,),
}
HOLED = ("h", "hv")

FIXED = {
    "mask": np.arange(20).reshape(4, 5) % 3 > 0,
    "ix": np.array([2, -1, 0, 2, -4], np.int32),
    "ix2": np.arange(12, dtype=np.uint8).reshape(4, 3) * 7 % 4,
    "labels": np.array([1, 0, 4, 4, 1, 4, 0]),
    "knots": np.array([-2.5, -1, 0, 0.5, 1, 2, 4]),
    "positive": np.array([0.5, 1, 2, 3, 0.25]),
    "qs": np.array([0, 0.1, 0.5, 0.75, 1]),
    "k": np.array(2),
    "weak": 0.3,
    "weak_complex": 0.5 - 2j,
}


def random(name, dtype):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    shape, dtype = SHAPES[name], np.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(
            rng.integers(-5 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 6, shape), dtype
        )
    x = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    if name in HOLED:
        x[(rng.random(shape) < 0.2) & (np.arange(shape[-1]) > 0)] = np.nan
        x[..., 3] = np.nan
    return np.asarray(x, dtype)


def awkward(dtype):
    """Values at the edges of a type. Complex ones are ordinary, since NumPy's edges depend on its C library."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [
            0,
            1,
            2,
            3,
            7,
            12,
            63,
            64,
            100,
            -1,
            -2,
            -7,
            -12,
            info.bits,
            info.min,
            info.max,
            info.max - 1,
        ]
        return np.array([x for x in numbers if x >= info.min], dtype)
    if dtype.kind == "c":
        return np.array([1.5 + 0.25j, -0.5 + 2j, -0.5 - 1.25j, 0.3 - 0.1j, 2.5, 0.75j], dtype)
    info = np.finfo(dtype)
    sizes = [
        0,
        0.1,
        0.5,
        0.75,
        1,
        1.5,
        2,
        2.5,
        3,
        8,
        30.25,
        1000,
        info.smallest_subnormal,
        info.tiny,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype)


def pairs(left, right):
    return dict(zip("xy", (each.ravel() for each in np.meshgrid(awkward(left), awkward(right))), strict=True))


def case(text, dtype, ulps=0, normwise=False):
    """`x` and `y` are every pair of awkward values, and `z` is each one of them."""
    arguments = {}
    for name in compile(text, "case", "eval").co_names:
        if name in SHAPES:
            arguments[name] = random(name, dtype)
        elif name in FIXED:
            arguments[name] = FIXED[name]
        elif name in ("x", "y", "z"):
            arguments[name] = awkward(dtype) if name == "z" else pairs(dtype, dtype)[name]
    return Case(text, arguments, ulps, normwise)
