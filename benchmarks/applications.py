"""Programs from many fields in plain JAX, of kinds that the other workloads lack.

python benchmarks/scoreboard.py --workloads benchmarks/applications.py
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_softmax, logsumexp
from jax.scipy.ndimage import map_coordinates
from workloads import Workload, Workloads, doubles, mlp, mlp_layers, normal, random, weights

WORKLOADS = Workloads()
workload = WORKLOADS.add


def integers(limit: int, *shape: int, dtype: type = np.int32) -> np.ndarray:
    return random.integers(0, limit, shape, dtype)


def uniform(*shape: int) -> np.ndarray:
    return random.random(shape, np.float32)


@workload("sequences")
def hmm_posteriors() -> Workload:
    """Forward-backward in the log domain, for 16 sequences of 200 symbols and 24 states."""

    def posteriors(transition, emission, symbols):
        transition, seen = log_softmax(transition), log_softmax(emission).T[symbols]

        def forward(alpha, seen):
            alpha = logsumexp(alpha[:, None] + transition, 0) + seen
            return alpha, alpha

        def backward(beta, seen):
            return logsumexp(transition + seen + beta, 1), beta

        start = jnp.zeros_like(seen[0])
        alphas, betas = lax.scan(forward, start, seen)[1], lax.scan(backward, start, seen, reverse=True)[1]
        return jax.nn.softmax(alphas + betas)

    return jax.vmap(posteriors, (None, None, 0)), (doubles(24, 24), doubles(24, 50), integers(50, 16, 200))


@workload("sequences")
def viterbi() -> Workload:
    """The likeliest path through 64 states in 1,000 steps."""

    def decode(transition, scores):
        def forward(best, score):
            paths = best[:, None] + transition
            return paths.max(0) + score, paths.argmax(0)

        best, pointers = lax.scan(forward, scores[0], scores[1:])
        return lax.scan(lambda state, back: (back[state], state), best.argmax(), pointers, reverse=True)

    return decode, (normal(64, 64), normal(1000, 64))


@workload("sequences")
def selective_state_space() -> Workload:
    """Mamba's recurrence as an associative scan: 512 steps, 64 channels and 16 states."""

    def layer(x, step, a, b, c):
        step = jax.nn.softplus(step)[..., None]
        elements = jnp.exp(-step * jnp.exp(a)), step * b[:, None] * x[..., None]
        _, states = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), elements)
        return jnp.einsum("tdn,tn->td", states, c)

    return layer, (normal(512, 64), normal(512, 64), normal(64, 16), normal(512, 16), normal(512, 16))


@workload("sequences")
def time_warping() -> Workload:
    """Dynamic time warping of one series against 32, as a scan within a scan."""

    def distance(a, b):
        def row(above, costs):
            def cell(left, given):
                total = given[0] + jnp.minimum(left, jnp.minimum(given[1], given[2]))
                return total, total

            totals = lax.scan(cell, np.float32(np.inf), (costs, above[1:], above[:-1]))[1]
            return jnp.pad(totals, (1, 0), constant_values=np.inf), None

        first = jnp.full(len(b) + 1, np.inf, np.float32).at[0].set(0)
        return lax.scan(row, first, jnp.abs(a[:, None] - b))[0][-1]

    return jax.vmap(distance, (None, 0)), (normal(200), normal(32, 200))


@workload("sequences")
def ctc_gradient() -> Workload:
    """Connectionist temporal classification: 16 utterances of 150 frames, with 30 labels each."""

    def loss(logits, labels):
        padded = jnp.zeros(2 * len(labels) + 1, labels.dtype).at[1::2].set(labels)
        may_skip = padded != jnp.roll(padded, 2)

        def step(alpha, seen):
            shifted = jnp.pad(alpha, (2, 0), constant_values=-1e5)
            paths = jnp.logaddexp(alpha, shifted[1:-1])
            return jnp.where(may_skip, jnp.logaddexp(paths, shifted[:-2]), paths) + seen, None

        start = jnp.full(len(padded), -1e5, logits.dtype).at[0].set(0)
        return -logsumexp(lax.scan(step, start, log_softmax(logits)[:, padded])[0][-2:])

    return jax.vmap(jax.value_and_grad(loss)), (doubles(16, 150, 40), 1 + integers(39, 16, 30))


