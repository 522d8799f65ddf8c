"""Python's own loops and branches, against plain Python. The functions have no source file."""

import contextlib
import copy
import itertools
import math
import textwrap
import types

import numpy as np
import pytest
from numpy_jit.twins import assert_same, floats

import tensorweld as tw
from tensorweld.errors import LimitError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.numpy import decorator, trace


class Negative(Exception):
    def __init__(self, what, *, code):
        super().__init__(f"{what} is negative")
        self.code = code


def sign(v):
    if v > 0:
        return 1
    return -1 if v < 0 else 0


def root(v):
    if v < 0:
        raise Negative("v", code=7)
    return math.sqrt(v)


def defined(text):
    scope = {"np": np, "tw": tw, "math": math, "itertools": itertools, "contextlib": contextlib}
    scope |= {
        "__name__": __name__,
        "Box": types.SimpleNamespace,
        "Negative": Negative,
        "sign": sign,
        "root": root,
    }
    exec("def f(x, y, k):\n" + textwrap.indent(textwrap.dedent(text), "    "), scope)
    return scope["f"]


def calls():
    """Arrays of both signs, all positive and all negative. k[0] is a count, which is 0 in the second."""
    x, y, k = floats(12), floats(12, seed=1), np.array([5, 3, 0, 7, 2, 2, 9, 1, 4, 11, 6, 8])
    return [(x, y, k), (abs(x), -y, k[2:].take(range(12), mode="wrap")), (-abs(y), x, k[::-1].copy())]


def outcome(function, arguments):
    try:
        return function(*arguments)
    except UnsupportedError:
        raise
    except Exception as error:
        return error


def compare(text, monkeypatch, backend="reference"):
    """Gives the graph."""
    function, graphs, record = defined(text), [], decorator.record
    monkeypatch.setattr(decorator, "record", lambda *given: graphs.append(record(*given)) or graphs[-1])
    compiled = tw.jit(function, backend=backend)
    for arguments in calls():
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        got, wanted = outcome(compiled, ours), outcome(function, theirs)
        if not isinstance(wanted, Exception):
            assert_same((got, ours), (wanted, theirs))
            assert [got is x for x in ours] == [wanted is x for x in theirs]
        elif isinstance(got, tw.TensorweldError):
            assert isinstance(got, type(wanted))
        else:
            assert (type(got), vars(got)) == (type(wanted), vars(wanted))
            assert got.args == wanted.args or isinstance(got, NameError | TypeError)
    assert len(graphs) == 1
    return graphs[0].graph


def cases(text):
    return [pytest.param(each, id=each.split("\n")[0][2:]) for each in text.strip().split("\n\n")]


