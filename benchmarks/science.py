"""Scientific programs in plain JAX, of kinds that the other workloads lack.

python benchmarks/scoreboard.py --workloads benchmarks/science.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import Workload, Workloads, doubles, normal, random, weights

WORKLOADS = Workloads()
workload = WORKLOADS.add


@workload("linalg")
def gaussian_process_gradient() -> Workload:
    """The marginal likelihood and its gradient: a Cholesky factor of 800 rows, and triangular solves."""

    def loss(theta, x, y):
        k = jnp.exp(theta[0] - 0.5 * (((x[:, None] - x) * jnp.exp(-theta[1])) ** 2).sum(-1)) + jnp.exp(
            theta[2]
        ) * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(k)
        return 0.5 * y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(loss), (np.array([0.1, 0.2, -2.0]), doubles(800, 3), doubles(800))


@workload("linalg")
def self_consistent_field() -> Workload:
    """Five rounds of a mean-field model, each with the eigenvectors of 256 rows."""

    def solve(h):
        def step(_, density):
            orbitals = jnp.linalg.eigh(h + jnp.diag(density))[1][:, :128]
            return 0.5 * density + 0.5 * (orbitals**2).sum(1)

        return lax.fori_loop(0, 5, step, jnp.full(len(h), 0.5))

    h = doubles(256, 256, scale=0.1)
    return solve, (h + h.T,)


@workload("linalg")
def tensor_train_truncation() -> Workload:
    """One step of TEBD: a complex contraction, then a truncated SVD of 128 x 128."""

    def join(z):
        return z[0] + 1j * z[1]

    def step(left, right, gate):
        theta = jnp.einsum("aib,bjc,ijkl->aklc", join(left), join(right), join(gate)).reshape(128, 128)
        u, s, v = jnp.linalg.svd(theta, full_matrices=False)
        return s, ((u[:, :64] * s[:64]) @ v[:64]).real

    return step, (doubles(2, 64, 2, 64), doubles(2, 64, 2, 64), doubles(2, 2, 2, 2, 2))


@workload("linalg")
def newton_dense_jacobian() -> Workload:
    """Bratu's problem by Newton's method: jacfwd, then an LU solve of 600 rows."""

    def solve(u, strength):
        def residual(u):
            p = jnp.pad(u, 1)
            return (p[2:] - 2 * u + p[:-2]) * 601**2 + strength * jnp.exp(u)

        return lax.fori_loop(0, 4, lambda _, u: u - jnp.linalg.solve(jax.jacfwd(residual)(u), residual(u)), u)

    return solve, (np.zeros(600), np.array(2.0))


@workload("fft")
def spectral_navier_stokes() -> Workload:
    """Twenty steps of 2-D turbulence on 256 x 256, with five real FFTs in each."""

    def run(vorticity):
        n = len(vorticity)
        kx, ky = jnp.fft.fftfreq(n, 1 / n)[:, None], jnp.fft.rfftfreq(n, 1 / n)
        k2 = kx**2 + ky**2
        keep = (jnp.abs(kx) < n / 3) & (ky < n / 3)

        def step(_, w):
            psi = w / jnp.where(k2 == 0, 1, k2)
            u, v, wx, wy = (jnp.fft.irfft2(1j * z) for z in (ky * psi, -kx * psi, kx * w, ky * w))
            return (w - 0.01 * keep * jnp.fft.rfft2(u * wx + v * wy)) / (1 + 1e-5 * k2)

        return jnp.fft.irfft2(lax.fori_loop(0, 20, step, jnp.fft.rfft2(vorticity)))

    return run, (doubles(256, 256),)


@workload("fft")
def matched_filter() -> Workload:
    """One long transform, of a length with an awkward factor."""

    def correlate(signal, template):
        return jnp.fft.irfft(
            jnp.fft.rfft(signal) * jnp.conj(jnp.fft.rfft(template, len(signal))), len(signal)
        )

    return correlate, (doubles(441_000), doubles(4096))


@workload("indexing")
def particle_in_cell() -> Workload:
    """Ten steps of a plasma: 200,000 particles scatter charge to a grid and gather a field from it."""

    def run(x, v):
        def step(_, state):
            x, v = state
            cell = jnp.floor(x).astype(np.int32)
            part, following = x - cell, (cell + 1) % 512
            charge = jnp.zeros(512).at[cell].add(1 - part).at[following].add(part)
            field = jnp.cumsum(charge / charge.mean() - 1)
            v = v + 0.01 * (field[cell] * (1 - part) + field[following] * part)
            return (x + 0.1 * v) % 512, v

        return lax.fori_loop(0, 10, step, (x, v))

    return run, (random.uniform(0, 512, 200_000), doubles(200_000))


@workload("indexing")
def sparse_power_iteration() -> Workload:
    """PageRank with jax.experimental.sparse: 50,000 nodes and 500,000 edges, sorted by row."""
    from jax.experimental import sparse

    def rank(values, edges):
        matrix = sparse.BCOO((values, edges), shape=(50_000, 50_000), indices_sorted=True)
        return lax.fori_loop(0, 10, lambda _, x: 0.85 * (matrix @ x) + 0.15, jnp.ones(50_000))

    edges = random.integers(0, 50_000, (500_000, 2), np.int32)
    return rank, (np.full(500_000, 0.1), edges[np.lexsort(edges.T[::-1])])


@workload("indexing")
def particle_filter() -> Workload:
    """Stochastic volatility: f64 normals, a cumulative sum, a search and a median in each of 50 steps."""

    def run(seed, readings):
        def step(x, given):
            first, second = jax.random.split(given[0])
            x = 0.95 * x + 0.3 * jax.random.normal(first, x.shape)
            shares = jax.nn.softmax(-0.5 * (x + given[1] ** 2 * jnp.exp(-x)))
            x = x[
                jnp.searchsorted(
                    jnp.cumsum(shares), (jnp.arange(len(x)) + jax.random.uniform(second)) / len(x)
                )
            ]
            return x, jnp.median(x)

        return lax.scan(
            step, jnp.zeros(5000), (jax.random.split(jax.random.wrap_key_data(seed), len(readings)), readings)
        )[1]

    return run, (np.array([1, 2], np.uint32), doubles(50))


@workload("loops")
def ising_single_flips() -> Workload:
    """Metropolis, one spin at a time: scalar random numbers and an update in place."""

    def run(seed, spins):
        def flip(_, state):
            key, s = state
            key, where, accept = jax.random.split(key, 3)
            i, j = jax.random.randint(where, (2,), 0, 64)
            change = 2 * s[i, j] * (s[(i + 1) % 64, j] + s[i - 1, j] + s[i, (j + 1) % 64] + s[i, j - 1])
            return key, s.at[i, j].multiply(
                jnp.where(jax.random.uniform(accept) < jnp.exp(-0.4 * change), -1, 1)
            )

        return lax.fori_loop(0, 20_000, flip, (jax.random.wrap_key_data(seed), spins))[1]

    return run, (np.array([1, 2], np.uint32), np.where(doubles(64, 64) > 0, 1, -1).astype(np.int32))


@workload("loops")
def wave_inversion_gradient() -> Workload:
    """Full-waveform inversion: reverse mode through 200 steps of a stencil, with sources and receivers."""

    def misfit(speed, pulse, seen):
        def step(state, source):
            u, before = state
            laplacian = sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * u
            after = (2 * u - before + speed**2 * laplacian).at[5, 80].add(source)
            return (after, u), after[3, ::4]

        return ((lax.scan(step, (jnp.zeros_like(speed),) * 2, pulse)[1] - seen) ** 2).sum()

    return jax.grad(misfit), (0.5 + normal(160, 160, scale=0.02), normal(200), normal(200, 40))


@workload("loops")
def quantum_circuit_gradient() -> Workload:
    """A variational circuit on 12 qubits: many small complex contractions over a tensor of rank 12."""

    def energy(angles):
        state = jnp.zeros(2**12, np.complex64).at[0].set(1).reshape((2,) * 12)
        flip = jnp.eye(4, dtype=np.complex64)[np.array([0, 1, 3, 2])].reshape(2, 2, 2, 2)
        for layer in angles:
            for q, angle in enumerate(layer):
                c, s = jnp.cos(angle / 2), -1j * jnp.sin(angle / 2)
                state = jnp.moveaxis(
                    jnp.tensordot(jnp.array([[c, s], [s, c]], np.complex64), state, (1, q)), 0, q
                )
            for q in range(11):
                state = jnp.moveaxis(jnp.tensordot(flip, state, ((2, 3), (q, q + 1))), (0, 1), (q, q + 1))
        return (jnp.abs(state[..., 0]) ** 2).sum()

    return jax.value_and_grad(energy), (normal(2, 12, scale=0.5),)


@workload("training")
def attention_language_model_gradient() -> Workload:
    """Two layers, with an embedding table and a tied output, on 8 x 128 tokens."""

    def norm(x):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def loss(parameters, tokens):
        table, layers = parameters
        x = table[tokens[:, :-1]]
        for qkv, out, up, down in layers:
            q, k, v = jnp.split((norm(x) @ qkv).reshape(8, 128, 12, 32), 3, 2)
            x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
            x = x + jax.nn.gelu(norm(x) @ up) @ down
        return -jnp.take_along_axis(jax.nn.log_softmax(norm(x) @ table.T), tokens[:, 1:, None], 2).mean()

    layers = [
        [weights(*shape) for shape in ((128, 384), (128, 128), (128, 512), (512, 128))] for _ in range(2)
    ]
    return jax.grad(loss), ((weights(2000, 128), layers), random.integers(0, 2000, (8, 129), np.int32))
