"""On four ranks, `shard_map` and `pmap` give what XLA gives on four devices in one process."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import tensorweld.jax

jax.config.update("jax_num_cpu_devices", 4)
random = np.random.default_rng(0)
X, W = (random.standard_normal(shape, np.float32) for shape in ((16, 4), (4, 4)))


def everything(x, w):
    swapped = lax.ppermute(lax.all_gather(x, "b", tiled=True), "a", [(0, 1), (1, 0)])
    dealt = lax.all_to_all(x, ("a", "b"), 1, 0, tiled=True)
    return (
        lax.psum(x @ w, "a") + lax.axis_index("b"),
        swapped,
        lax.psum_scatter(x, ("a", "b"), tiled=True),
        dealt,
    )


def on_a_square(mesh):
    outs = P("b"), P("a", "b"), P(("b", "a")), P(None, ("a", "b"))
    mapped = jax.shard_map(
        everything, mesh=mesh, in_specs=(P(("a", "b")), P()), out_specs=outs, check_vma=False
    )
    return lambda x, w: mapped(2 * x, w)


def training(mesh):
    def loss(w, x):
        return lax.pmean((jnp.tanh(x @ w) ** 2).mean(), "batch")

    mapped = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    return lambda x, w: lax.fori_loop(0, 20, lambda i, w: w - 0.5 * jax.grad(mapped)(w, x), w)


def pmapped(x, w):
    return jax.pmap(lambda y: lax.pmax(y @ w, "i") + y * lax.axis_index("i"), "i")(x.reshape(4, 4, 4))


def agree(ours, theirs):
    for got, want in zip(
        *(jax.tree.leaves(f(X, W)) for f in (tensorweld.jax.jit(ours), jax.jit(theirs))), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


devices = np.array(jax.devices())
square, line = Mesh(devices.reshape(2, 2), ("a", "b")), Mesh(devices, ("batch",))
agree(on_a_square(square), on_a_square(square))
agree(training(AbstractMesh((4,), ("batch",), (AxisType.Auto,))), training(line))
agree(pmapped, pmapped)
print("checked")
