"""Times programs on JAX's libraries with XLA, and then unchanged with TENSORWELD_JAX=1.

It needs diffrax, optimistix, lineax, equinox, flax, optax, numpyro and blackjax. Each program is of the kind
in its library's README or first tutorial, with default options. Each engine runs in a process of its own, in
alternating rounds. The figure is the median call of the best round, after the first call. A program scores
only if it gives XLA's results and leaves nothing to XLA.

The disk caches are as they are by default: tensorweld's is on, and starts empty, and JAX's is off. That
matters only to NumPyro, which has JAX compile its loop again in every run.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROUND_SECONDS = 0.5
Run = Callable[[], Any]  # Gives the same tree of arrays each time.
PROGRAMS: dict[str, tuple[Callable[[], Run], float]] = {}


def program(tolerance: float = 1e-3) -> Callable[[Callable[[], Run]], Callable[[], Run]]:
    """The tolerance is a fraction of each result's largest element."""

    def add(make: Callable[[], Run]) -> Callable[[], Run]:
        PROGRAMS[make.__name__] = make, tolerance
        return make

    return add


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


@program()
def diffrax_ode() -> Run:
    import diffrax

    def predators(t, y, args):
        prey, hunters = y
        return jnp.stack([0.1 * prey - 0.02 * prey * hunters, -0.4 * hunters + 0.02 * prey * hunters])

    term, start = diffrax.ODETerm(predators), jnp.array([10.0, 10.0])
    times = diffrax.SaveAt(ts=jnp.linspace(0, 140, 1000))
    return lambda: diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 140, 0.1, start, saveat=times).ys


@program()
def diffrax_neural_ode_gradient() -> Run:
    import diffrax
    import equinox as eqx

    field = eqx.nn.MLP(2, 2, 64, 2, activation=jax.nn.softplus, key=jax.random.key(0))
    starts, times = normal(32, 2), jnp.linspace(0, 2, 20)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(field, starts):
        def solve(start):
            term, saved = diffrax.ODETerm(lambda t, y, args: field(y)), diffrax.SaveAt(ts=times)
            return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, start, saveat=saved).ys

        return jnp.mean(jax.vmap(solve)(starts) ** 2)

    return lambda: loss(field, starts)


@program()
def optimistix_least_squares() -> Run:
    import optimistix as optx

    def residuals(p, data):
        t, y = data
        return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t) + p[3] - y

    t = jnp.linspace(0, 5, 500)
    data = t, 3 * jnp.exp(-0.7 * t) * jnp.cos(2 * t) + 1 + 0.05 * normal(500)
    solver, start = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4), jnp.array([1.0, 1.0, 1.5, 0.0])
    return lambda: optx.least_squares(residuals, solver, start, data).value


@program()
def optimistix_minimise() -> Run:
    import optimistix as optx

    def rosenbrock(x, args):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    solver, start = optx.BFGS(rtol=1e-5, atol=1e-5), jnp.zeros(8)
    return lambda: optx.minimise(rosenbrock, solver, start).value


@program()
def lineax_solves() -> Run:
    import lineax as lx

    tall, square = normal(100, 80), normal(100, 100, seed=1) + 15 * jnp.eye(100)
    solvers = (tall, lx.QR()), (square, lx.GMRES(rtol=1e-4, atol=1e-4))
    vector = normal(100, seed=2)
    return lambda: [lx.linear_solve(lx.MatrixLinearOperator(a), vector, how).value for a, how in solvers]


@program()
def equinox_rnn_gradient() -> Run:
    import equinox as eqx

    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.GRUCell(2, 32, key=keys[0]), eqx.nn.Linear(32, 1, key=keys[1])
    xs, ys = normal(32, 64, 2), normal(32, 1, seed=1)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(model, xs, ys):
        cell, head = model

        def predict(sequence):
            return head(jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(32), sequence)[0])

        return jnp.mean((jax.vmap(predict)(xs) - ys) ** 2)

    return lambda: loss(model, xs, ys)


