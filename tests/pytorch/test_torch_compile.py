"""torch.compile with our back end: training, shapes, strides, mutation, ops left to PyTorch, and errors."""

import copy
import re

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from samples import ROOT  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tensorweld as tw  # noqa: E402
from tensorweld.driver import variants  # noqa: E402
from tensorweld.torch import (  # noqa: E402
    backend,
    left_to_pytorch,
)


def whole(f, dynamic=None, **options):
    return torch.compile(
        f, backend=backend, fullgraph=True, dynamic=dynamic, options={"fallback": False} | options
    )


def test_the_back_end_is_found_by_name():
    x = torch.randn(5)
    assert_close(torch.compile(lambda x: x.sin() + 1, backend="tensorweld")(x), x.sin() + 1)


def test_the_manuals_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch.md").read_text(), re.S)
    exec(example, names := {})
    assert_close(names["scores"], names["model"](names["x"]))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.layer(self.table(tokens)).mean(1))


def conv_net():
    stem = (
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )
    return nn.Sequential(*stem, nn.Conv2d(4, 3, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("make", "batch"),
    [(conv_net, lambda: torch.randn(4, 3, 8, 8)), (Transformer, lambda: torch.randint(11, (4, 5)))],
)
def test_training_matches_eager_mode(make, batch, programs):
    eager, labels = make(), torch.tensor([0, 2, 1, 1])
    ours = copy.deepcopy(eager)
    step = whole(lambda x: F.cross_entropy(ours(x), labels))
    for _ in range(2):
        x, models = batch(), (ours, eager)
        losses = step(x), F.cross_entropy(eager(x), labels)
        for loss in losses:
            loss.backward()
        assert_close(*losses)
        assert_close(*([p.grad for p in model.parameters()] for model in models))
        assert_close(ours.state_dict(), eager.state_dict())
        for model in models:
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert len(programs) == 2


@pytest.mark.parametrize("shape", [(1,), (5,), (4, 3)])
def test_gradients_that_are_lazily_zero_or_negated(shape):
    def f(x):
        return x * x

    x = torch.randn(shape[::-1]).t().requires_grad_()
    compiled, upstream = whole(f, backend="reference"), torch._neg_view(torch.randn_like(x))
    assert_close(torch.autograd.grad(compiled(x), x, upstream)[0], 2 * x * upstream)
    # The gradient of `sgn` is a tensor with no memory.
    assert_close(torch.autograd.grad(compiled(x).sgn().sum(), x)[0], torch.zeros(shape))


def test_an_input_with_no_memory_is_zero():
    zeros = torch._efficientzerotensor((4, 3))
    for x in (zeros, zeros.t()):
        assert_close(whole(lambda x: x.cos(), backend="reference")(x), torch.ones(x.shape))


def test_tensors_go_in_and_out_with_no_copy(monkeypatch):
    calls, compile_source = [], variants.compile_source

    def watched(*arguments):
        compiled = compile_source(*arguments)
        native = compiled.call

        def call(*arrays):
            calls.append((arrays, native(*arrays)))
            return calls[-1][1]

        object.__setattr__(compiled, "call", call)
        return compiled

    monkeypatch.setattr(variants, "compile_source", watched)
    x = torch.randn(4, 6, 5)
    given = (
        x,
        x.permute(2, 0, 1),
        x[1:, ::2, 1:4],
        x[2, :, 3],
        x[0, :1].expand(3, 7, 5),
        x.bfloat16().mT,
        x.mT > 0,
    )
    results = whole(lambda *xs: [x * 2 for x in xs])(*given)
    assert_close(results, [x * 2 for x in given], check_stride=True)
    ((arrays, made),) = calls
    assert all(array.flags.c_contiguous for array in arrays)
    assert [array.ctypes.data for array in (*arrays, *made)] == [x.data_ptr() for x in (*given, *results)]
    x.resize_(1000)  # Lending its memory has not pinned it.


def test_results_share_memory_as_in_eager_mode():
    def f(x, windows):
        y = x.exp()
        return y, y.t()[1:], x[1], y.clone(), x.clone(), windows + 1

    x = torch.randn(5, 4)[2:]
    arguments = x, torch.randn(6).unfold(0, 3, 1)
    results, wanted = whole(f)(*arguments), f(*arguments)
    assert_close(results, wanted, check_stride=True)
    memories = [each.untyped_storage().data_ptr() for each in (x, *results)]
    assert [memories.index(each) for each in memories] == [0, 1, 1, 0, 4, 5, 6]
    assert results[2].data_ptr() == x[1].data_ptr()


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_inputs_are_mutated(engine):
    def f(plain, turned, sliced, counter):
        old = plain.flip(0)
        plain.add_(old)
        turned[1].mul_(plain[0])
        sliced.copy_(turned[0])
        counter += 1
        return old, plain

    def arguments(plain, turned, sliced, counter):
        return plain, turned.t(), sliced[::2], counter

    ours = [torch.randn(2, 3), torch.randn(3, 2), torch.randn(6), torch.tensor(0)]
    eager, compiled = copy.deepcopy(ours), whole(f, backend=engine)
    for _ in range(2):
        versions = [x._version for x in ours]
        results = compiled(*arguments(*ours))
        assert_close((results, ours), (f(*arguments(*eager)), eager))
        assert results[1] is ours[0]
        assert all(x._version > version for x, version in zip(ours, versions, strict=True))


def test_inputs_that_overlap_are_mutated():
    def f(a, b):
        a.add_(1)
        return a * b

    ours = torch.arange(6.0)
    eager = ours.clone()
    with pytest.warns(RuntimeWarning, match="as_strided"):
        result = torch.compile(f, backend=backend)(ours[:4], ours[2:])
    assert_close((result, ours), (f(eager[:4], eager[2:]), eager))


def test_a_compiled_optimizer_matches_eager_mode():
    eager = nn.Linear(3, 2)
    ours = copy.deepcopy(eager)
    steps = (
        torch.compile(
            torch.optim.Adam(ours.parameters(), 0.1).step, backend=backend, options={"fallback": False}
        ),
        torch.optim.Adam(eager.parameters(), 0.1).step,
    )
    for _ in range(2):
        for model, step in zip((ours, eager), steps, strict=True):
            model(torch.ones(3)).square().sum().backward()
            step()
    assert_close(ours.state_dict(), eager.state_dict())


def test_ops_that_we_lack_stay_in_pytorch_and_are_reported(programs):
    def f(x, total):
        y = F.dropout(x.exp(), 0.5) + torch.rand(4)
        total.add_(torch.fft.fft(y.t()).abs().t().cummax(0).values)
        return y.tanh()

    results = []
    with pytest.warns(RuntimeWarning, match="leaves these ops to PyTorch") as caught:
        for each in (torch.compile(f, backend=backend, options={"backend": "reference"}), f):
            torch.manual_seed(1)
            x, total = torch.randn(3, 4, requires_grad=False), torch.zeros(3, 4)
            results.append((each(x, total), each(x, total), total, torch.rand(1)))
    assert_close(*results)
    assert len(caught) == 1 and len(programs) > 1
    assert all(name in str(caught[0].message) for name in ("aten::rand", "aten::cummax", "aten::abs"))
    assert "random" in left_to_pytorch()["aten::rand"]
    assert "complex64" in left_to_pytorch()["aten::abs"]


def test_dropout_trains_as_in_eager_mode():
    model, x, gradients = nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 1)), torch.randn(3, 4), []
    with pytest.warns(RuntimeWarning, match="native_dropout"):
        for each in (torch.compile(model, backend=backend, options={"backend": "reference"}), model):
            torch.manual_seed(1)
            gradients.append(torch.autograd.grad(each(x).sum(), list(model.parameters())))
    assert_close(*gradients)


