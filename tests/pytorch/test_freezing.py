"""Weights are read at each call. With `freeze` they are compiled in, and counted changes are noticed."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from tensorweld.driver import variants  # noqa: E402
from tensorweld.runtime import weights  # noqa: E402
from tensorweld.torch import (  # noqa: E402
    backend,
    freezing,
)


def net(width=48):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).eval()


def checker(dynamic=None, freeze=True, **options):
    """Every model that it is given shares one graph."""
    run = torch.compile(
        lambda model, x: model(x),
        backend=backend,
        dynamic=dynamic,
        options={"fallback": False, "freeze": freeze} | options,
    )

    def check(model, rows=3):
        x = torch.randn(rows, model[0].in_features)
        with torch.no_grad():
            assert_close(run(model, x), model(x))

    return check


def one_element(model):
    with torch.no_grad():
        model[0].weight[3, 5] = 9


def in_inference_mode(model):
    with torch.inference_mode():
        model[0].weight[3, 5] = 9


def optimizer_step(model):
    model(torch.randn(2, 48)).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def compiled_write(model):
    def write(weight):
        weight[3, 5] += 1

    with torch.no_grad():
        torch.compile(write, backend=backend, options={"backend": "reference"})(model[0].weight)


def new_data(model):
    model[0].weight.data = model[0].weight.data.index_put((torch.tensor(3),) * 2, torch.tensor(9.0))


def new_data_twice(model):
    """The second may get the address of the first."""
    new_data(model)
    new_data(model)


def new_parameter(model):
    model[0].bias = nn.Parameter(torch.randn(48))


def running_statistics(model):
    model.train()(torch.randn(4, 48))
    model.eval()


CHANGES = {
    **{f.__name__: f for f in (one_element, in_inference_mode, optimizer_step, compiled_write, new_data)},
    **{f.__name__: f for f in (new_data_twice, new_parameter, running_statistics)},
    "load_state_dict": lambda model: model.load_state_dict(net().state_dict()),
    "assigned_state_dict": lambda model: model.load_state_dict(net().state_dict(), assign=True),
}
UNCOUNTED = {
    "through_data": lambda model: model[0].weight.data.mul_(2),
    "one_element_through_data": lambda model: model[0].weight.data[3, 5].add_(1),
    "through_numpy": lambda model: model[0].bias.detach().numpy().fill(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, programs):
    model, check = net(), checker(backend="cpu" if change == "one_element" else "reference")
    check(model)
    check(model)
    assert [program.inputs for program in programs] == [1]
    CHANGES[change](model)
    before = len(programs)
    check(model)
    check(model)
    assert [program.inputs for program in programs[before:]] == [1]


def test_by_default_every_change_is_followed_with_no_compilation(programs):
    run, model, x = torch.compile(lambda model, x: model(x), backend=backend), net(), torch.randn(3, 48)
    for name, change in (CHANGES | UNCOUNTED).items():
        with torch.no_grad():
            assert_close(run(model, x), model(x), msg=f"before {name}")
        change(model)
        with torch.no_grad():
            assert_close(run(model, x), model(x), msg=f"after {name}")
    assert [program.inputs for program in programs] == [7, 1]  # The second is that of `compiled_write`.


def test_by_default_a_dropped_model_is_freed():
    model, check = net(), checker(freeze=False)
    check(model)
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None
    check(net())


@pytest.mark.parametrize("freeze", [False, True])
def test_another_view_of_the_same_memory_is_another_weight(freeze):
    model, check = net(), checker(freeze=freeze, backend="reference")
    for view in (torch.t, torch.t, lambda x: x[:1].expand(48, 48)):
        check(model)
        model[0].weight.data = view(model[0].weight.data)
        check(model)


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_write_during_compilation_reaches_no_other_model(is_undone, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    model, compile_source = net(192), variants.compile_source
    twin = copy.deepcopy(model)

    def disturbed(*arguments):
        monkeypatch.setattr(variants, "compile_source", compile_source)
        model[0].weight.data.neg_()
        try:
            return compile_source(*arguments)
        finally:
            model[0].weight.data.mul_(-1 if is_undone else 1)

    monkeypatch.setattr(variants, "compile_source", disturbed)
    check = checker()
    with pytest.warns(RuntimeWarning, match="a weight changed while"):
        check(model)
    check(twin)


def test_instances_of_a_module_keep_their_own_weights(programs):
    models, check = [net(), net()], checker(backend="reference")
    for model in models * 3:
        check(model)
    assert [program.inputs for program in programs] == [1, 1]
    with pytest.warns(RuntimeWarning, match="keep changing"):
        for model in [net() for _ in range(6)] + models:
            check(model)
    assert [program.inputs for program in programs] == [1, 1, 1, 7]


def test_a_weight_that_keeps_changing_becomes_an_input(programs):
    model, check = net(), checker(backend="reference")
    with pytest.warns(RuntimeWarning, match="no longer compiles in 1 of"):
        for _ in range(8):
            check(model)
            model[1].running_mean += 1
    assert [program.inputs for program in programs] == [1, 1, 1, 2]


def test_changes_to_one_weight_after_another_end_freezing(programs):
    model, check = net(), checker(backend="reference")
    with pytest.warns(RuntimeWarning, match="keep changing"):
        for weight in [*model.parameters()] * 3:
            check(model)
            weight.detach().sub_(0.01)
    assert [program.inputs for program in programs] == [1] * freezing.CHANGES_IN_ALL + [7]


def test_tensors_made_in_inference_mode_are_not_frozen(programs):
    with torch.inference_mode():
        model, check = net(), checker(backend="reference")
        check(model)
        model[0].weight[3, 5] = 9
        check(model)
    assert [program.inputs for program in programs] == [7]


def test_tables_and_mutated_buffers_stay_inputs(programs):
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))
    with torch.no_grad():
        run = torch.compile(model, backend=backend, options={"backend": "reference", "freeze": True})
        for _ in range(3):
            assert_close(run(torch.arange(5)), model(torch.arange(5)))
    assert model[1].num_batches_tracked == 6
    assert [program.inputs for program in programs] == [5]


def test_sizes_share_weights_and_freeing_the_model_frees_them():
    def resident():
        gc.collect()
        return sum(array.nbytes for array in weights._RESIDENT.values())

    before, model, check = resident(), net(384), checker(dynamic=True)
    model[0].weight.data = model[0].weight.data.t()
    check(model, 24)
    held = resident()
    check(model, 48)
    assert before + 384 * 384 * 4 <= held == resident()
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model
    assert resident() == before and memory() is None