@workload("sequences")
def beam_search() -> Workload:
    """Eight beams through 32 steps of a recurrent model with 2,000 words."""

    def search(table, recurrent, output):
        def step(t, state):
            hidden, scores, words = state
            hidden = jnp.tanh(hidden @ recurrent + table[words[:, t - 1]])
            scores, best = lax.top_k((scores[:, None] + log_softmax(hidden @ output)).ravel(), 8)
            beam, word = jnp.divmod(best, len(table))
            return hidden[beam], scores, words[beam].at[:, t].set(word)

        start = (
            jnp.zeros((8, 128), np.float32),
            -jnp.arange(8, dtype=np.float32),
            jnp.zeros((8, 33), np.int32),
        )
        return lax.fori_loop(1, 33, step, start)[1:]

    return search, (normal(2000, 128), weights(128, 128), weights(128, 2000))


@workload("learning")
def sinkhorn() -> Workload:
    """Twenty rounds of optimal transport between two clouds of 500 points, in the log domain."""

    def transport(x, y):
        cost = ((x[:, None] - y) ** 2).sum(-1)

        def step(_, potentials):
            f = -0.1 * logsumexp((potentials[1] - cost) / 0.1, 1)
            return f, -0.1 * logsumexp((f[:, None] - cost) / 0.1, 0)

        return lax.fori_loop(0, 20, step, (jnp.zeros_like(x[:, 0]), jnp.zeros_like(y[:, 0])))

    return transport, (uniform(500, 3), uniform(500, 3))


@workload("learning")
def nearest_neighbours() -> Workload:
    """The mean target of the ten nearest of 10,000 points, for 200 queries."""

    def predict(points, targets, queries):
        distances = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
        return targets[lax.top_k(-distances, 10)[1]].mean(1)

    return predict, (normal(10_000, 32), normal(10_000), normal(200, 32))


@workload("learning")
def mixture_of_experts() -> Workload:
    """Each of 512 tokens goes to two of eight experts, through one-hot dispatch with a capacity."""

    def layer(x, router, up, down):
        gates, experts = lax.top_k(jax.nn.softmax(x @ router), 2)
        chosen = jax.nn.one_hot(experts, 8, dtype=x.dtype)
        places = jnp.cumsum(chosen.reshape(-1, 8), 0).reshape(chosen.shape).astype(np.int32) - 1
        dispatch = chosen[..., None] * jax.nn.one_hot(places, 160, dtype=x.dtype)
        hidden = jax.nn.silu(jnp.einsum("ecd,edh->ech", jnp.einsum("tkec,td->ecd", dispatch, x), up))
        return jnp.einsum("tk,tkec,ecd->td", gates, dispatch, jnp.einsum("ech,ehd->ecd", hidden, down))

    experts = normal(8, 128, 256, scale=0.1), normal(8, 256, 128, scale=0.1)
    return layer, (normal(512, 128), weights(128, 8), *experts)


@workload("learning")
def clipped_gradients() -> Workload:
    """Differential privacy: the gradient of each of 64 examples is clipped, and then they are averaged."""

    def clipped(layers, x, label):
        gradient = jax.grad(lambda layers: -log_softmax(mlp(layers, x))[label])(layers)
        norm = jnp.sqrt(sum((part**2).sum() for part in jax.tree.leaves(gradient)))
        return jax.tree.map(lambda part: part / jnp.maximum(norm, 1), gradient)

    def mean(layers, x, labels):
        return jax.tree.map(lambda parts: parts.mean(0), jax.vmap(clipped, (None, 0, 0))(layers, x, labels))

    return mean, (mlp_layers(256, 128, 128, 10), normal(64, 256), integers(10, 64))


@workload("learning")
def physics_informed_gradient() -> Workload:
    """Poisson's equation as a loss: the gradient of a network's Hessian at 1,000 points."""

    def field(layers, x):
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        return (x @ layers[-1][0] + layers[-1][1])[0]

    def loss(layers, points):
        laplacians = jax.vmap(lambda x: jnp.trace(jax.hessian(field, 1)(layers, x)))(points)
        return ((laplacians - jnp.sin(points).prod(1)) ** 2).mean()

    return jax.grad(loss), (mlp_layers(2, 32, 32, 32, 1), normal(1000, 2))