BRANCHES = """
# if, elif and else
if x[0] > 0: z = x + 1
elif y[0] > 0: z = x * y
else: z = y
return z

# writes in one arm
if x[0] > 0: x[1] = 5
else: y += 1

# and, or and not give their operands
return x[0] > 0 and y[0], k[0] or 2.5, not k[0], not not x[1] > 0, x[0] > 0 and y[0] > 0 or k[1] > 3

# the right of and is not evaluated
return k[0] != 0 and 10 // int(k[0]) > 1, k[0] > 20 and x[k[0] + 20] > 0

# chained comparisons
return 0 < x[0] < y[1] < 2, 1 if -1 <= x[1] <= 1 else 2.0

# conditional expressions inside calls
return np.maximum(x if x[0] > 0 else y, 0).clip(0 if k[0] else 0.5, 1.0).sum(axis=0 if True else 1)

# returns in a function that is called
return sign(x[0]) + sign(y[0]) * 2, sign(k[0])

# early returns of tuples
if k[0] == 0: return 0, x * 2
if x[0] < 0: return k[1], y + 1
return 1.5, x - y

# None or a number
if x[0] > 0: return k[1]

# tests of identity and membership
v = k[1] if k[0] else None
flag = bool(x[0] > 0)
return v is None, v is not None and v + 1, v == None, flag is True, k[0] in (0, 8), k[0] not in range(1, 9, 4), 7 in k

# unbound on one path
if x[0] > 0: z = 3
return z

# unbound but not read
if k[0]: z = x[0]
return z if k[0] else y[0]

# deleted on one path
z = 1
if k[0]: del z
return z

# assert
assert k[0] > 0, "no steps"
assert x[0] > 0 or y[0] > 0
return x.sum()

# the user's own exception
return root(x[0]) + root(abs(y[0]))

# an index that is wrong only if it is reached
return x[99] if k[0] == 0 else x[0]

# an error that the function handles
try:
    if x[0] < 0: raise KeyError("low")
    z = 1.0
except KeyError:
    z = y[0]
finally:
    x[1] = 2
return z

# inside with
with np.errstate(all="ignore"):
    if k[0] == 0: raise ValueError("none")
    z = x[0] if x[0] > 0 else y[0]
return z

# attributes, items and cells
box, items, n = Box(a=0, b=x), [1.0, 2.0], 0
def bump():
    nonlocal n
    n += 1
if x[0] > 0:
    box.a, items[1] = k[1], y[0]
    bump()
return box.a, items, n

# a break in an unrolled loop
total = 0
for weight in [1, 2.5, 3]:
    if x[0] * weight < -1: break
    if y[0] > 0: continue
    total += weight
else:
    total = -total
return total, weight

# objects that an unrolled loop may not get to
boxes = [Box(n=0) for _ in range(3)]
for box, v in zip(boxes, x):
    if v < 0: break
    box.n += 1
return [box.n for box in boxes]

# a number of two types in calls that write
v, n, z = x[0] if k[0] else 2, k[1] * 0 + 1 if k[0] else 1, np.zeros((2, 3), np.float32)
np.add.at(y, k, v)
x.fill(v)
z[:n] = 3
return z, round(v, 1), v.real, np.array([v, 0.5])

# branches in a comprehension
return [v if v > 0 else 0 for v in x[:3]], {j: sign(y[j]) for j in range(2)}

# min and max give one of their operands
return max(0, x[0]), min(k[0], 2.5, 4), max(x[0], 0.0) * np.float32(2)

# an argument or a new array
if x[0] > 0: return x
return y if k[0] == 8 else y + 1

# tests of type
v = x[0] if k[0] else 0
return isinstance(v, int), isinstance(v, (int, float)), isinstance(v, str)

# unlike values that are used up before the end
if k[0]: name, z = "long", x
else: name, z = "short", x[:3]
y[0] = len(name) * z.sum()

# a loop whose first step fails
for i in range(k[0]): raise OverflowError("a step")

# a view that is chosen
a = x.reshape(3, 4)
row = a[0] if k[0] else a[2]
row[1:] = 7
return row.sum()

# an argument that may be replaced, and is then written to
if x[0] > 0: x = x / 2
x[1] = 9
x *= 2
return x.sum()

# one of two arguments is written to
z = x if k[0] else y
z[0] = 3
x[1] = 4
return z.sum()

# arrays that may be exchanged
if x[0] > y[0]: x, y = y, x
x -= 1
return x[0] * y[1]
"""

