"""One compilation serves all the sizes that Dynamo admits, and sizes may depend on the data."""

import math

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from tensorweld.torch import backend  # noqa: E402


def whole(f, dynamic=True, **options):
    options = {"fallback": False} | options
    return torch.compile(f, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def check(f, calls, **options):
    """Dynamo may trace only for the first call."""
    compiled = whole(f, **options)
    for at, arguments in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            results = compiled(*arguments)
        for got, wanted in zip(tree_leaves(results), tree_leaves(f(*arguments)), strict=True):
            assert_close(got, wanted, check_stride=torch.as_tensor(got).numel() > 0, equal_nan=True)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(23, 16), nn.Embedding(64, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(3))

    def forward(self, tokens, cache):
        past, count = cache[0][0].shape[2] if cache else 0, tokens.shape[1]
        x, grown = self.table(tokens) + self.places(torch.arange(past, past + count)), []
        for at, layer in enumerate(self.layers):
            q, *new = layer(F.layer_norm(x, (16,))).view(1, count, 3, 2, 8).permute(2, 0, 3, 1, 4)
            old = cache[at] if cache else [each[:, :, :0] for each in new]
            grown.append([torch.cat(pair, 2).contiguous() for pair in zip(old, new, strict=True)])
            mixed = F.scaled_dot_product_attention(q, *grown[-1], is_causal=not cache)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x[:, -1] @ self.table.weight.t(), grown


@torch.no_grad()
def test_generation_compiles_once_for_prompts_and_once_for_steps(programs):
    model = Decoder()
    compiled = whole(model.forward, freeze=True)
    for length in 5, 11, 3:
        tokens, cache = torch.randint(23, (1, length)), []
        for _ in range(4):
            wanted = model(tokens, cache)
            scores, cache = compiled(tokens, cache)
            assert_close((scores, cache), wanted, check_stride=True, rtol=1e-4, atol=1e-4)
            tokens = scores.argmax(1, keepdim=True)
    assert len(programs) == 2


def test_sizes_and_numbers_in_arguments_and_results(programs):
    def f(x, scale, step):
        count = x.shape[0]
        half = torch.cat([x, x]).view(count, -1)[: count // 2] * scale / math.sqrt(count)
        return half.t(), x[: int(0.7 * count)].clamp(max=1 / count) + step, x[-2:].var(0), count + 1

    steps = {6: 1, 9: -4, 40: 2**40, 7: 0}
    check(f, [(torch.randn(count, 3), count / 7, step) for count, step in steps.items()])
    assert len(programs) == 1


def test_a_position_that_is_an_argument(programs):
    def f(cache, x, at):
        cache[:, at : at + 1] = x[:, None]
        return cache[:, : at + 1].sum(1)

    compiled, ours, eager = whole(f), torch.zeros(3, 20), torch.zeros(3, 20)
    for at in range(2, 12):
        x = torch.randn(3)
        assert_close((compiled(ours, x, at), ours), (f(eager, x, at), eager))
    assert len(programs) == 1


def test_strides_that_vary(programs):
    def given(n):
        x = torch.randn(n, n + 1, n + 7)
        return x.permute(2, 0, 1), x[1:, ::2, 1:4], x[0, :1].expand(n, -1), x[0, 0].unfold(0, 3, 2)

    check(lambda *xs: [x * 2 for x in xs], [given(n) for n in (11, 15, 27)])
    assert len(programs) == 1


def test_inputs_whose_sizes_vary_are_written_and_checked_for_overlap(programs):
    def f(a, b):
        return a.add_(1) * b

    compiled = whole(f)
    for n in 3, 4:
        ours, eager = (torch.arange(16.0).view(8, 2) for _ in range(2))
        given = [(x.t()[:, :n].clone(), x.t()[:, :n]) for x in (ours, eager)]
        assert_close((compiled(*given[0]), given[0]), (f(*given[1]), given[1]), check_stride=True)
    assert len(programs) == 1
    x = torch.zeros(12).numpy()
    assert compiled(torch.from_numpy(x[:3]), torch.from_numpy(x[4:7])).tolist() == [0] * 3
    with pytest.warns(RuntimeWarning, match="overlaps"):
        assert compiled(torch.from_numpy(x[:6]), torch.from_numpy(x[4:10])).tolist() == [2, 2, 0, 0, 0, 0]


def test_training_compiles_once_forward_and_once_backward(programs):
    def f(x, w):
        return (x @ w).softmax(0)[1:].flatten().square().mean()

    compiled, w = whole(f), torch.randn(3, 2, requires_grad=True)
    for count in 4, 7, 33:
        x = torch.randn(count, 3, requires_grad=True)
        assert_close(*(torch.autograd.grad(each(x, w), (x, w)) for each in (compiled, f)))
    assert len(programs) == 2


def test_images_of_any_size_are_resampled(programs):
    def f(x):
        large = F.interpolate(x, scale_factor=(2.0, 3.0))
        return F.interpolate(large, (9, 13)).sum() * F.interpolate(x, scale_factor=1.5, mode="bilinear")

    compiled = whole(f)
    for side in 4, 7:
        x = torch.rand(2, 3, side, side + 1, requires_grad=True)
        assert_close(
            *((y, torch.autograd.grad(y, x, y.detach())) for y in (compiled(x), f(x))), rtol=1e-5, atol=0
        )
    assert len(programs) == 2


def test_each_part_around_an_op_in_pytorch_is_compiled_once(programs):
    with pytest.warns(RuntimeWarning, match="cummax"):
        calls = [(torch.randn(n, 3),) for n in (4, 9, 5)]
        check(lambda x: x.exp().t().cummax(0).values[:, 1:] * x.shape[0], calls, fallback=True)
    assert len(programs) == 2


def test_an_overlap_that_comes_with_the_size_is_rejected_as_in_eager_mode():
    def f(x):
        y = x.clone()
        y[3:] += y[:-3]
        return y

    compiled, x = whole(f, backend="reference"), torch.ones(5)
    assert_close(compiled(x), f(x))
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        compiled(torch.ones(9))


def test_sizes_from_the_data(programs):
    def f(x, counts):
        kept = x[x[:, 0] > 0]
        return kept.t() * 2, kept.mean(), (x > 0).nonzero(), x.repeat_interleave(counts, 0)

    lone = torch.tensor([-1.0, 2, -3, -4])[:, None].repeat(1, 3)
    tables = torch.randn(6, 3), -torch.ones(5, 3), lone, torch.randn(700, 3)
    check(f, [(x, torch.randint(5, x.shape[:1])) for x in tables])
    assert len(programs) == 1


def test_gradients_through_a_mask(programs):
    def f(x):
        return x[x > 0].sin()

    compiled = whole(f, dynamic=False)
    for x in (*torch.randn(2, 9), -torch.ones(9)):
        x.requires_grad_()
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, f)))
    assert len(programs) == 2


