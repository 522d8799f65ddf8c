"""Draws the text of a small Python function with loops, branches, views and writes.

The function is `f(a, b, m, x, p, k, rng)`. The vectors `a`, `b`, `x` and `p` and the square matrix `m` share one
length. `x` and `p` are only read, and `p` holds indices. `k` is an int, and `rng` is a `Generator`.

Every loop ends. Nearly all numbers are small integers, so that a sum is exact in any order.
"""

import random
from contextlib import contextmanager

_DEEPEST_LOOP, _DEEPEST_BLOCK = 2, 4
_FIRSTS = "0", "0", "1", "0.0", "0.0", "2.0", "x[0]", "p[1]", "k", "False", "np.float32(1)"
_HELPERS = {
    "clamp": """
def clamp(v, top):
    if v > top:
        return top
    elif v < 0:
        return 0
    return v
""",
    "find": """
def find(v, wanted):
    for i, e in enumerate(v):
        if e == wanted:
            return i
    return -1
""",
    "halve": """
def halve(v):
    steps = 0
    while v > 1 and steps < 9:
        v //= 2
        steps += 1
    return steps, v
""",
    "bump": """
def bump(v, i, by=1):
    if i >= len(v):
        return
    v[i] += by
""",
}


class Source:
    def __init__(self, seed):
        self._chance, self._names = random.Random(seed), 0
        self._lines, self._depth = ["def f(a, b, m, x, p, k, rng):"], 1
        self._loops, self._counters, self._items = 0, [], []
        self._numbers, self._vectors = [], ["a", "b"]
        self._returns_early = False
        # A function that had every feature would nearly always fail early, or be refused.
        self._risk = self._pick(0, 3, 1, 1)  # Of an error.
        self._aliasing = self._pick(0, 3, 1, 1)
        self._drawing = self._pick(0, 6, 1, 1)
        self._function()
        body = "\n".join(self._lines)
        self.text = "".join(text for name, text in _HELPERS.items() if f"{name}(" in body) + body + "\n"

    def _pick(self, *weighted):
        """Takes choices and their weights in turn. A choice that is a function is called."""
        choice = self._chance.choices(weighted[::2], weighted[1::2])[0]
        return choice() if callable(choice) else choice

    def _any(self, *choices):
        return self._pick(*(x for choice in choices for x in (choice, 1)))

    def _name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def _add(self, line):
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def _under(self, header):
        """The names that are bound inside usually go out of use, since they may be unbound."""
        self._add(header)
        self._depth += 1
        scope = self._numbers, self._vectors, self._counters, self._items
        before = list(map(len, scope))
        yield
        self._depth -= 1
        if self._chance.random() > 0.2 * self._risk:
            for names, count in zip(scope, before, strict=True):
                del names[count:]

    def _function(self):
        self._add("n = len(x)")
        for _ in range(self._any(1, 2, 2)):
            self._bind(self._numbers, "s", self._any(*_FIRSTS))
        if self._chance.random() < 0.4:
            self._new_vector()
        for _ in range(self._pick(1, 7, 2, 1)):
            self._pick(None, 4, self._statement, 1)
            self._pick(self._for, 6, self._while, 1.5, self._kernel, 3, self._if, 1)
        self._pick(None, 3, self._statement, 1)
        results = self._numbers + self._vectors[2:] + self._counters
        if self._returns_early:  # Results that differ in structure from path to path are refused.
            results = [self._variable(), f"{self._variable()} + {self._vectors[-1]}.sum()"]
        self._add(self._pick(f"return {', '.join(results)}", 10, "raise NameError", self._risk))

    def _bind(self, names, prefix, value):
        names.append(self._name(prefix))
        self._add(f"{names[-1]} = {value}")

    # Expressions.

    def _counter(self):
        """In range for every vector."""
        return (
            self._any(*self._counters, *self._counters[-1:]) if self._counters else self._any("0", "2", "k")
        )

    def _index(self):
        i = self._counter()
        safe = f"{i} - 1", f"-{i}", f"n - 1 - {i}", f"{i} // 2", f"p[{i}]", f"({i} + k) % n", "-1", "0", "k"
        risky = f"{i} + 1", f"2 * {i}", f"-2 - {i}", f"p[{i}] + k", f"int({self._variable()})"
        return self._pick(i, 10, self._any(*safe), 6, self._any(*risky), self._risk)

    def _vector(self):
        return self._any(*self._vectors)

    def _variable(self):
        return self._any(*self._numbers)

    def _element(self):
        return self._pick(f"{self._vector()}[{self._index()}]", 3, f"m[{self._index()}, {self._index()}]", 1)

    def _span(self):
        i, j = self._counter(), self._counter()
        odd = (
            f"{j}:{i}",
            f"{i}::2",
            f"{i}::-1",
            f"-{i}:",
            f"{i}:{i} + 2",
            f"{i} - 1:{i} + 1",
            "k:",
            ":",
            "1:-1",
        )
        return self._any(f":{i}", f":{i} + 1", f"{i}:", f"{i} + 1:", self._any(*odd))

    def _slice(self, span):
        i = self._counter()
        return self._any(
            f"{self._vector()}[{span}]", f"x[{span}]", self._any(f"m[{i}, {span}]", f"m[{span}, {i}]")
        )

    def _reduction(self):
        span = self._span()
        one = self._slice(span)
        usual = f"{one}.sum()", f"{one} @ x[{span}]", f"len({one})", f"({one} > 2).sum()"
        risky, i = self._any(f"{one}.max()", f"np.argmin({one})"), self._counter()
        window = self._slice(self._any(f"{i}:{i} + 3", f"{i} - 1:{i} + 1"))  # It may be cut short.
        return self._pick(self._any(*usual), 4, risky, self._risk, f"np.sort({window})[:2].sum()", 0.4)

    def _draw(self):
        return self._any(
            "rng.integers(5)",
            "int(rng.random() * 8)",
            "np.random.randint(0, 4)",
            "(np.random.rand() < 0.5)",
            "np.floor(rng.normal())",
            "rng.integers(0, 3, 4).sum()",
            "rng.poisson(2.0)",
        )

    def _small(self):
        """Does not grow as the function runs."""
        i = self._index()
        return self._any(
            f"x[{i}]", f"x[{i}]", f"p[{i}]", self._counter(), self._any("1", "2", "3", "-1", "2.0")
        )

    def _atom(self):
        return self._pick(
            *(self._small, 4, self._element, 3, self._variable, 3, self._reduction, 0.7),
            *(self._any("n", *self._items), 3 if self._items else 0.3, self._draw, 2 * self._drawing),
        )

    def _number(self, depth=2):
        if self._chance.random() > 0.35 * depth:
            return self._atom()
        u, v = self._number(depth - 1), self._number(depth - 1)
        return self._pick(
            *(f"({u} + {v})", 4, f"({u} - {v})", 2, f"({u} * {self._small()})", 3),
            *(f"({u} % {self._any(2, 3, 7)})", 1, f"({u} // 2)", 0.5, f"({u} // {v})", 0.5 * self._risk),
            *(
                f"{self._any('min', 'max')}({u}, {v})",
                1.5,
                f"{self._any('abs', 'int', 'float', '-')}({u})",
                1.5,
            ),
            *(lambda: f"({u} if {self._test(0)} else {v})", 1.5, f"({u} {self._any('and', 'or')} {v})", 0.5),
            *(f"clamp({u}, {self._small()})", 0.5, f"halve({u})[{self._any(0, 1)}]", 0.2),
            *(f"find({self._vector()}, {u})", 0.2 * (self._loops < _DEEPEST_LOOP)),
        )

    def _bounded(self):
        return self._pick(f"{self._number()} % {self._any(5, 11)}", 2, self._small, 1, self._number, 1)

    def _test(self, depth=1):
        u, v = self._number(depth), self._any(self._atom, "0", "1", "2", "3")
        return self._pick(
            *(f"{u} {self._any('<', '<=', '>', '>', '>=', '==', '!=')} {v}", 8, u, 0.7),
            *(f"{self._counter()} % 3 == 1", 1, f"0 < {u} <= {self._atom()}", 1),
            *(lambda: f"({self._test(0)} {self._any('and', 'or')} {self._test(0)})", 3 * depth),
            *(lambda: f"not {self._test(0)}", depth),
            *(f"({self._counter()} + 1 < n and x[{self._counter()} + 1] > {v})", 0.5 * self._risk),
        )

    def _rare_test(self):
        rare = f"{self._element()} == {self._any(4, 5, 6)}", f"{self._variable()} > {self._any(9, 30, 100)}"
        return self._any(*rare, f"{self._counter()} > k + 5", self._test)

    # Statements.

    def _block(self):
        for _ in range(self._pick(1, 6, 2, 3, 3, 0.7)):
            self._statement()

    def _statement(self):
        may_nest = self._depth < _DEEPEST_BLOCK
        may_loop = may_nest and self._loops < _DEEPEST_LOOP
        self._pick(
            *(self._assign, 5, self._store, 5, self._store_slice, 1.2, self._alias, 3 * self._aliasing),
            *(self._if, 2.5 * may_nest, self._leave, 2 if self._loops else 0.5, self._fail, self._risk),
            *(self._for, 1.2 * may_loop, self._while, 0.4 * may_loop, self._try, self._risk * may_nest),
        )

    def _try(self):
        with self._under("try:"):
            self._any(self._assign, self._store, self._fail)
        with self._under(f"except {self._any('IndexError', 'KeyError', '(ZeroDivisionError, ValueError)')}:"):
            self._assign()

    def _assign(self):
        s, t = self._variable(), self._variable()
        self._pick(
            *(lambda: self._add(f"{s} {self._any('+=', '+=', '-=')} {self._bounded()}"), 5),
            *(lambda: self._add(f"{s} = {self._bounded()}"), 3),
            *(lambda: self._add(f"{s} = {self._any('min', 'max')}({s}, {self._number(1)})"), 1),
            *(lambda: self._add(f"{s}, {t} = {t}, {self._bounded()}"), 1),
            *(lambda: self._bind(self._numbers, "s", self._number()), 2),
        )

    def _store(self):
        one, other = self._element(), self._element()
        line = self._pick(
            *(f"{one} = {self._bounded()}", 5, f"{one} {self._any('+=', '-=')} {self._bounded()}", 4),
            *(f"{one}, {other} = {other}, {one}", 1, f"bump({self._vector()}, {self._counter()} + k)", 0.5),
        )
        self._add(line)

    def _store_slice(self):
        span, v, i = self._span(), self._vector(), self._counter()
        target = self._pick(f"{v}[{span}]", 3, f"m[{i}, {span}]", 1, f"m[{span}, {i}]", 1)
        line = self._pick(
            *(f"{target} {self._any('=', '+=')} {self._small()}", 2, f"{target} = {self._slice(span)}", 2),
            *(f"{target} += {self._slice(span)} % 3 * {self._small()}", 2, f"{v}[1:] = {v}[:-1]", 0.5),
            *(f"{target} = {self._slice(span)}[::-1]", 0.5, f"{v}[{v} > {self._small()}] -= 1", 0.5),
            *(f"{target} = {self._slice(self._span())}", 0.5 * self._risk, f"{v} += 1", 0.5),
        )
        self._add(line)

    def _new_vector(self):
        v, i = self._vector(), self._counter()
        fresh = "np.zeros(n)", f"np.zeros_like({v})", "np.ones(n, np.int64)", f"{v}.copy()", f"{v} + x"
        views = v, f"{v}[::-1]", f"m[{i}]", f"m[:, {i}]", f"m.T[{i}]", f"{v}[:]"
        self._bind(
            self._vectors, "v", self._pick(self._any(*fresh), 2, self._any(*views), 1 + 3 * self._aliasing)
        )

    def _alias(self):
        u, v = self._chance.sample(self._vectors, 2)
        lines = f"{u}, {v} = {v}, {u}", f"{u} = {v}", f"{u} = ({u} + {v}) % 7", f"{u} = {v}.copy()"
        either = (
            f"{u}{self._any('', '[::-1]')} if {self._test(0)} else {self._any(v, f'm[{self._counter()}]')}"
        )
        self._pick(
            *(lambda: self._add(self._any(lines[0], *lines)), 5, self._new_vector, 4),
            *(lambda: self._bind(self._vectors, "v", either), 1),
        )

    def _if(self):
        for header in (
            f"if {self._test()}:",
            *self._any((), (), ["else:"], [f"elif {self._test()}:", "else:"]),
        ):
            with self._under(header):
                self._block()

    def _leave(self):
        with self._under(f"if {self._rare_test()}:"):
            self._pick(None, 2, self._assign, 1, self._store, 1)
            result = self._pick(lambda: f"{self._number()}, {self._variable()}", 4, "None", 1)
            line = self._pick("break", 3 * self._loops, "continue", 2 * self._loops, "return", 1.5)
            self._returns_early |= line == "return"
            self._add(f"return {result}" if line == "return" else line)

    def _fail(self):
        if self._chance.random() < 0.5:
            self._add(f"assert not ({self._rare_test()})" + self._any("", ", 'no'"))
            return
        with self._under(f"if {self._rare_test()}:"):
            self._add(
                self._any(
                    "raise ValueError('bad')", "raise KeyError", f"raise RuntimeError(f'{{{self._atom()}}}')"
                )
            )

    def _range(self):
        j = self._counter()
        usual = "n", "n", "len(a)", "1, n", "n - 1", "n - 1, -1, -1"
        odd = "k, n", "0, n, 2", "n - 1, 0, -3", "k", "1, n, k + 1", "3", "p[0], p[1]"
        inner = j, f"{j} + 1, n", f"{j}, -1, -1", f"p[{j}]"
        return f"range({self._pick(self._any(*usual), 5, self._any(*odd), 2, self._any(*inner), 4 * self._loops)})"

    def _for(self):
        i, e, g = self._name("i"), self._name("e"), self._name("e")
        u, v = (
            self._pick("x", 2, "p", 1, self._vector, 3, lambda: self._slice(self._span()), 1) for _ in "uv"
        )
        header = self._pick(
            *(f"{i} in {self._range()}", 12, f"{i} in reversed({self._range()})", 1),
            *(f"{e} in {u}", 2, f"{e} in reversed({u})", 0.5, f"{i}, {e} in enumerate({u})", 2),
            *(f"{e}, {g} in zip({u}, {v})", 1, f"{i}, ({e}, {g}) in enumerate(zip({u}, {v}[1:]), 1)", 0.5),
            *(
                f"{i}, {e} in zip({self._range()}, {u})",
                0.5,
                f"{self._name('v')} in m",
                0.7,
                f"{i} in (0, 2)",
                0.3,
            ),
        )
        with self._under(f"for {header}:"):
            targets = header.partition(" in ")[0]
            self._counters += [i] * (i in targets)
            self._items += [x for x in (e, g) if x in targets]
            self._vectors += [targets] * targets.startswith("v")
            self._loop_body()
        self._else()

    def _while(self):
        i = self._name("i")
        self._add(f"{i} = 0")
        header = self._pick(f"{i} < n - 1", 1, f"{i} < n - 1 and {self._test()}", 2, "True", 1)
        with self._under(f"while {header}:"):
            self._add(f"{i} += 1")
            if header == "True":
                with self._under(f"if {i} >= n:"):
                    self._add("break")
            self._counters.append(i)
            self._loop_body()
        self._else()
        self._numbers += [i] * (self._depth == 1)

    def _loop_body(self):
        self._loops += 1
        self._block()
        self._loops -= 1

    def _else(self):
        if self._chance.random() < 0.15:
            with self._under("else:"):
                self._any(self._assign, self._store, self._leave)

    def _kernel(self):
        """A nest whose steps are independent or make a reduction, or one that just misses being so."""
        i, j, s, v = self._name("i"), self._name("i"), self._variable(), self._vector()
        with self._under(f"for {i} in range({self._any('n', '1, n', 'n - 1')}):"):
            self._counters.append(i)
            self._loops += 1
            near = self._pick(i, 4, self._index, 1)
            term = self._any(
                f"x[{i}]", f"x[{i}] * p[{near}]", f"{self._vector()}[{near}] % 5", f"m[{i}, {near}]"
            )
            if self._chance.random() < 0.4:
                self._pick(None, 1, lambda: self._add(f"{s} = {self._any(*_FIRSTS)}"), 2)
                with self._under(f"for {j} in {self._range()}:"):
                    self._counters.append(j)
                    self._step(s, self._any(f"m[{i}, {j}]", f"{v}[{i}]", f"{v}[{j}]"), f"{term} * x[{j}]")
                term = f"{s} % 11"
            self._step(s, f"{v}[{self._pick(i, 5, self._index, 1)}]", term)
            self._pick(None, 4, self._statement, 1)
            self._loops -= 1

    def _step(self, s, target, term):
        maps = f"{target} = {term}", f"{target} += {term}"
        folds = f"{s} += {term}", f"{s} -= {term}", f"{s} = max({s}, {term})", f"{s} += {term} > 1"
        misses = f"{s} = {term} - {s}", f"{s} = {term}", f"{s} += {term}; {target} = {s} % 7"
        line = self._pick(self._any(*maps), 3, self._any(*folds), 3, self._any(*misses), 1)
        best = (
            f"if {term} {self._any('>', '>=', '<')} {s}: {s} = {term}; {self._variable()} = {self._counter()}"
        )
        self._add(self._pick(line, 6, f"if {self._test(0)}: {line}", 2, best, 1))