@workload("learning")
def tree_ensemble() -> Workload:
    """A hundred trees of depth 8 score 2,000 rows."""

    def score(features, thresholds, leaves, row):
        def descend(_, node):
            return 2 * node + (row[features[node]] > thresholds[node])

        return leaves[lax.fori_loop(0, 8, descend, np.int32(1)) - 256]

    def predict(features, thresholds, leaves, rows):
        forest = jax.vmap(score, (0, 0, 0, None))
        return jax.vmap(lambda row: forest(features, thresholds, leaves, row).sum())(rows)

    return predict, (integers(30, 100, 256), normal(100, 256), normal(100, 256), normal(2000, 30))


@workload("learning")
def gaussian_mixture_step() -> Workload:
    """Expectation-maximisation with full covariances: 20,000 points, 8 components and 6 dimensions."""

    def step(x, means, roots):
        covariances = roots @ roots.mT + jnp.eye(6)
        scores = jax.vmap(lambda m, c: jax.scipy.stats.multivariate_normal.logpdf(x, m, c))(
            means, covariances
        )
        shares = jax.nn.softmax(scores, 0)
        totals = shares.sum(1)
        means = shares @ x / totals[:, None]
        centred = x - means[:, None]
        return means, jnp.einsum("kn,kni,knj->kij", shares, centred, centred) / totals[:, None, None]

    return step, (doubles(20_000, 6), doubles(8, 6), doubles(8, 6, 6, scale=0.3))


@workload("physics")
def lattice_boltzmann() -> Workload:
    """Ten steps of D2Q9 flow round obstacles, on 200 x 100 cells."""
    velocities = np.array(list(itertools.product((0, 1, -1), repeat=2)))
    shares = np.float32([[4 / 9, 1 / 9, 1 / 36][n] for n in np.abs(velocities).sum(1)])
    opposite = np.array([velocities.tolist().index((-v).tolist()) for v in velocities])

    def run(f, is_solid):
        def step(_, f):
            density = f.sum(-1, keepdims=True)
            u = f @ np.float32(velocities) / density
            along = u @ np.float32(velocities.T)
            balanced = (
                density * shares * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2).sum(-1, keepdims=True))
            )
            f = jnp.where(is_solid[..., None], f[..., opposite], f + 1.2 * (balanced - f))
            return jnp.stack([jnp.roll(f[..., i], v, (0, 1)) for i, v in enumerate(velocities)], -1)

        return lax.fori_loop(0, 10, step, f)

    return run, (shares * (1 + normal(200, 100, 9, scale=0.05)), uniform(200, 100) < 0.05)


@workload("physics")
def multigrid() -> Workload:
    """Two V-cycles for Poisson's equation on 255 x 255 points."""

    def neighbours(u):
        p = jnp.pad(u, 1)
        return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]

    def smooth(u, f):
        for _ in range(2):
            u = 0.2 * u + 0.2 * (neighbours(u) + f)
        return u

    def restrict(r):
        return 0.5 * r[:-2:2] + r[1::2] + 0.5 * r[2::2]

    def prolong(e):
        p = jnp.pad(e, ((1, 1), (0, 0)))
        return jnp.zeros((2 * len(e) + 1, e.shape[1])).at[1::2].set(e).at[::2].set(0.5 * (p[1:] + p[:-1]))

    def cycle(u, f):
        u = smooth(u, f)
        if len(u) > 7:
            residual = restrict(restrict(f + neighbours(u) - 4 * u).T).T
            u += prolong(prolong(cycle(jnp.zeros_like(residual), residual)).T).T
        return smooth(u, f)

    return lambda f: lax.fori_loop(0, 2, lambda _, u: cycle(u, f), jnp.zeros_like(f)), (doubles(255, 255),)