@program()
def flax_cnn_gradient() -> Run:
    import optax
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(1, 32, (3, 3), rngs=rngs)
            self.second = nnx.Conv(32, 64, (3, 3), rngs=rngs)
            self.hidden = nnx.Linear(3136, 256, rngs=rngs)
            self.out = nnx.Linear(256, 10, rngs=rngs)

        def __call__(self, x):
            for layer in self.first, self.second:
                x = nnx.avg_pool(nnx.relu(layer(x)), (2, 2), (2, 2))
            return self.out(nnx.relu(self.hidden(x.reshape(len(x), -1))))

    @nnx.jit
    @nnx.value_and_grad
    def loss(net, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(net(images), labels).mean()

    net, images, labels = Net(nnx.Rngs(0)), normal(32, 28, 28, 1), jnp.arange(32) % 10
    return lambda: loss(net, images, labels)


@program()
def optax_fit() -> Run:
    import optax

    x, optimiser = normal(256, 16), optax.adam(1e-2)
    y = jnp.sin(x.sum(axis=1))
    start = {"hidden": normal(16, 64, seed=1) / 4, "out": normal(64, seed=2) / 8}

    @jax.jit
    def step(weights, state):
        gradients = jax.grad(lambda w: optax.l2_loss(jnp.tanh(x @ w["hidden"]) @ w["out"], y).mean())(weights)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    def fit():
        weights, state = start, optimiser.init(start)
        for _ in range(100):
            weights, state = step(weights, state)
        return weights

    return fit


# A chain amplifies the last bits of floats, so the samplers are compared by the means of their draws.


@program(tolerance=0.15)
def numpyro_eight_schools() -> Run:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    def schools(sigma, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", len(y)):
            theta = mu + tau * numpyro.sample("offset", dist.Normal(0, 1))
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    y, sigma = jnp.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    sampler = MCMC(NUTS(schools), num_warmup=500, num_samples=4000, progress_bar=False)

    def sample():
        sampler.run(jax.random.key(0), sigma, y)
        return jnp.stack([sampler.get_samples()[name].mean() for name in ("mu", "tau")])

    return sample


@program(tolerance=0.01)
def blackjax_nuts() -> Run:
    import blackjax

    observed = 10 + 20 * normal(1000)

    def density(x):
        return jax.scipy.stats.norm.logpdf(observed, x["loc"], x["scale"]).sum()

    nuts = blackjax.nuts(density, step_size=0.1, inverse_mass_matrix=jnp.ones(2))

    @jax.jit
    def chain(key):
        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, jnp.stack(list(state.position.values()))

        start = nuts.init({"loc": 10.0, "scale": 20.0})
        return jax.lax.scan(step, start, jax.random.split(key, 1000))[1].mean(axis=0)

    return lambda: chain(jax.random.key(0))


class Figures(NamedTuple):
    run: float  # Seconds a call.
    first: float  # Seconds of the first call, which traces and compiles.
    results: list[np.ndarray]
    left_to_xla: list[str]


def measure(name: str) -> tuple[Any, ...]:
    run, times = PROGRAMS[name][0](), []
    while len(times) < 3 or sum(times[1:]) < ROUND_SECONDS:
        start = perf_counter()
        results = jax.block_until_ready(run())
        times.append(perf_counter() - start)
    left = list(sys.modules["tensorweld.jax"].left_to_xla()) if os.environ["TENSORWELD_JAX"] == "1" else []
    return median(times[1:]), times[0], list(map(np.asarray, jax.tree.leaves(results))), left


def measure_apart(name: str, switch: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        file, cache = Path(folder, "figures"), str(Path(folder, "cache"))
        environment = os.environ | {
            "TENSORWELD_JAX": switch,
            "TENSORWELD_CACHE": cache,
            "JAX_PLATFORMS": "cpu",
        }
        subprocess.run([sys.executable, __file__, "--measure", name, file], env=environment, check=True)
        return Figures(*pickle.loads(file.read_bytes()))


def agree(name: str, ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(np.abs(a - b).max() <= PROGRAMS[name][1] * np.abs(b).max() for a, b in pairs)


def compete(name: str, rounds: int) -> float | None:
    """Prints a row, and gives the speed-up if it counts."""
    both = [(measure_apart(name, "1"), measure_apart(name, "0")) for _ in range(rounds)]
    ours, theirs = (min(each, key=lambda figures: figures.run) for each in zip(*both, strict=True))
    fault = "" if agree(name, ours.results, theirs.results) else "the results differ"
    fault = fault or (ours.left_to_xla and f"left to XLA: {', '.join(ours.left_to_xla)}")
    cells = "".join(f"{each.run * 1e3:20.3f}{each.first:9.2f}" for each in (ours, theirs))
    print(f"{name:28}{cells}  {fault or f'{theirs.run / ours.run:.2f}x'}", flush=True)
    return None if fault else theirs.run / ours.run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean speed-up")
    parser.add_argument("--floor", type=float, default=0, help="fail if any speed-up is below this")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        Path(options.measure[1]).write_bytes(pickle.dumps(measure(options.measure[0])))
        return 0
    print(
        f"{'':28}" + "".join(f"{engine + ': run ms':>20}{'first s':>9}" for engine in ("tensorweld", "XLA"))
    )
    scores = [score for name in options.only if (score := compete(name, options.rounds))]
    mean, least = geometric_mean(scores or [1]), min(scores, default=1)
    print(f"{len(scores)} of {len(options.only)} right; speed-up {mean:.2f}x; worst {least:.2f}x")
    return int(len(scores) < len(options.only) or mean < options.mean or least < options.floor)


if __name__ == "__main__":
    sys.exit(main())
