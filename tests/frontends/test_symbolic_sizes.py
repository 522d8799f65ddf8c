"""A program with open dimensions is imported once, for every size that it allows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontends.exports import FUNCTIONS, assert_close, exported
from jax import lax

from tensorweld.errors import ArgumentError, BadValueError, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import substitute
from tensorweld.ir.types import TensorType
from tensorweld.passes.sizes import Closed, close
from tensorweld.reference.evaluate import evaluate


def closed(text: str, *examples: int, observed: int = 2) -> Closed:
    """With a symbol for each open dimension."""
    module, given = parse_module(text), iter(examples)
    with Guards(lambda b, count: observed) as guards:
        types = [
            TensorType(x.dtype, tuple(guards.symbol("n", next(given)) if n is None else n for n in x.shape))
            for x in module.parameters
        ]
        graph = import_module(module, types)
    return close(graph, guards)


def run(program: Closed, sizes: tuple[int, ...], *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    return evaluate(program.graph, arrays, dict(zip(program.symbols, sizes, strict=False)))


def ranges(program: Closed) -> list[int]:
    """The least of each size. Above those, every guard must hold."""
    assert all(x.most > 1 << 20 for x in program.symbols)
    for point in itertools.product(*(range(x.least, x.least + 13) for x in program.symbols)):
        values = dict(zip(program.symbols, point, strict=True))
        assert [x for x in program.guards if not x.relation.holds(substitute(x.size, values))] == []
    return [x.least for x in program.symbols]


def wave(*shape: int) -> np.ndarray:
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) * 1.7).reshape(shape)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_kind_of_op_needs_only_the_constraints_of_the_export(function) -> None:
    program = closed(exported(function).mlir_module(), 4, 6)
    assert ranges(program) == [2, 4]
    for shape in (2, 4), (5, 7):
        assert_close(run(program, shape, wave(*shape)), jax.jit(function)(wave(*shape)))


def of_length(function) -> str:
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    return jax.export.export(jax.jit(function))(spec).mlir_module()


def arithmetic(x):
    n = x.shape[0]
    lengths = n // 3, (n - 1) // 2, -(-n // 4), -n % 4, (n - 5) % 3, (5 - n) // -2 + 2, 7 // n, 9 % n
    return [jnp.arange(length) for length in (*lengths, jax.core.min_dim(n, 3), jax.core.max_dim(n - 4, 0))]


def slices(x):
    blocks = jnp.pad(x, (0, -len_of(x) % 4))
    window = lax.dynamic_slice(x, (jnp.argmax(x),), (len_of(x) // 2,))
    return x[1:] - x[:-1], x[::2], x[::-1], x[-1], x[:3], blocks, window, jnp.roll(x, 2), jnp.tile(x, 2)


def windows(x):
    pooled = lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "SAME")
    return pooled, lax.conv(x[None, None], np.ones((1, 1, 3), np.float32), (2,), "SAME"), jnp.cumsum(x)


def regions(x):
    def step(total, element):
        return total + jnp.arange(len_of(x)) * element, total.mean()

    chosen = lax.cond(x[0] > 0, lambda: jnp.ones(2 * len_of(x)), lambda: jnp.concatenate([x, x]))
    return *lax.scan(step, x, x), chosen


def random(x):
    keys = (jax.random.key(1, impl=kind) for kind in ("threefry2x32", "rbg"))
    return [jax.random.uniform(key, (len_of(x), 3)) for key in keys]


def len_of(x):
    return x.shape[0]


@pytest.mark.parametrize("function", [arithmetic, slices, windows, regions, random])
def test_arithmetic_on_a_size_needs_no_guard(function) -> None:
    text = of_length(function)
    program, module = closed(text, 6), parse_module(text)
    assert ranges(program) == [1]
    assert_close(run(program, (7,), wave(7)), jax.jit(function)(wave(7)))
    for x in map(wave, (1, 2, 3, 4, 12)):
        assert_close(run(program, x.shape, x), evaluate(import_module(module, [TensorType.of(x)]), [x]))


def test_a_slice_of_an_open_dimension_is_no_gather() -> None:
    (difference,) = closed(of_length(lambda x: x[1:] - x[:-1]), 6).graph.results
    assert [type(x.op) for x in difference.operands] == [ops.Slice] * 2


def test_an_assertion_is_a_guard_and_fails_with_the_sizes_of_the_call() -> None:
    n, m = jax.export.symbolic_shape("n, m")
    specs = [jax.ShapeDtypeStruct((size,), np.float32) for size in (n, m, n + 2 * m)]
    text = jax.export.export(jax.jit(lambda x, y, z: jnp.concatenate([x, y, y]) + z))(*specs).mlir_module()
    program = closed(text, 3, 4, 11)
    first, second, _ = (x.size for x in program.symbols)
    assert program.graph.results[0].shape == (first + 2 * second,)
    with pytest.raises(ArgumentError, match=r"args\[2\].shape\[0\] \(= 12\)"):
        closed(text, 3, 4, 12)


def main(parameters: str, body: str, result: str) -> str:
    return f"func.func @main({parameters}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


SIZE, ROW, COUNTS = "tensor<i32>", "tensor<?xf32>", "tensor<?xi32>"
LENGTH = f"%n = stablehlo.get_dimension_size %x, dim = 0 : ({ROW}) -> {SIZE}"


def count_up(size: str) -> str:
    return f"""%shape = stablehlo.reshape {size} : ({SIZE}) -> tensor<1xi32>
        %r = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1xi32>) -> {COUNTS}"""


def test_a_size_passes_through_a_loop_and_a_branch() -> None:
    body = f"""{LENGTH}
        %loop:2 = stablehlo.while(%i = %k, %m = %n) : {SIZE}, {SIZE}
        cond {{
            %go = stablehlo.compare LT, %i, %m : ({SIZE}, {SIZE}) -> tensor<i1>
            stablehlo.return %go : tensor<i1>
        }} do {{
            %next = stablehlo.add %i, %m : {SIZE}
            stablehlo.return %next, %m : {SIZE}, {SIZE}
        }}
        %either = "stablehlo.case"(%loop#0) ({{ stablehlo.return %n : {SIZE} }},
            {{ stablehlo.return %loop#1 : {SIZE} }}) : ({SIZE}) -> {SIZE}
        {count_up("%either")}"""
    program = closed(main(f"%x: {ROW}, %k: {SIZE}", body, COUNTS), 5)
    assert ranges(program) == [0]
    assert run(program, (3,), wave(3), np.int32(1))[0].tolist() == [0, 1, 2]


def test_a_size_that_wraps_around_is_not_taken_for_its_formula() -> None:
    body = f"""{LENGTH}
        %byte = stablehlo.convert %n : ({SIZE}) -> tensor<ui8>
        %wide = stablehlo.convert %byte : (tensor<ui8>) -> {SIZE}
        {count_up("%wide")}"""
    text = main(f"%x: {ROW}", body, COUNTS)
    assert closed(text, 5).symbols[0].most == 255
    assert run(closed(text, 258), (259,), wave(259))[0].tolist() == [0, 1, 2]


def test_an_open_dimension_of_1_is_stretched() -> None:
    body = f"%r = chlo.broadcast_add %x, %y : ({ROW}, {ROW}) -> {ROW}"
    for sizes in (1, 3), (3, 1), (3, 3):
        program = closed(main(f"%x: {ROW}, %y: {ROW}", body, ROW), *sizes)
        sizes = tuple(size if size == 1 else 5 for size in sizes)
        assert_close(run(program, sizes, *map(wave, sizes)), [wave(sizes[0]) + wave(sizes[1])])


def test_the_data_may_give_a_size_even_in_a_function() -> None:
    call = f"%r = call @count(%k) : ({SIZE}) -> {COUNTS}"
    callee = main(f"%k: {SIZE}", count_up("%k"), COUNTS).replace("@main", "@count")
    text = main(f"%k: {SIZE}", call, COUNTS) + callee
    for count in 0, 3:
        assert run(closed(text), (), np.int32(count))[0].tolist() == list(range(count))
    with pytest.raises(ShapeError, match="the data gives a size of -1"):
        closed(text, observed=-1)


def in_branch(body: str, result: str) -> str:
    case = f'%r = "stablehlo.case"(%k) ({{ {body} }}) : ({SIZE}) -> {result}'
    return main(f"%x: {ROW}, %k: {SIZE}", case, result)


def test_a_size_in_a_branch_needs_a_bound() -> None:
    body = f"""%part = stablehlo.set_dimension_size %x, %k, dim = 0 : ({ROW}, {SIZE}) -> {ROW}
        %zero = stablehlo.constant dense<0.0> : tensor<f32>
        %sum = stablehlo.reduce(%part init: %zero) applies stablehlo.add across dimensions = [0]
            : ({ROW}, tensor<f32>) -> tensor<f32>
        stablehlo.return %sum : tensor<f32>"""
    program = closed(in_branch(body, "tensor<f32>"), 6)
    for length, count in itertools.product((4, 9), (0, 4)):
        assert_close(run(program, (length,), wave(length), np.int32(count)), [wave(count).sum()])
    with pytest.raises(BadValueError, match="past its bound"):
        run(program, (4,), wave(4), np.int32(5))
    with pytest.raises(UnsupportedError, match="has no bound"):
        closed(in_branch(f"{count_up('%k')}\nstablehlo.return %k : {SIZE}", SIZE), 6)
