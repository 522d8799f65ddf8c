"""Every ATen handler gives eager mode's values, types, shapes and strides."""

import functools
import operator
import os
import random
import re

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from pytorch.aten_cases import GROUPS, as_function, inputs  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from tensorweld.torch.aten import op_name  # noqa: E402
from tensorweld.torch.aten.context import HANDLERS, Sizes  # noqa: E402
from tensorweld.torch.aten.decompositions import (  # noqa: E402
    decompositions,
    early_rules,
)
from tensorweld.torch.graph import CompiledGraph  # noqa: E402
from tensorweld.torch.options import check_options  # noqa: E402

# Relative to the element, and to a typical one. Eager mode rounds some partial sums of narrow floats, and we do not.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# The error of a long sum goes with its terms, not with its total.
CANCELLING = ("attention", "convolutions", "resampling", "transformers")


@functools.cache
def traced(name, dtype):
    tensors, function = inputs(dtype), as_function(name)

    def flat(*values):
        return function(dict(zip(tensors, values, strict=True)))

    with early_rules(), torch._dispatch.python.enable_python_dispatcher():
        return make_fx(flat, decompositions(), tracing_mode="fake")(*tensors.values())


def difference(got, wanted, cancels):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
    if got.numel() and any(
        size > 1 and a != b for size, a, b in zip(got.shape, got.stride(), wanted.stride(), strict=True)
    ):
        return f"strides {got.stride()}, not {wanted.stride()}"
    tolerance = TOLERANCES.get(wanted.dtype, 0)
    sizes = wanted[wanted.isfinite()].double().abs()
    typical = (sizes.max() if cancels and len(sizes) else sizes.mean().nan_to_num().clamp(max=10)).item()
    close = torch.isclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    if not close.all():
        wrong = ~close
        return f"{got[wrong][:5].tolist()}, not {wanted[wrong][:5].tolist()}"
    return None


def check(name, dtype, backend):
    module, tensors = traced(name, dtype), inputs(dtype)
    options = check_options({"backend": backend, "fallback": False})
    results = CompiledGraph(module, options)(list(tensors.values()))
    pairs = zip(module.graph.output_node().args[0], results, as_function(name)(tensors), strict=True)
    wrong = [
        f"{node.format_node()}: {text}"
        for node, *pair in pairs
        if (text := difference(*pair, name in CANCELLING))
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", GROUPS)
def test_ops_match_eager_mode(name):
    check(name, torch.float32, "reference")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, torch.bfloat16)
            for name in ("unary", "binary", "reductions", "norms", "convolutions", "attention")
        ),
        ("promotion", torch.float16),
        ("indexing", torch.float64),
    ],
    ids=str,
)
def test_other_floats(name, dtype):
    check(name, dtype, "reference")


@pytest.mark.parametrize("name", ["movement", "indexing", "convolutions"])
def test_machine_code(name):
    check(name, torch.float32, "cpu")


# Each op alone, traced with symbolic sizes. Set TENSORWELD_ALL_OPS to try them all, rather than one a group.

# Their results are not decided, they read the memory behind an input, they may need exact sizes, or eager mode
# takes sizes that make no sense for them.
UNTRIED = re.compile(
    r"empty|sort.default|as_strided|_pdist|nearest.d.def|exact.d.def|convolution|attention.*0\.3"
)


class Calls(torch.fx.Interpreter):
    """Finds one call for each op and each form of its arguments."""

    def __init__(self, module):
        super().__init__(module)
        self.found = {}

    def call_function(self, target, arguments, options):
        form = f"{target}{tree_map_only(torch.Tensor, torch.Tensor.dim, (arguments, options))}"
        if target is not operator.getitem and target.name() in HANDLERS and not UNTRIED.search(form):
            self.found.setdefault(form, (target, arguments, options))
        return super().call_function(target, arguments, options)


def at_other_sizes(module, tensors, draw):
    """Larger tensors that the trace is right for, made of like elements. None if there seem to be none."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    shapes = examples[0].fake_mode.shape_env
    for _ in range(30):
        values = {x: value + draw.choice([0, 1, 2, 4, 19]) for x, value in shapes.backed_var_to_val.items()}
        sizes, others = Sizes({x: int(value) for x, value in values.items()}), []
        for x, example in zip(tensors, examples, strict=True):
            shape = sizes.shape(example.shape)
            for axis, size in enumerate(shape):
                x = x.index_select(axis, torch.arange(size) % max(x.shape[axis], 1))
            others.append(
                x * (1 - torch.rand(shape) / 9).to(x.dtype) if x.is_floating_point() else x
            )  # No ties.
        differ = any(x.numel() and x.shape != old.shape for x, old in zip(others, tensors, strict=True))
        if differ and shapes.evaluate_guards_for_args(examples, others):
            return others
    return None


def check_at_other_sizes(call, programs, draw):
    target, *rest = call
    tensors = [x.detach().contiguous().clone() for x in tree_leaves(rest) if torch.is_tensor(x)]

    def function(*given):
        given = iter(given)
        arguments, options = tree_map_only(torch.Tensor, lambda _: next(given), rest)
        return [x for x in tree_leaves(target(*arguments, **options)) if x is not None]

    with early_rules(), torch._dispatch.python.enable_python_dispatcher():
        module = make_fx(function, decompositions(), tracing_mode="symbolic")(*tensors)
    if not tensors or (others := at_other_sizes(module, tensors, draw)) is None:
        return
    try:
        wanted = function(*others)
    except (RuntimeError, IndexError):  # Such as for an `output_size` that is no longer the right one.
        return
    compiled = CompiledGraph(module, check_options({"fallback": False}))
    compiled(list(tensors))
    count = len(programs)
    for pair in zip(compiled(list(others)), wanted, strict=True):
        if text := difference(*pair, True):
            yield text
    if len(programs) > count:
        yield f"compiled again: {programs[-1].code.notes}"


@pytest.mark.parametrize("name", GROUPS)
def test_one_compilation_serves_other_sizes(name, programs):
    calls, draw = Calls(traced(name, torch.float32)), random.Random(name)
    calls.run(*inputs(torch.float32).values())
    chosen = list(calls.found) if os.environ.get("TENSORWELD_ALL_OPS") else [draw.choice(list(calls.found))]
    wrong = [f"{x}: {text}" for x in chosen for text in check_at_other_sizes(calls.found[x], programs, draw)]
    assert not wrong, "\n".join(wrong)


def test_float16_is_summed_in_float32():
    def function(x, kernel):
        return [F.conv_transpose3d(x, kernel, None, 2, 1, 1)]

    tensors = [torch.randn(shape).half() * 2 for shape in ((1, 2, 3, 4, 5), (2, 2, 3, 3, 3))]
    module = make_fx(function, decompositions(), tracing_mode="fake")(*tensors)
    results = CompiledGraph(module, check_options({"backend": "reference"}))(list(tensors))
    for got, exact in zip(results, function(*(x.double() for x in tensors)), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=2**-10, atol=1e-5)


def test_every_handler_is_tested():
    seen = {op_name(node) for name in GROUPS for node in traced(name, torch.float32).graph.nodes}
    # Only symbolic sizes lead to this one. The tests of torch.compile cover it.
    assert sorted(HANDLERS.keys() - seen) == ["aten::true_divide.Tensor"]