LOOPS = """
# a total that starts as an int
s = 0
for v in x: s += v
return s, v

# a total that may stay an int
s = 0
for i in range(k[0]): s += x[i] * x[i]
return s, s / 2, s * s, type(x) is np.ndarray

# a total of float32
s, z = 0.0, x.astype(np.float32)
for v in z:
    if v > 0: s += v
return s

# the best so far
best, at = math.inf, -1
for i, v in enumerate(x):
    if 0 < v < best: best, at = v, i
return best, at

# None until something is found
found = None
for i in range(len(x)):
    if x[i] > 0 and (found is None or x[i] > x[found]): found = i
return found

# Python floats that become NumPy's
a = b = 0.0
n = 0
while a * a + b * b < 4 and n < 20:
    a, b = a * a - b * b + x[0], 2 * a * b + y[0]
    n += 1
return a, b, n

# steps and reversal
s = 0
for i in range(11, 0, -1): s = s * 2 % 1001 + k[i]
for i in range(1, 100, 7): s += i
for j in range(k[1], -3, -2): s -= j
for m in range(0, 30, k[1] + 1): s += m
for i in reversed(range(k[0])): s = s * 2 + i
for v in reversed(x): s = s / 2 + v
return s, j, m

# zip and enumerate
for i, (a, b, n) in enumerate(zip(x, y[1:], range(5, 99)), 1): x[i] = a + b * n

# rows are views
for row in np.lib.stride_tricks.as_strided(x, (11, 2), (8, 8)): row[1] += row[0]

# the loop's variable may be unbound
for i in range(k[0]): pass
return i

# the loop's variable keeps its old value
i = -1.5
for i in range(k[0]): x[i] = i
return i

# break, continue and else
n = 0
for i in range(12):
    if x[i] < 0: continue
    if x[i] > 1: break
    n += 1
else:
    n = -n
return n, i

# while with continue and else
i, s = 0, 0.0
while i < k[0]:
    i += 1
    if x[i] < 0: continue
    s += x[i]
    if s > 1.5: break
else:
    s = -1.0
return i, s

# a return from two loops
for i in range(12):
    for j in range(i):
        if x[i] * y[j] > 1: return i, j
return -1, -1

# a loop that always leaves in its first step
for i in range(k[0]):
    for j in range(k[1]): x[j] += 1
    break
for i in range(k[0], 3): return i

# while True
n = int(k[1]) + 1
steps = 0
while True:
    if n == 1: return steps
    n = n // 2 if n % 2 == 0 else 3 * n + 1
    steps += 1

# insertion sort
for i in range(1, len(x)):
    value, j = x[i], i - 1
    while j >= 0 and x[j] > value:
        x[j + 1] = x[j]
        j -= 1
    x[j + 1] = value

# errors in a loop
for i in range(12):
    assert k[i] != 11 or i > 3, "too soon"
    y[i] = root(x[i] + 1)

# in place against rebinding
a, b = x, y
for _ in range(10):
    a += 1
    b = b + 1
return a is x, b

# arguments that are exchanged
for i in range(k[0] + 10):
    y[1:-1] = (x[2:] + x[:-2]) / 2
    x, y = y, x
return x

# three arrays in rotation
a, b, c = x.copy(), y.copy(), np.zeros(12)
for i in range(k[0]):
    c[:] = 2 * b - a
    a, b, c = b, c, a
b[0] = 1
return a, b, c

# an exchange inside another loop
a, b = x.copy(), np.zeros(12)
for _ in range(9):
    for _ in range(k[1]):
        b[:] = a[::-1] / 2 + 1
        a, b = b, a
    a[0] += 1
return a

# an argument that is written to and then let go
for _ in range(20):
    x[0] = 1
    x = x * 0.5
return x

# a name that becomes another array's
new = np.empty(12)
for _ in range(20):
    new[:] = x[::-1] * 0.5
    new[0] = x[-1]
    x = new
return x

# two names for one array at the start
r = x.copy()
p = r
for _ in range(20):
    r -= 0.1 * p
    p = r + 0.5 * p
return p, r

# a view that is held across steps
a = np.outer(x, y)
last = a[0]
for i in range(1, 12):
    a[i] += last
    last[0] = i
    last = a[i]
last[1] = 0
return a

# a number that becomes an array
total, last = 0, None
for i in range(12):
    if last is not None: total = total + last
    last = x * i
return total

# tuples, attributes and cells
state, box, scale = (0, x), Box(t=0.0), 1.0
scaled = lambda v: v * scale
for i in range(12):
    state = state[0] + 1, scaled(state[1])
    box.t += y[i]
    scale = y[i]
return state, box.t

# a comprehension that reads the counter
for i in range(12):
    x[i] = np.array([y[i] * j for j in range(3)]).sum()

# a hash that outgrows 64 bits between masks
h = 1
for v in k:
    h = h * 1000003 + int(v)
return h & 0xFFFFFFFF

# slices that grow
for i in range(12):
    x[i] = y[i] - x[:i] @ y[:i]

# the function's own and tw's
for i in range(10):
    x[i] = tw.fori_loop(0, i, lambda j, s: s + (y[j] if y[j] > 0 else 0.0), 0.0)

# generator expressions that are reduced
return sum(v * v for v in x if v > 0), any(x[i] > y[i] + 2 for i in range(k[0])), all(v > 0 for v in x), max(abs(v) for v in y), sum((sum(x[j] for j in range(i)) for i in range(12)), 0.5)

# the best by a key, and a size with a bound
s = 0
for n in k: s += np.ones(min(n, 4))[:n].sum()
return s, max(range(12), key=lambda i: x[i]), isinstance(zip(x), zip), type(range(k[0])) is range

# counting, and products of ranges
for n in itertools.count(1):
    if n * n > k[1] * 10: break
for i, j in itertools.product(range(3), range(1, 5)): x[i * 4 + j - 1] += i - j
for i, j in np.ndindex(4, 3): y[i * 3 + j] *= j
return n
"""

