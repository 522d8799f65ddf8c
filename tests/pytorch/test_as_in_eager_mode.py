"""Where PyTorch's tracing strays from eager mode: errors, strides, types, and inputs that overlap."""

import warnings

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tensorweld as tw  # noqa: E402
from tensorweld.torch import backend  # noqa: E402


def compiled(f, dynamic=None, **options):
    options = {"backend": "reference"} | options
    return torch.compile(f, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def shifted_add(x):
    y = x.clone()
    y[1:] += y[:-1]
    return y


REJECTED = {
    "bound": (torch.int8, lambda x: x.clamp(max=300)),
    "half_bound": (torch.half, lambda x: F.hardtanh(x, -1e6, 1e6)),
    "fill": (torch.half, lambda x: x.masked_fill(x > 1, -1e9)),
    "full": (torch.uint8, lambda x: torch.full_like(x, 256)),
    "alpha": (torch.int8, lambda x: x.add(x, alpha=200)),
    "pad": (torch.int8, lambda x: F.pad(x, (1, 1), value=-200)),
    "threshold": (torch.int16, lambda x: F.threshold(x, 1, 70000)),
    "exponent": (torch.int8, lambda x: x**300),
    "out": (torch.long, lambda x: torch.cumsum(x, 0, out=x.bool())),
    "in_place": (torch.int8, lambda x: x.clone().clamp_(-999)),
    "type": (torch.int8, lambda x: F.hardswish(x)),
    "partial_overlap": (torch.float, shifted_add),
    "unused": (torch.int8, lambda x: (x.clamp(-999), x + 1)[1]),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_eager_mode_rejects_is_rejected(name):
    dtype, f = REJECTED[name]
    for shape in (3, 2), (700, 300):
        x = torch.ones(shape, dtype=dtype)
        with pytest.raises(RuntimeError) as wanted:
            f(x)
        run = compiled(f, dynamic=False, fallback=False)
        for _ in range(2):
            with pytest.raises(RuntimeError) as got:
                run(x)
            assert (got.type, str(got.value)) == (wanted.type, str(wanted.value))


def test_a_bound_that_is_an_argument_is_checked_for_each_value(programs):
    run, x = (
        compiled(lambda x, most: x.clamp(max=most), dynamic=True),
        torch.tensor([-5, 99], dtype=torch.int8),
    )
    assert run(x, 7).tolist() == [-5, 7]
    with pytest.raises(RuntimeError, match="without overflow"):
        run(x, 300)
    assert run(x, 9).tolist() == [-5, 9] and len(programs) == 1


def test_a_call_that_fails_only_on_stand_ins_is_compiled_once_it_has_run(programs):
    run = compiled(lambda x, counts: x.repeat_interleave(counts, output_size=3) * 2)
    arguments = torch.tensor([1.0, 2.0]), torch.tensor([2, 1])
    assert run(*arguments).tolist() == [2, 2, 4]
    assert not programs
    assert run(*arguments).tolist() == [2, 2, 4] and programs


def test_checking_calls_leaves_autocast_and_random_numbers_alone(programs):
    def f(x, w):
        with torch.autocast("cpu"):
            y = x @ w
        return y.float() @ x + torch.rand_like(x)

    arguments, results = (torch.eye(3), torch.ones(3, 3).bfloat16()), []
    with pytest.warns(RuntimeWarning, match="rand"):
        for each in compiled(f), f:
            torch.manual_seed(0)
            results.append(each(*arguments))
    assert_close(*results)
    assert programs and not torch.is_autocast_enabled("cpu")


BAD_VALUES = {
    "gather": lambda x, i: x.gather(0, i + 3),
    "one_hot": lambda x, i: F.one_hot(i + 3, 4),
    "division": lambda x, i: 6 // i,
    "unpool": lambda x, i: F.max_unpool1d(x.view(2, 1, 2), i.view(2, 1, 2) - 1, 2),
    "probability": lambda x, i: F.binary_cross_entropy(x / 9, x),
    "label": lambda x, i: F.multilabel_margin_loss(x, i - 2),
    "fill": lambda x, i: x.half().masked_fill(i > 0, x.detach()[1] * -1e9),
    "index_fill": lambda x, i: i.byte().index_fill(0, i, i[1] * 256) * x,
    "unused_index": lambda x, i: (x[i + 3].sum(), x * 2)[1],
    "unused_division": lambda x, i: (6 % i, x * 2)[1],
    "unused_store": lambda x, i: x.clone().index_put_((i + 3,), x).shape[0] * x,
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_raise_an_error_of_eager_modes_class(name, needs_gradient):
    arguments = torch.arange(4.0, requires_grad=needs_gradient), torch.tensor([0, 1, 0, 1])
    with pytest.raises((IndexError, RuntimeError)) as wanted:
        BAD_VALUES[name](*arguments)
    with pytest.raises(wanted.type) as got:
        compiled(BAD_VALUES[name], fallback=False)(*arguments)
    assert isinstance(got.value, tw.TensorweldError)


@pytest.mark.parametrize("side", [4, 96])
def test_results_have_eager_modes_strides(side):
    def f(pooled, places):
        unpooled = F.max_unpool2d(pooled, places, 2)
        padded = F.pad(unpooled.transpose(2, 3), (1, 1, 1, 1), "reflect")
        return unpooled, unpooled.exp(), padded, F.pixel_unshuffle(pooled, 2), F.channel_shuffle(pooled, 2)

    x = torch.rand(2, 4, side, side).contiguous(memory_format=torch.channels_last)
    arguments = F.max_pool2d(x, 2, return_indices=True)
    assert_close(compiled(f, fallback=False)(*arguments), f(*arguments), check_stride=True)


@pytest.mark.parametrize("kind", ["type", "shape", "strides"])
def test_an_op_in_pytorch_may_give_what_tracing_did_not_predict(kind):
    real = {
        "type": lambda x: x.double(),
        "shape": lambda x: x.repeat(2, 1),
        "strides": lambda x: x.t().clone(),
    }[kind]
    op = torch.library.custom_op(f"test::odd_{kind}", real, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)

    def f(x):
        y = op(x + 1)
        return y.exp() + 1, y.t()[1] * 2, y[:3].reshape(9)

    x = torch.randn(3, 3)
    with pytest.warns(RuntimeWarning, match=f"odd_{kind}"):
        assert_close(compiled(f)(x), f(x))


def scale_then_add(a, b):
    a.mul_(2)
    return a + b


PAIRS = {
    "apart": lambda x: (x[0], x[2]),
    "shifted": lambda x: (x[0], x.view(-1)[2:6]),
    "shifted_back": lambda x: (x[1], x.view(-1)[1:5]),
    "equal": lambda x: (x[1], x[1]),
    "one_tensor": lambda x: (x[1],) * 2,
    "through_numpy": lambda x: (x[0], torch.from_numpy(x.numpy().reshape(-1)[1:5])),
}


@pytest.mark.filterwarnings("ignore:tensorweld leaves")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["apart", "shifted", "one_tensor"])
def test_inputs_may_overlap_in_other_ways_later(first, dynamic):
    run = compiled(scale_then_add, dynamic)
    for name in first, *PAIRS:
        ours, eager = torch.arange(16.0).view(4, 4), torch.arange(16.0).view(4, 4)
        assert_close((run(*PAIRS[name](ours)), ours), (scale_then_add(*PAIRS[name](eager)), eager), msg=name)


def test_only_inputs_with_an_element_in_common_are_left_to_pytorch():
    run, x = compiled(scale_then_add), torch.ones(4, 2)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run(torch.ones(4, 2)[:, 0], torch.ones(4, 2)[:, 1])
        assert run(x[:, 0], x[:, 1]).tolist() == [3] * 4
    with pytest.warns(RuntimeWarning, match="overlaps itself or another"):
        assert run(x[:, 1], x[:, 1]).tolist() == [4] * 4


def test_an_input_may_become_part_of_a_parameter():
    model = nn.Linear(2, 2, bias=False).requires_grad_(False)
    nn.init.ones_(model.weight)
    run = compiled(lambda x: model(x.add_(1)), freeze=True)
    assert run(torch.ones(2)).tolist() == [4, 4]
    with pytest.warns(RuntimeWarning, match="overlaps"):
        assert run(model.weight.data[0]).tolist() == [8, 4]


@pytest.mark.parametrize("is_input", [False, True])
def test_a_write_to_windows_that_overlap(is_input):
    def f(x):
        return (x if is_input else x.clone().unfold(0, 2, 1)).add_(1) * 1

    def fresh():
        return torch.zeros(4).unfold(0, 2, 1) if is_input else torch.zeros(4)

    with pytest.warns(RuntimeWarning, match="overlap"):
        assert_close(compiled(f)(fresh()), f(fresh()))


def test_a_backward_pass_may_write_to_what_it_later_reads():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x, count, scale):
            context.tensors = count, scale
            return x * 2

        @staticmethod
        def backward(context, grad):
            count, scale = context.tensors
            count.add_(1)
            return grad * scale, None, None

    run, x, both = compiled(lambda *xs: Counted.apply(*xs)), torch.ones(2, requires_grad=True), torch.ones(3)
    assert torch.autograd.grad(run(x, torch.ones(2), torch.ones(2)).sum(), x)[0].tolist() == [1, 1]
    with pytest.warns(RuntimeWarning, match="overlaps"):
        assert torch.autograd.grad(run(x, both[:2], both[1:]).sum(), x)[0].tolist() == [2, 1]
