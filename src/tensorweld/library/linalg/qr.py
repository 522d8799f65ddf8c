"""The Householder QR factorisation, blocked, and the product of its reflectors."""

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.library.linalg.batch import Batch
from tensorweld.library.linalg.loops import (
    block_size,
    counter,
    loop,
    read,
    read_span,
    whole_blocks,
    write,
    write_span,
)
from tensorweld.library.linalg.matrices import COLUMN, ROW, along, eye, index, resize, spread, zeros
from tensorweld.library.linalg.reflectors import apply_all, apply_block, reflect_columns, reflector, unpack
from tensorweld.library.tensor import Tensor, where


def qr(b: Builder, a: Value) -> tuple[Value, Value]:
    """R with the reflectors' vectors below its diagonal, and their taus, as from LAPACK's geqrf."""
    batch = Batch.of(b, a, "a QR factorisation")
    if not a.type.size:
        return a, batch.zeros(a.dtype, min(a.shape[-2:]))
    packed, taus = _factor(batch.flatten(a))
    return batch.restore(packed), batch.restore(taus)


def householder_product(b: Builder, packed: Value, taus: Value) -> Value:
    """The leading columns of Q, as many as `packed` has, as from LAPACK's orgqr."""
    batch = Batch.of(b, packed, "a product of reflectors")
    m, n = packed.shape[-2:]
    count = taus.shape[-1] if taus.shape else 0
    if not batch.holds(taus, count) or not m >= n >= count:
        raise ShapeError(
            f"the reflectors {packed.type} do not fit the taus {taus.type}",
            fix="give at least as many rows as columns, and at least as many columns as taus",
        )
    a = batch.flatten(packed)
    if not taus.type.size:
        return batch.restore(eye(a))
    vectors = unpack(resize(a, m, count), counter(a, 0))
    return batch.restore(apply_all(vectors, batch.flatten(taus), eye(a)))


def _factor(a: Tensor) -> list[Tensor]:
    count, m, n = a.shape
    steps = min(m, n)
    block, padded = block_size(steps), whole_blocks(steps)
    if block == steps:
        return _factor_panel(a, counter(a, 0))

    def step(start: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        panel, new_taus = _factor_panel(read_span(a, COLUMN, start, block), start)
        reflected = apply_block(unpack(panel, start), new_taus, a, inverse=True)
        a = where((index(a, ROW) >= start) & (index(a, COLUMN) >= start), reflected, a)
        return [write_span(a, COLUMN, start, panel), write_span(taus, 1, start, new_taus)]

    a = resize(a, max(m, padded), max(n, padded))
    a, taus = loop(range(0, padded, block), step, [a, zeros(a, (count, padded))])
    return [resize(a, m, n), resize(taus, steps)]


def _factor_panel(panel: Tensor, start: Tensor) -> list[Tensor]:
    """Factors columns whose diagonal begins in row `start`. Returns them and their taus."""

    def step(j: Tensor, a: Tensor, taus: Tensor, start: Tensor) -> list[Tensor]:
        i = start + j
        h = reflector(read(a, COLUMN, j), i)
        column = where(index(h.vector) == i, spread(h.beta.astype(a.dtype), h.vector), h.vector)
        changed = where(index(a, COLUMN) == j, along(column, ROW, a), reflect_columns(a, h))
        return [where((index(a, ROW) >= i) & (index(a, COLUMN) >= j), changed, a), write(taus, 1, j, h.tau)]

    count, m, n = panel.shape
    return loop(range(min(m, n)), step, [panel, zeros(panel, (count, min(m, n)))], [start])