UNROLLED = """
# appending
found = []
for i in range(12):
    x[i] += 1
    found.append(x[i] * i)
return found

# indexing a list
weights, s = list(range(20)), 0
for i in range(12): s += weights[i] * x[i]
return s

# shapes that change
z = x
for _ in range(10): z = z[1:] + z[:-1]
while len(x) > 1: x = x[: len(x) // 2] * 2
return z, x

# a key that is made from the counter
table = {f"w{i}": i * i for i in range(12)}
for i in range(12):
    if x[i] > 0: y[i] = table[f"w{i}"]

# a last slice that is short
s, j = 0, 0
for i in range(12): s += x[i : i + 5].mean()
while j < 12:
    s += y[j : j + 5].sum()
    j += 5
return s

# ints that do what no int64 can, beside arrays
n = m = 1
for i in range(30):
    n *= 7
    x += n % 5
for i in range(12): y += 2**-i
for i in range(30): m, y = m * 7, y + 1
return m % 11

# errors that follow from the counter, and are handled
s = 0
for i in range(20):
    try: s += 1 / (i - 3) * x[i]
    except ZeroDivisionError: s += 100
    except IndexError: break
return s

# big ints
n = 1
for i in range(1, 30): n *= i
m = 1
while m < 10**30: m *= 7
return x * (n % 97) + m % 5

# a constant that Python needs afterwards
for i in range(10): x += i
return [1, 2, 3][i % 3] * x

# a table that Python fills and reads
table, names = np.zeros(12, int), {}
for i in range(12):
    table[i] = i * i
    names[str(table[i])] = i
return x[names["16"]]

# an iterator that is shared
items = enumerate(x)
next(items)
for i, v in items:
    if i == 3: break
return next(items)
"""


@pytest.mark.parametrize("text", cases(BRANCHES))
def test_a_branch_means_what_it_does_in_python(text, monkeypatch):
    compare(text, monkeypatch)


@pytest.mark.parametrize("text", cases(LOOPS))
def test_a_loop_is_compiled_and_means_what_it_does_in_python(text, monkeypatch):
    backend = "cpu" if "[:i]" in text or "[:n]" in text else "reference"
    assert any(isinstance(node.op, ops.While) for node in compare(text, monkeypatch, backend).all_nodes())


@pytest.mark.parametrize("text", cases(UNROLLED))
def test_a_loop_that_needs_python_is_unrolled(text, monkeypatch):
    compare(text, monkeypatch)


REFUSED = [
    ("found = []\nfor v in x:\n if v > 0: found.append(v)", "changes an object of type list", 4),
    ("return x if k[0] else x[1:]", r"an array of f64\[12\] on one path and an array of f64\[11\]", 2),
    ("s = 'a'\nif k[0]: s = 'b'\nreturn s", "the result is an object of type str", 3),
    ("s = 0\nfor i in range(k[0]): s = s + x\nreturn s", "`s` is .* on one path", 3),
    ("while x[0] > 0: x = x[1:]", "`x` is an array", 2),
    ("for i in range(k[0]): x[0] += [1, 2, 3][i]", "a list's index", 2),
    ("s = x[0] if k[0] else 0\nreturn type(s)", "int or np.float64", 3),
    ("s = x[0] if k[0] else 0\nreturn k * s", "depends on the path", 3),
    ("with np.errstate(all='ignore'):\n if k[0]: return 1\n x[0] = 2", "leaves a `with`", 2),
    ("try: return root(x[0])\nexcept Negative: return 0.0", "cannot catch", None),
    ("for v in x:\n try: math.sqrt(v)\n except (KeyError, ValueError): pass", "cannot catch", 3),
    ("try: return x[k[0]]\nexcept KeyError: pass\nexcept: return 0.0", "cannot catch", 2),
    ("with contextlib.suppress(ZeroDivisionError): return 1 / float(x[0])", "cannot catch", 2),
    ("z = x if k[0] else y\nreturn z[1:] if k[1] else y[1:]", "a part of an array", None),
    ("z = x if k[0] else y\nreturn z is x", "the same one", 3),
    ("global count\nif k[0]: count = 1", "changes `count`", 3),
]


@pytest.mark.parametrize(("text", "words", "line"), REFUSED)
def test_what_cannot_be_exact_is_refused_at_its_line(text, words, line):
    with pytest.raises(UnsupportedError, match=words) as caught:
        tw.jit(defined(text))(*calls()[0])
    assert caught.value.fix
    assert line is None or caught.value.where.line == line


