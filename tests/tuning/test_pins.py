"""A pin is obeyed, or the user is told why not."""

import re
from pathlib import Path

import numpy as np
import pytest
from tuning.scheduled import LOOP, check_softmax, inputs, placements, softmax

import tensorweld as tw
from tensorweld.errors import ArgumentError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("placement", ["inline", "stage", "materialise"])
@pytest.mark.parametrize("name", ["%2", "weighted/mul", "mul"])
def test_a_value_goes_where_it_is_pinned(name: str, placement: str, tmp_path: Path) -> None:
    executable = tw.compile(tw.parse(softmax()), pins={name: placement}, dump=tmp_path)
    assert placements(tmp_path).get(5, "inline") == placement
    assert (executable.scratch_bytes >= inputs().nbytes) or placement != "materialise"
    check_softmax(executable, inputs())


def test_a_scope_pins_only_what_leaves_it(tmp_path: Path) -> None:
    tw.compile(tw.parse(softmax()), pins={"weighted": "materialise"}, dump=tmp_path)
    assert placements(tmp_path)[6] == "materialise"
    assert 5 not in placements(tmp_path)


def test_a_scope_from_jax(tmp_path: Path) -> None:
    jax = pytest.importorskip("jax")

    def f(x):
        with jax.named_scope("hidden"):
            y = jax.numpy.tanh(x) * 2
        return y + 1

    x = inputs()
    program = tw.parse(jax.jit(f).lower(x).as_text(debug_info=True))
    assert tw.compile(program).scratch_bytes == 0
    executable = tw.compile(program, pins={"hidden": "materialise"})
    assert executable.scratch_bytes == x.nbytes
    np.testing.assert_allclose(executable(x)[0], f(x), atol=1e-5)


def test_a_value_in_a_function_in_a_loop(tmp_path: Path) -> None:
    executable = tw.compile(tw.parse(LOOP), pins={"@double/%0": "materialise"}, dump=tmp_path)
    assert placements(tmp_path)[15] == "materialise"
    assert (executable(np.ones((64, 64), np.float32), np.int32(3))[0] == 8).all()


def test_a_complex_value() -> None:
    type = "tensor<4096xcomplex<f32>>"
    text = f"""func.func @main(%x: {type}) -> {type} {{
      %0 = stablehlo.add %x, %x : {type}
      %1 = stablehlo.multiply %0, %x : {type}
      return %1 : {type}
    }}"""
    executable = tw.compile(tw.parse(text), pins={"%0": "materialise"})
    assert executable.scratch_bytes >= 4096 * 8
    assert (executable(np.full(4096, 1j, np.complex64))[0] == -2).all()


def test_open_dimensions_are_pinned_for_each_shape() -> None:
    executable = tw.compile(tw.parse(softmax("?")), pins={"%2": "materialise"})
    for rows in 100, 700:
        check_softmax(executable, inputs(rows))
        assert executable.scratch_bytes >= inputs(rows).nbytes


@pytest.mark.parametrize(
    ("text", "pins", "message"),
    [
        (softmax(), {"%1": "inline"}, "cannot inline '%1': it has loops of its own"),
        (softmax(), {"%5": "stage"}, "cannot stage '%5': it is needed whole, as a result"),
        (softmax(), {"%5": "inline"}, "cannot inline '%5': it is needed in memory"),
        (softmax(), {"%unused": "stage"}, "cannot stage '%unused': it was optimised away"),
        (softmax(), {"%2": "inline", "mul": "stage"}, "cannot inline '%2': it is also pinned as 'mul'"),
        (LOOP, {"%0#1": "stage"}, "cannot stage '%0#1': it is in memory already"),
    ],
    ids=["reduction", "staged result", "inlined result", "dead", "conflict", "loop"],
)
def test_a_pin_that_cannot_be_obeyed_warns(text: str, pins: dict[str, str], message: str) -> None:
    with pytest.warns(RuntimeWarning, match=re.escape(message)) as caught:
        tw.compile(tw.parse(text), pins=pins)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (softmax(), {"pins": {"wieghts": "stage"}}, "no value named 'wieghts'\nfix: did you mean 'weights'"),
        (softmax("?"), {"pins": {"5": "stage"}}, "did you mean '%5'"),
        (softmax(), {"pins": {"": "stage"}}, "no value named ''"),
        (softmax(), {"pins": {"%2": "store"}}, "choose from 'inline', 'stage', 'materialise'"),
        (softmax(), {"pins": ["%2"]}, "pins must map names to placements"),
        (softmax(), {"pins": {2: "stage"}}, "pins must map names to placements"),
        (LOOP, {"pins": {"%1": "stage"}}, "add the line: '%1:5', '%1:8'"),
        (LOOP, {"pins": {"hidden": "stage"}}, "debug_info=True"),
        *[(LOOP, {"recompute": x}, "recompute must be a positive") for x in (0, np.nan, np.inf, True, "2")],
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_mistakes(text: str, options: dict[str, object], message: str) -> None:
    with pytest.raises(ArgumentError, match=re.escape(message)):
        tw.compile(tw.parse(text), **options)


@pytest.mark.parametrize(
    "option", [{"pins": {"%2": "stage"}}, {"recompute": 2}, {"autotune": 1}, {"dump": "x"}]
)
def test_the_reference_back_end_refuses_tuning(option: dict[str, object]) -> None:
    with pytest.raises(UnsupportedError, match=f"cannot take {next(iter(option))}"):
        tw.compile(tw.parse(softmax()), "reference", **option)


def test_the_recompute_knob(tmp_path: Path) -> None:
    for recompute, stored in (0.01, True), (100, False):
        executable = tw.compile(tw.parse(softmax()), recompute=recompute, dump=tmp_path)
        assert (3 in placements(tmp_path)) == stored
        check_softmax(executable, inputs())