@workload("physics")
def cahn_hilliard() -> Workload:
    """Two steps of phase separation in a periodic box of 80 x 80 x 80, by differences of fourth order."""

    def laplacian(u):
        near, far = (sum(jnp.roll(u, s, axis) for s in (by, -by) for axis in range(3)) for by in (1, 2))
        return (16 * near - far - 90 * u) / 12

    def run(u):
        return lax.scan(lambda u, _: (u + 0.001 * laplacian(u**3 - u - laplacian(u)), None), u, length=2)[0]

    return run, (doubles(80, 80, 80, scale=0.1),)


@workload("physics")
def alternating_directions() -> Workload:
    """Implicit diffusion on 256 x 256 points: tridiagonal solves along the rows, and then the columns."""

    def sweep(u, rate):
        return lax.linalg.tridiagonal_solve(-rate, 1 + 2 * rate, -rate, u[..., None])[..., 0].T

    return lambda u, rate: sweep(sweep(u, rate), rate.T), (doubles(256, 256), random.random((256, 256)))


@workload("physics")
def neighbour_list_forces() -> Workload:
    """The gradient of a soft potential, for 4,000 atoms with 48 neighbours each in a periodic box."""

    def energy(x, neighbours):
        apart = x[:, None] - x[neighbours]
        squares = ((apart - jnp.round(apart)) ** 2).sum(-1) + 0.1
        return jnp.where(neighbours != jnp.arange(len(x))[:, None], squares**-6 - squares**-3, 0).sum()

    return jax.value_and_grad(energy), (random.random((4000, 3)), integers(4000, 4000, 48))


@workload("physics")
def finite_elements() -> Workload:
    """The stiffness matrices of 10,000 tetrahedra, each by a 3 x 3 inverse and determinant."""
    reference = np.vstack([-np.ones(3), np.eye(3)])

    def stiffness(corners):
        jacobian = corners.T @ reference
        gradients = reference @ jnp.linalg.inv(jacobian)
        return gradients @ gradients.T * jnp.abs(jnp.linalg.det(jacobian)) / 6

    return jax.vmap(stiffness), (np.eye(4, 3) + doubles(10_000, 4, 3, scale=0.1),)


@workload("physics")
def coupled_cluster_terms() -> Workload:
    """Contractions of tensors of rank 4, with 10 occupied and 30 virtual orbitals."""

    def residual(t, vvvv, ovvo, oovv):
        ring = jnp.einsum("imae,mbej->ijab", t, ovvo + 0.5 * jnp.einsum("jnfb,mnef->mbej", t, oovv))
        ring = ring - ring.transpose(1, 0, 2, 3)
        ladder = jnp.einsum("ijef,abef->ijab", t, vvvv) + jnp.einsum("mnab,ijef,mnef->ijab", t, t, oovv)
        return oovv + 0.5 * ladder + ring - ring.transpose(0, 1, 3, 2)

    shapes = (10, 10, 30, 30), (30, 30, 30, 30), (10, 30, 30, 10), (10, 10, 30, 30)
    return residual, tuple(doubles(*shape, scale=0.1) for shape in shapes)


@workload("images")
def volume_rendering() -> Workload:
    """2,048 rays take 64 trilinear samples each from a grid of colours and densities."""

    def render(grid, origins, directions):
        points = origins[:, None] + jnp.linspace(0, 20, 64, dtype=np.float32)[:, None] * directions[:, None]
        sample = jax.vmap(
            lambda channel: map_coordinates(channel, list(jnp.moveaxis(points, -1, 0)), 1), -1, -1
        )
        values = sample(grid)
        opacity = 1 - jnp.exp(-0.1 * jax.nn.softplus(values[..., 3]))
        shares = opacity * jnp.cumprod(1 - opacity, 1)
        return (shares[..., None] * jax.nn.sigmoid(values[..., :3])).sum(1)

    return render, (normal(48, 48, 48, 4), 48 * uniform(2048, 3), normal(2048, 3))


@workload("images")
def image_registration_gradient() -> Workload:
    """The gradient of a 512 x 512 image's misfit with respect to an affine warp."""

    def misfit(warp, moving, fixed):
        pixels = jnp.stack([*jnp.indices(fixed.shape, fixed.dtype), jnp.ones_like(fixed)])
        warped = map_coordinates(moving, list(jnp.tensordot(warp, pixels, 1)), 1, mode="nearest")
        return ((warped - fixed) ** 2).mean()

    warp = np.eye(2, 3) + doubles(2, 3, scale=0.05)
    return jax.value_and_grad(misfit), (warp, doubles(512, 512), doubles(512, 512))


