"""Draws nests of scalar loops, some with independent steps and some nearly so, and checks them against Python.

    python tests/fuzz/loops.py FIRST_SEED COUNT

Every number stays a small integer, so a sum is exact in any order. Each program runs at several sizes, of which
the later ones are symbolic.
"""

import random
import sys
import traceback
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np

import tensorweld as tw
from tensorweld.backends.cpu import sharing
from tensorweld.backends.cpu.kernels import program
from tensorweld.passes.raising import forms

MARGIN = 3  # The arrays are this much longer than the loops.
RANKS = {"a": 2, "b": 2, "x": 1, "u": 2, "v": 1, "w": 2}
FORMS = "whole", "in_blocks", "expanded", "in_parts"
READ_ONLY, WRITTEN = "abx", "uvw"


class Source:
    """The text of `nest(a, b, x, p, u, v, w)`. `p` holds indices, of which some may be out of range."""

    def __init__(self, seed):
        self.chance, self.names = random.Random(seed), 0
        self.depth = self.chance.choice((1, 2, 2, 2, 3, 3))
        self.plain = self.chance.choice((1, 1, 10))  # How much likelier whole ranges and bare counters are.
        self.lines = ["def nest(a, b, x, p, u, v, w):", f"    n = len(x) - {MARGIN}"]
        self.lines += ["    u, v, w = u.copy(), v.copy(), w.copy()"] * self.chance.randrange(2)
        self.pick(self.loop, 5, self.fold, 1)([], 1)
        self.text = "\n".join([*self.lines, "    return u, v, w", ""])

    def pick(self, *weighted):
        return self.chance.choices(weighted[::2], weighted[1::2])[0]

    def add(self, indent, line):
        self.lines.append("    " * indent + line)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def bounds(self, counters):
        i = self.chance.choice(counters or ["2"])
        rows = f"p[{i}] % 4, p[{i} + 1] % n"
        return self.pick(
            "0, n", 10 * self.plain, "1, n", 2, f"0, {i}", 2, f"{i} + 1, n", 2, f"0, {i} + 1", 1, rows, 1
        )

    def index(self, i):
        odd = f"{i} + 1", 1.5, f"{i} - 1", 1, f"n - {i}", 1, f"p[{i}]", 0.7, f"{i} // 2", 0.3, "1", 1
        return self.pick(i, 20 * self.plain, *odd)

    def element(self, array, counters):
        counters = counters or ["0"]
        chosen = self.chance.sample(counters * RANKS[array] if len(counters) < 2 else counters, RANKS[array])
        chosen = sorted(chosen, key=counters.index) if self.chance.random() < 0.7 else chosen
        return f"{array}[{', '.join(map(self.index, chosen))}]"

    def factor(self, counters):
        array = self.chance.choice(self.pick(READ_ONLY, 5 * self.plain, WRITTEN, 1))
        element = self.element(array, counters)
        return element if array in READ_ONLY else f"({element} % 5)"

    def term(self, counters):
        one, other = self.factor(counters), self.factor(counters)
        count = self.pick("z[1] + 1", 3, "z[1] + 6 // int(z[0] - 7)", 1)
        test, step = f"z[0] < 9 + {self.chance.choice(counters)} % 7", f"abs(z[0]) * 2 + 1, {count}"
        escape = f"repeat(lambda z: {test}, lambda z: ({step}), ({one}, x[0]))[1]"
        return self.pick(one, 2, f"{one} * {other}", 5, f"({one} - {other})", 2, counters[-1], 0.5, escape, 1)

    def loop(self, counters, indent):
        step, i, bounds = self.name("step"), self.name("i"), self.bounds(counters)
        self.add(indent, f"def {step}({i}):")
        self.block([*counters, i], indent + 1)
        self.add(indent, f"each({bounds}, {step})")

    def block(self, counters, indent):
        if len(counters) == self.depth or self.chance.random() < 0.3:
            for _ in range(self.pick(1, 3, 2, 1)):
                self.statement(counters, indent)
        if len(counters) < self.depth:
            self.pick(self.loop, 4, self.fold, 1)(counters, indent)

    def target(self, counters):
        return self.element(self.chance.choice(WRITTEN), counters)

    def fold(self, counters, indent):
        k = self.name("i")
        term = self.term([*counters, k])
        usual = f"s + {term}", 4, f"s - {term}", 1, f"np.maximum(s, {term})", 1, f"max(s, {term} + x[0])", 1
        step = self.pick(*usual, f"{term} - s", 1, f"(2 * s + {term}) % 11", 1, f"x[{k}] * {term}", 0.5)
        total = f"fold({self.bounds(counters)}, lambda {k}, s: {step}, x[0])"
        self.add(indent, f"{self.target(counters)} {self.pick('=', 1, '+=', 1)} {total}")

    def statement(self, counters, indent):
        kind, target, i = (
            self.pick("=", 4, "+=", 6, "-=", 1, "if", 2, "row", 1),
            self.target(counters),
            counters[-1],
        )
        if kind == "if":
            branches = [self.name("branch") for _ in range(self.pick(1, 2, 2, 1))]
            for branch in branches:
                self.add(indent, f"def {branch}():")
                self.block(counters, indent + 1)
            test = self.pick(
                f"{i} != {counters[0]}", 1, f"{i} > 0", 1, f"{self.factor(counters)} > 1", 2, f"p[{i}] < n", 1
            )
            self.add(indent, f"when({test}, {', '.join(branches)})")
        elif kind == "row":
            part = self.pick(":", 1, "1:", 1, f":{i} + 1", 2, f"{i}:", 1)
            row = self.pick(f"{self.index(counters[0])}, {part}", 3, f"{part}, {self.index(i)}", 1)
            self.add(indent, f"{self.chance.choice('uw')}[{row}] += {self.factor(counters)} * a[{i}, {part}]")
        else:
            self.add(indent, f"{target} {kind} {self.term(counters)}")