def test_sizes_from_item(programs):
    def f(x):
        count = (x > 0).sum().item()
        return x[:count].exp(), torch.arange(count) * count, x[count - 1] + 1, torch.ones(int(count * 0.7))

    check(f, [(torch.arange(9.0) - shift,) for shift in (4, 8, 7, -1)], dynamic=False)
    assert len(programs) == 2


BAD_DATA = {
    "two masks": lambda x: x[x > 0] + x[x > 1],
    "no greatest": lambda x: x[x < 3].max(),
    "too few values": lambda x: x.index_put((x > 0,), x[x > 1]),
    "an index": lambda x: x[x.max().long().item() - 5] * 2,
    "a negative count": lambda x: x.repeat_interleave(5 - x.long()),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_data_that_eager_mode_rejects(name):
    f, good = BAD_DATA[name], torch.tensor([2.0, 3, 4, 5])
    bad = good + 9 if name in ("no greatest", "an index", "a negative count") else good - 1
    compiled = whole(f, dynamic=False, backend="reference")
    assert_close(compiled(good), f(good))
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        f(bad)
    with pytest.raises(wanted.type):
        compiled(bad)
    assert_close(compiled(good), f(good))


def test_options_that_need_exact_sizes_leave_sizes_from_the_data_to_pytorch():
    with pytest.warns(RuntimeWarning, match="depends on the data"):
        calls = [(torch.randn(n),) for n in (5, 6)]
        check(lambda x: x[x > 0].sum() * x, calls, fallback=True, memory_limit=1 << 20)