@workload("images")
def volumetric_unet_gradient() -> Workload:
    """A 3-D convolution, pooling and a transposed convolution over 24 x 24 x 24 voxels."""
    layout = "NDHWC", "DHWIO", "NDHWC"

    def convolve(x, kernel):
        return jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", dimension_numbers=layout))

    def loss(kernels, x):
        fine = convolve(x, kernels[0])
        pooled = lax.reduce_window(fine, 0.0, lax.add, (1, 2, 2, 2, 1), (1, 2, 2, 2, 1), "VALID") / 8
        coarse = convolve(pooled, kernels[1])
        raised = lax.conv_transpose(coarse, kernels[2], (2, 2, 2), "SAME", dimension_numbers=layout)
        return ((convolve(jnp.concatenate([fine, raised], -1), kernels[3]) - x) ** 2).mean()

    kernels = (
        weights(3, 3, 3, 1, 8),
        weights(3, 3, 3, 8, 16),
        weights(2, 2, 2, 16, 8),
        weights(3, 3, 3, 16, 1),
    )
    return jax.grad(loss), (kernels, normal(1, 24, 24, 24, 1))


@workload("images")
def non_maximum_suppression() -> Workload:
    """Keeps up to 100 of 4,000 boxes, the best first, dropping those that overlap one that is kept."""

    def suppress(corners, sizes, scores):
        ends, areas = corners + sizes, sizes.prod(1)

        def step(scores, _):
            best = scores.argmax()
            shared = jnp.maximum(jnp.minimum(ends, ends[best]) - jnp.maximum(corners, corners[best]), 0).prod(
                1
            )
            return jnp.where(shared / (areas + areas[best] - shared) > 0.5, -1, scores), best

        return lax.scan(step, scores, length=100)[1]

    return suppress, (uniform(4000, 2), 0.1 + 0.2 * uniform(4000, 2), uniform(4000))


@workload("integers")
def min_hash() -> Workload:
    """Signatures of 200 documents by multiplying and shifting, and their Hamming distances."""

    def distances(words, seeds):
        h = words[..., None] ^ seeds
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            h = (h ^ h >> shift) * np.uint32(factor)
        bits = jnp.packbits((h ^ h >> 16).min(1) & 1, axis=1)
        return lax.population_count(bits[:, None] ^ bits).sum(-1, dtype=np.int32)

    return distances, (integers(1 << 32, 200, 300, dtype=np.uint32), integers(1 << 32, 128, dtype=np.uint32))


@workload("integers")
def modular_powers() -> Workload:
    """Squares and multiplies 20,000 numbers, in 64 bits."""

    def power(bases, exponent, modulus):
        def step(bit, state):
            result, square = state
            return jnp.where(exponent >> bit & 1, result * square % modulus, result), square**2 % modulus

        return lax.fori_loop(0, 30, step, (jnp.ones_like(bases), bases))[0]

    return power, (integers(1 << 30, 20_000, dtype=np.int64), np.int64(998_244_351), np.int64(998_244_353))


@workload("integers")
def mutual_information() -> Workload:
    """A joint histogram of 100,000 pairs."""

    def information(x, noise):
        joint = jnp.histogram2d(x, x + noise, 32)[0] / len(x)
        return jax.scipy.special.rel_entr(joint, joint.sum(0) * joint.sum(1, keepdims=True)).sum()

    return information, (doubles(100_000), doubles(100_000))


@workload("integers")
def negative_binomial_draws() -> Workload:
    """Gamma and then Poisson variates, each by rejection."""

    def draw(seed, shapes):
        first, second = jax.random.split(jax.random.wrap_key_data(seed))
        rates = 4 * jax.random.gamma(first, shapes)
        return rates, jax.random.poisson(second, rates).mean()

    return draw, (np.array([1, 2], np.uint32), 0.5 + 5 * random.random(5000))