def _plain_fold(start, stop, step, carry):
    for i in range(start, stop):
        carry = step(np.int64(i), carry)
    return carry


def _plain_while(test, step, carry):
    while test(carry):
        carry = step(carry)
    return carry


def _function(text, fold, repeat, cond):
    names = {"np": np, "fold": fold, "repeat": repeat}
    names["each"] = lambda start, stop, step: fold(start, stop, lambda i, _: step(i), None)
    names["when"] = lambda test, yes, no=lambda: None: cond(test, yes, no)
    exec(compile(text, "<nest>", "exec"), names)
    return names["nest"]


def _arguments(chance, n, dtype):
    a, b, x, u, v, w = (chance.integers(0, 4, (n + MARGIN,) * rank).astype(dtype) for rank in RANKS.values())
    p = chance.integers(-1, n, n + MARGIN)
    p[chance.integers(0, n + 1, 2)] += 1000 * (chance.random() < 0.3)
    return a, b, x, p, u, v, w


def _outcome(function, arguments):
    """The results, or the line that failed."""
    try:
        return function(*(x.copy() for x in arguments))
    except (IndexError, ZeroDivisionError) as error:
        if isinstance(error, tw.TensorweldError):
            return error.where.line
        return [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<nest>"
        ][-1]


def check(seed, counts):
    source, chance = Source(seed), np.random.default_rng(seed)
    plain = _function(source.text, _plain_fold, _plain_while, lambda test, yes, no: yes() if test else no())
    compiled = tw.jit(
        _function(source.text, tw.fori_loop, tw.while_loop, tw.cond), threads=3, exact=seed % 5 == 0
    )
    dtype, largest = chance.choice([np.float64, np.float64, np.int64]), {1: 150, 2: 50, 3: 21}[source.depth]
    for n in [*chance.integers(16, largest, 1 + seed % 2 * 2).tolist(), *[2] * (seed % 4 == 1)]:
        arguments = _arguments(chance, n, dtype)
        expected, actual = _outcome(plain, arguments), _outcome(compiled, arguments)
        counts["failed"] += isinstance(expected, int)
        np.testing.assert_equal(actual, expected, err_msg=f"seed {seed}, n = {n}:\n{source.text}")


def campaign(seeds):
    """Lowers the thresholds of profit, and counts what fires."""
    counts = Counter()

    def counted(owner, name):
        function = getattr(owner, name)

        def counting(*arguments, **named):
            result = function(*arguments, **named)
            counts[name] += result is not None
            return result

        return mock.patch.object(owner, name, counting)

    counters = [counted(forms.Independent, name) for name in FORMS]
    thresholds = (
        (sharing, "LEAST_SHARED"),
        (program, "LEAST_SHARED"),
        (forms, "_LEAST_STEPS"),
        (forms, "_GATHER"),
    )
    with ExitStack() as patches:
        for patch in *counters, counted(program, "give_own_memory"), counted(forms, "sum_of_products"):
            patches.enter_context(patch)
        for owner, name in thresholds:
            patches.enter_context(mock.patch.object(owner, name, 1))
        for seed in seeds:
            with mock.patch.multiple(
                forms,
                _LONG=8 if seed % 3 else 1 << 20,
                _PARTS=3,
                _GROWTH=2 * (seed % 7 > 1),
                _SPARE_ELEMENTS=(seed % 7 > 0) * 200,
            ):
                check(seed, counts)
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(campaign(range(first, first + count)))