LONG = """
# a window that is cut short at the end
for i in range(len(x)): y[i] = np.median(x[i : i + 4])

# windows that are cut short at both ends, going backwards
for i in reversed(range(len(x))): y[i] = np.sort(x[i - 3 : i + 2]).sum()

# a last chunk that is short
for i in range(0, len(x), 7): y[i : i + 7] = np.sort(x[i : i + 7])

# a window that broadcasts, in a loop that may be left
for i in range(len(x)):
    if x[i] > 2.5: break
    if x[i] > -1: y[i] = (x[i : i + 2] * k).sum()
else: y[0] = 7
return i

# a handler for an error that follows from the counter
s = 0
for i in range(len(x)):
    try: s += 1 / (i - 3)
    except ZeroDivisionError: s += 100
return s

# a handler for another error
for v in x:
    try: y[0] += math.sqrt(abs(v)) + x[k[0]]
    except (KeyError, np.linalg.LinAlgError): y[0] = 0
    finally: y[1] += 1

# an error on every path
if x[0] > 0: raise KeyError("first")
raise ValueError(f"{x[0]} is last")

# a loop that only errors end
i = 0
while i < len(x) - 1:
    i += 1
    if x[i] < 0: continue
    if x[i] > 3: raise KeyError("large")
raise ValueError("none is large")

# a part of one argument or of another
return x[1:] if x[0] > 0 else y[::-1][1:]

# an argument or a view of all of it
z = x[:]
for i in range(len(x)): x, z = z, x
return z

# the best row, if there is one
best = np.array([0.0, 0.0])
for row in x[:20].reshape(10, 2):
    if row[0] > best[0]: best = row
return best
"""


@pytest.mark.parametrize("text", cases(LONG))
def test_errors_and_views_are_pythons_at_every_length(text):
    function = defined(text)
    compiled = tw.jit(function, backend="cpu" if "i + " in text else "reference")
    for x in abs(floats(1100)), -abs(floats(30)), floats(45):
        ours, theirs = ((x.copy(), x + 1, np.array([5, 3])) for _ in range(2))
        got, wanted = outcome(compiled, ours), outcome(function, theirs)
        if isinstance(wanted, Exception):
            assert (type(got), got.args) == (type(wanted), wanted.args)
        else:
            assert_same((got, ours), (wanted, theirs))
            assert [got is a for a in ours] == [wanted is a for a in theirs]
            assert [np.shares_memory(got, a) for a in ours] == [np.shares_memory(wanted, a) for a in theirs]


def test_the_graph_does_not_grow_with_the_trip_count():
    def relax(u, steps):
        for _ in range(steps):
            t = 0
            while t < steps:
                for i in range(1, len(u)):
                    u[i] = (u[i] + u[i - 1]) / 2
                t += 1

    small, large = (str(tw.jit(relax).lower(floats(n), n)) for n in (20, 20_000))
    assert len(small.splitlines()) == len(large.splitlines())


def test_one_program_serves_every_length():
    @tw.jit
    def peaks(x):
        n = 0
        for i, v in enumerate(x[1:-1], 1):
            if x[i - 1] < v > x[i + 1]:
                n += 1
        return n

    for size in 20, 30, 41, 57, 13:
        assert_same(peaks(floats(size)), peaks.__wrapped__(floats(size)))
    assert peaks.compilations == 2


def test_a_failed_attempt_repeats_no_side_effect():
    log, state = [], types.SimpleNamespace(count=0)

    def logged(x):
        for i in range(10):
            state.count += 1
            log.append(i)
            x = x + state.count
        return x

    with pytest.warns(RuntimeWarning, match="every call"):
        compiled = tw.jit(logged, backend="reference")
        results = [compiled(np.zeros(1))[0] for _ in range(2)]
    assert (results, log, state.count) == ([55, 155], [*range(10)] * 2, 20)


def test_a_loop_that_unrolls_too_far_says_why(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPS", 100)
    with pytest.raises(LimitError, match=r"because .* a list's index"):
        tw.jit(defined("for i in range(999): x = x + [1, 2][i % 2]"))(*calls()[0])


def test_recursion_on_the_data_is_refused():
    def gcd(a, b):
        return a if b == 0 else gcd(b, a % b)

    with pytest.raises(LimitError, match="calls itself"):
        tw.jit(lambda k: gcd(k[0], k[1]))(np.array([48, 18]))


def test_an_argument_that_is_changed_through_another_name_is_followed():
    box = types.SimpleNamespace(total=np.float64(0))

    def add(x, same_box):
        for v in x:
            note(v)

    def note(v):
        box.total += v

    tw.jit(add, backend="reference")(np.arange(20.0), box)
    assert box.total == 190


def test_prange_is_range():
    prange = type("prange", (), {"__module__": "numba.misc.special", "__new__": lambda _, *x: range(*x)})

    def total(x, n):
        s = 0.0
        for i in prange(n[0]):
            s += x[i]
        return s

    assert tw.jit(total)(np.arange(20.0), np.array([10])) == 45
