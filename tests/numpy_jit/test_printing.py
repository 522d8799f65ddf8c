"""`print` gives the text that plain Python would, at each call."""

import contextlib
import dataclasses
import io
import logging
import sys

import numpy as np
import pytest
from numpy_jit.twins import counting_traces

import tensorweld as tw

pytestmark = pytest.mark.filterwarnings("ignore:tensorweld runs the Python")
TEMPLATE, TABLE = "%8s|%-6.2f|%d%%", np.ones(2)


@dataclasses.dataclass
class Point:
    at: float


class Recorder:
    def __init__(self):
        self.count = np.int64(0)

    def write(self, text):
        self.count += 1


def plain(x, dt):
    print()
    print(x, x[0], float(x[1]), dt, x.sum() > 0, x.astype(np.float32) * 1j, np.arange(3), TABLE, x.shape)
    print([x[0], (dt, {"k": x})], Point(x[0]), repr(x), x[x > 1], sep=" ; ", end="!\n")
    print("to the other", x, file=sys.stderr, flush=True)


def formatted(x, dt):
    print(f"{x} {x[0]:>9.3f} {dt=} {x[1]!r:>22} {int(x[2]):03d} {f'{dt:.1f} s':>9}|")
    print(f"{x} and {dt:.2e}", format(x[0], "+.1f"), ", ".join(str(v) for v in x[:2]))
    print(TEMPLATE % (x[0], dt, x[2]), "%s" % x, "%(a)5.1f %(b)s" % {"a": dt, "b": [x[0]]}, "%d" % 3)  # noqa: UP031
    print(("v=" + str(x[0])).ljust(12) + "|", f"{dt:.3f}".rstrip("0").replace(".", ","), str(x)[1:-1])


def in_order(x, dt):
    text = f"{x}"
    x += 1
    print(text, x, text)
    with np.printoptions(precision=1):
        print(x / 3)


def in_control(x, dt):
    total = 0
    for i in range(40):
        if i % 16 == 0:
            print("step %3d" % i, total, x[: i // 16])  # noqa: UP031
        total += x[i % 3] * dt
    while total > 1:
        total /= 8
        print(f"{total:.4f}")
        sys.stdout.flush()
    tw.cond(x[0] > 1, lambda: print("large"), lambda: print("small"))


def until_an_error(x, dt):
    for i in range(99):
        print(i, x[i])


def raising(x, dt):
    for v in x:
        if v > 2:
            raise IndexError(f"{v:.1f} is over {dt}")


def outcome(function, capsys):
    for first, size in (0.0, 3), (1.5, 3), (2.0, 4), (0.5, 6), (1.0, 5):
        try:
            function(np.arange(size) + first, first + 0.25)
        except IndexError as error:
            print("stopped", error if "over" in str(error) else "")
        TABLE[0] += 1
    TABLE[0] = 1
    return capsys.readouterr()


@pytest.mark.parametrize("function", [plain, formatted, in_order, in_control, until_an_error, raising])
def test_the_text_is_pythons(function, capsys):
    with counting_traces(traces := []):
        assert outcome(tw.jit(function), capsys) == outcome(function, capsys)
    assert len(traces) <= 5


def test_the_file_and_the_options_are_those_of_the_call():
    f, x = tw.jit(lambda x: print(x / 3, np.ones(1) / 3), backend="reference"), np.ones(1)
    for digits, wanted in (1, "[0.3] [0.3]\n"), (2, "[0.33] [0.33]\n"):
        with contextlib.redirect_stdout(io.StringIO()) as out, np.printoptions(precision=digits):
            f(x)
        assert out.getvalue() == wanted


def test_a_file_of_the_users_is_traced():
    file = Recorder()
    tw.jit(lambda file: print(1, 2, file=file), backend="reference")(file)
    assert file.count == 4


def test_other_output_keeps_its_place(capsys):
    def f(x):
        print("a")
        sys.stdout.write("b\n")
        for i in range(40):
            print(i, end="")
        sys.stdout.write("c\n")

    for function in f, tw.jit(f, backend="reference"):
        function(np.ones(2))
        assert capsys.readouterr().out == f"a\nb\n{''.join(map(str, range(40)))}c\n"


def printed_and(use):
    def f(x):
        print(text := f"sum {x.sum()}")
        return use(text)

    return f


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (printed_and(lambda text: text), "text made from an array"),
        (printed_and(lambda text: len(text)), "text made from an array"),
        (printed_and(lambda text: text == "sum 2.0"), "text made from an array"),
        (printed_and(lambda text: text.split()), "text made from an array"),
        (printed_and(lambda text: logging.warning("done")), "before an earlier print"),
    ],
)
def test_what_python_would_need_the_text_for_is_refused(function, words):
    with pytest.raises(tw.TensorweldError, match=words) as caught:
        tw.jit(function, backend="reference")(np.ones(2))
    assert caught.value.where.file == __file__


def test_a_program_cannot_print():
    with pytest.raises(tw.TensorweldError, match="prints, which a Program cannot"):
        tw.jit(lambda x: print(x)).lower(np.ones(2))