def test_other_devices_and_branches_stay_in_pytorch():
    def f(x, elsewhere):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1, elsewhere + 1

    x = torch.ones(3)
    with pytest.warns(RuntimeWarning, match="cond.*device meta"):
        here, there = torch.compile(f, backend=backend, fullgraph=True)(x, x.to("meta"))
    assert_close(here, (x * 2).sin() + 1)
    assert there.is_meta


def test_fallback_can_be_forbidden():
    with pytest.raises(tw.TensorweldError, match=r"test_torch_compile.py:\d+: cannot compile aten::rand"):
        whole(lambda x: x + torch.rand(3))(torch.ones(3))


def test_bad_indices_raise_and_leave_inputs_alone():
    def f(table, cache, count, indices):
        count += 1
        cache[indices[3]] = 1.0
        return (
            F.embedding(indices[0], table),
            table[indices[1]],
            table.gather(0, indices[2:3]),
            6 // indices[4],
        )

    compiled, table, cache, count = whole(f), torch.randn(3, 2), torch.zeros(3), torch.tensor(0)
    cases = [
        (0, -1, "embedding"),
        (0, 3, "embedding"),
        (1, -4, "index"),
        (2, 2**40, "gather"),
        (3, 3, "index_put"),
    ]
    for row, index, op in [*cases, (4, 0, "divided by zero")]:
        indices = torch.ones(5, 1, dtype=torch.long)
        indices[row] = index
        with pytest.raises(
            IndexError if row < 4 else ValueError, match=rf"test_torch_compile.py:\d+: .*{op}"
        ):
            compiled(table, cache, count, indices)
    assert not cache.any() and count == 0
    compiled(table, cache, count, torch.tensor([[2], [-3], [0], [-1], [1]]))
    assert cache.tolist() == [0, 0, 1] and count == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"frozen": True}}, "no option 'frozen'"),
        ({"options": {"freeze": 1}}, "freeze must be True or False"),
        ({"options": {"threads": 0}}, "threads must be"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend=backend, **arguments)(torch.ones(1))


def test_options_reach_the_compiler(programs, tmp_path):
    whole(lambda x: x + 1, threads=3, exact=True, dump=tmp_path)(torch.ones(2))
    options = programs[0].options
    assert (options.threads, options.exact) == (3, True)
    assert list(tmp_path.glob("*/*"))
