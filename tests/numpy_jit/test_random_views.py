"""Random programs of views and writes, against NumPy."""

import math
import random

import numpy as np
import pytest
from numpy_jit.twins import check

import tensorweld as tw


def random_key(rng, shape):
    """`k` holds 0, 1 and -1, which only the running program knows."""
    items = []
    for size in shape[: rng.randint(0, len(shape))]:
        ends = [rng.choice(["", rng.randint(-size, size)]) for _ in range(2)]
        choices = [":", f"{ends[0]}:{ends[1]}", f"{ends[0]}::{rng.choice([2, 3, -1, -2])}", "None, :"]
        if size > 2:
            choices += [str(rng.randrange(-size, size)), f"k[{rng.randrange(3)}]", "k[1]:k[1] + 2", "k"]
        items.append(rng.choice(choices))
    return ", ".join(items if "..." in items else [*items, "..."])


def random_shape(rng, size):
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1]))
        size //= shape[-1]
    return (*shape, size)


def random_line(rng, scope, names):
    name, new = rng.choice(names), f"v{len(names)}"
    x = scope[name]
    key = random_key(rng, x.shape)
    peers = [other for other in names if scope[other].shape == x.shape]
    views = [
        *[f"{name}[{key}]"] * 4,
        f"{name}.transpose({rng.sample(range(x.ndim), x.ndim)})",
        *[f"{name}.reshape({random_shape(rng, math.prod(x.shape))}, order={rng.choice('CCF')!r})"] * 2,
        f"{name}.ravel({rng.choice('CFK')!r})",
        f"np.flip({name})" if x.ndim else name,
        f"np.diagonal({name}, {rng.randint(-1, 1)})" if x.ndim > 1 else name,
        f"{name}.copy({rng.choice('CF')!r})",
        f"np.asarray({name} + {rng.choice(peers)})",
    ]
    if rng.random() < 0.6 or not x.flags.writeable:
        return f"{new} = {rng.choice(views)}", new
    number = rng.randint(100, 999)
    writes = [
        f"{name}[{key}] = {number}",
        f"{name}[{key}] += {name}[{key}] * 2 + {number}",
        f"{name} -= {rng.choice(peers)}",
        f"{name}[...] = np.arange({x.size}).reshape({x.shape})",
        f"{name}[{name} % 3 == 0] += {number}",
        f"np.negative({rng.choice(peers)}, out={name})",
    ]
    return rng.choice(writes), None


def random_program(seed):
    rng = random.Random(seed)
    shape = rng.choice([(24,), (4, 6), (6, 6), (3, 4, 5)])
    x, k = np.arange(math.prod(shape)).reshape(shape), np.array([0, 1, -1])
    scope, names = {"np": np, "v0": x.copy(), "k": k}, ["v0", "v1"]
    lines = [f"v1 = np.arange({x.size}).reshape({shape}) * 7"]
    exec(lines[0], scope)
    for _ in range(14):
        line, new = random_line(rng, scope, names)
        exec(line, scope)
        lines.append(line)
        names += [new] if new else []
    text = "\n    ".join(["def f(v0, k):", *lines, f"return {', '.join(names)}"])
    scope = {"np": np}
    exec(text, scope)
    return text, scope["f"], (x, k)


@pytest.mark.parametrize(("backend", "seeds"), [("reference", range(200)), ("cpu", range(300, 310))])
def test_random_programs(backend, seeds):
    refused = 0
    for seed in seeds:
        text, function, arguments = random_program(seed)
        try:
            check(function, *arguments, backend=backend)
        except Exception as error:
            if not isinstance(error, tw.TensorweldError) or not any(
                why in error.problem for why in ("may not share", "order")
            ):
                error.add_note(f"seed {seed}:\n{text}")
                raise
            refused += 1
    assert refused <= len(seeds) // 7
