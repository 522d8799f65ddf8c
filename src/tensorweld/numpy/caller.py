"""Writes a Python function for each trace, which checks a call, runs the program and gives the results.

Walking the arguments and the outer state would cost more than most calls do. The lines go in a loop, which a
guard that fails leaves with `break`:

def attempt(*args, **kwargs):
    while True:
        if not (len(args) == 2): break
        ...
        if not (type(v1) is float): break
        results = run(v0, array(v1))
        return results[0]
    return miss(*args, **kwargs)

Code for symbolic sizes tests the shapes itself, and gives None if it is not for them.
"""

import copy
import itertools
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.errors import ArgumentError, BadValueError
from tensorweld.ir import ops
from tensorweld.ir.sizes import MOST
from tensorweld.ir.types import Array, Resident, Shape
from tensorweld.numpy import floating, purity, trees
from tensorweld.numpy.arguments import Role, role
from tensorweld.numpy.carries import cell_parts
from tensorweld.numpy.layout import memory_order
from tensorweld.numpy.outer import Form, Place, Source, fingerprint
from tensorweld.numpy.recording import Recording
from tensorweld.numpy.results import Output
from tensorweld.numpy.scalar_guards import same
from tensorweld.numpy.trace import Outside
from tensorweld.numpy.trees import ABSENT

_LONGEST_SPELT: Final = 8  # More plain values than this are compared by one call.
Run: TypeAlias = Callable[..., tuple[Array, ...]]
Accepts: TypeAlias = Callable[[Sequence[Shape]], bool]
MISS: Final = object()  # The call needs another trace.


def make_attempt(recording: Recording, run: Run, accepts: Accepts | None) -> types.FunctionType:
    """It takes the arguments of the user's function, and gives its result or MISS.

    `accepts` tells whether `run` is for some shapes, if it is for more than those of the recording.
    """
    writer = _Writer(recording, accepts)
    writer.match_call()
    writer.call(run)
    writer.give_results()
    body = "".join(f"        {line}\n" for line in writer.lines)
    text = f"def attempt(*args, **kwargs):\n    while True:\n{body}    return miss(*args, **kwargs)"
    scope: dict[str, Any] = writer.constants | {"miss": lambda *args, **kwargs: MISS}
    exec(compile(text, "<tw.jit>", "exec"), scope)
    attempt: types.FunctionType = scope.pop("attempt")
    return attempt


def with_fallback(attempt: types.FunctionType, miss: Callable[..., Any]) -> types.FunctionType:
    """The same, but it gives `miss(*args, **kwargs)` in place of MISS."""
    return types.FunctionType(attempt.__code__.replace(), attempt.__globals__ | {"miss": miss})


def _same_values(values: Iterable[Any], known: tuple[Any, ...]) -> bool:
    values = tuple(values)
    return len(values) == len(known) and (
        all(map(operator.is_, values, known)) or all(map(same, values, known))
    )


class Guards:
    """Writes the lines that decide whether a trace serves a call, and that find the call's arrays.

    Nothing of the user's is written into the text: it is all in `constants`.
    """

    def __init__(self, recording: Recording, is_sized: bool) -> None:
        pairs = zip(recording.inputs, recording.graph.parameter_types, strict=True)
        self._open = {leaf for leaf, type in pairs if is_sized and not type.is_static}
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"__name__": __name__}
        self.branches: dict[trees.Branch, str] = {}
        self._recording, self._samples = recording, recording.outer.leaves
        self._leaves: dict[int, str] = {}
        self._sources: dict[Source, str] = {}
        self._numbers = itertools.count()

    def name(self, value: object) -> str:
        name = f"c{next(self._numbers)}"
        self.constants[name] = value
        return name

    def let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def leaf(self, position: int) -> str:
        return self._leaves.get(position) or self.name(self._samples[position])

    def at(self, place: Place) -> str:
        """The object of this call that is in that place."""
        if isinstance(place, Source):
            return self._sources.get(place) or self.name(place.real)
        if isinstance(place, trees.Leaf):
            return self.leaf(place.position)
        return self.branches[place] if isinstance(place, trees.Branch) else self.name(place.value)

    def _need(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): break")

    def match_call(self) -> None:
        """A trace that has effects serves only the call that made it, which needs no guard on outer state."""
        recording = self._recording
        self._match_arguments()
        if recording.effect:
            return
        first = len(self.lines)
        self._need(floating.guard(self.name))
        for source in recording.outer.roots:
            if source not in self._sources:
                self._follow(source, self.name(source.real), is_known=True)
        for a, b, answer in recording.outer.identities.values():
            self._need(f"{self.at(a)} is {'' if answer else 'not '}{self.at(b)}")
        self._match_sharing()
        for condition in recording.guards.conditions(self.leaf, self.name):
            self._need(condition)
        self._leaves |= {leaf: step.name for leaf, step in recording.guards.inputs.items()}
        # A part may be missing. A guard may fail: tracing again raises that at the user's line.
        self.lines[first:] = ["try:", *(f"    {line}" for line in self.lines[first:])]
        self.lines.append(
            "except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError): break"
        )

    def _match_arguments(self) -> None:
        recording = self._recording
        keywords = f"len(kwargs) == {len(recording.named)}" if recording.named else "not kwargs"
        self._need(f"len(args) == {len(recording.positional)} and {keywords}")
        for at, tree in enumerate(recording.positional):
            self._match(tree, self.let(f"args[{at}]"))
        for key, tree in recording.named.items():
            self._need(f"{self.name(key)} in kwargs")
            self._match(tree, self.let(f"kwargs[{self.name(key)}]"))
        if len(recording.named) > 1:  # A function that takes `**named` sees their order.
            self._need(f"tuple(kwargs) == {self.name(tuple(recording.named))}")

    def _match_sharing(self) -> None:
        """Objects that were distinct must stay so, if the function assigns or writes to any."""
        mutable = [name for branch, name in self.branches.items() if trees.is_mutable(branch.kind)]
        mutable += [
            name for source, name in self._sources.items() if source.form is Form.PARTS and source.ends
        ]
        if self._recording.changes and len(mutable) > 1:
            self._need(f"len({{{', '.join(f'id({name})' for name in mutable)}}}) == {len(mutable)}")
        written = [self._recording.inputs[at] for _, at in self._recording.written]
        for leaf, (source, outside) in itertools.product(written, self._recording.outer.arrays):
            if (
                leaf != outside.leaf
                and source in self._sources
                and (leaf in self._open or source.real.shape == self._samples[leaf].shape)
            ):
                self._need(f"{self.leaf(leaf)} is not {self.at(source)}")

    def _match(self, tree: trees.Tree, x: str) -> None:
        if isinstance(tree, trees.Leaf):
            self._leaves[tree.position] = x
            self._need(self._leaf_test(self._samples[tree.position], x, tree.position in self._open))
        elif isinstance(tree, trees.Static):
            self._need(self._value_test(tree.value, x))
        elif tree in self.branches:
            self._need(f"{x} is {self.branches[tree]}")
        else:
            self.branches[tree] = x
            self._need(f"type({x}) is {self.name(tree.kind)}")
            parts = self._parts(tree.kind, tree.keys, tree.factory, x)
            for child, part in zip(tree.children, parts, strict=True):
                self._match(child, self.let(part))

    def _equals(self, x: str, value: Any) -> str:
        """Equal values may still differ, as 1 and True do in a frozenset, or range(0) and range(3, 3)."""
        test = f"type({x}) is {self.name(type(value))} and {x} == {self.name(value)}"
        return (
            test if type(value) in (int, str, bytes) else f"{test} and repr({x}) == {self.name(repr(value))}"
        )

    def _value_test(self, value: Any, x: str) -> str:
        return f"{x} is {self.name(value)} or {self._equals(x, value)}"

    def _leaf_test(self, sample: Any, x: str, is_open: bool = False) -> str:
        if type(sample) is int:
            limits = f"{-MOST} <= {x} < 0" if sample < 0 else f"0 <= {x} <= {MOST}"
            return f"type({x}) is int and {limits}" if is_open else self._value_test(sample, x)
        if role(sample) is not Role.ARRAY:
            return f"type({x}) is {self.name(type(sample))}"
        order = f"{'' if sample.flags.c_contiguous else 'not '}{x}.flags.c_contiguous"
        return f"{self._array_test(sample, x, is_open)} and {order}"

    def _array_test(self, sample: Any, x: str, is_open: bool = False) -> str:
        kind, dtype = self.name(type(sample)), self.name(sample.dtype)
        same_dtype = f"({x}.dtype is {dtype} or {x}.dtype == {dtype})"
        same_shape = "" if is_open else f"{x}.shape == {sample.shape} and "
        return f"type({x}) is {kind} and {same_shape}{same_dtype}"

    def _parts(self, kind: type, keys: trees.Keys, factory: Any, x: str) -> list[str]:
        """Checks that it has just these keys, and gives an expression for each part."""
        if issubclass(kind, list | tuple):
            self._need(f"len({x}) == {len(keys)}")
            return [f"{x}[{at}]" for at in keys]
        if not trees.is_mutable(kind):
            return [f"{x}.{key}" for key in keys]
        if kind is defaultdict:
            self._need(f"{x}.default_factory is {self.name(factory)}")
        x = self._mapping(kind, x)
        if all(type(key) is str for key in keys):
            self._need(f"tuple({x}) == {self.name(keys)}")
        else:
            self._need(f"{self.name(_same_values)}({x}, {self.name(keys)})")
        return [f"{x}[{self.name(key)}]" for key in keys]

    def _mapping(self, kind: type, x: str) -> str:
        if kind in (set, frozenset):
            return self.let(f"{self.name(trees.items)}({x})")
        return x if issubclass(kind, dict) else self.let(f"{self.name(trees.reader(kind))}({x})")

    def _follow(self, source: Source, expression: str, is_known: bool = False) -> None:
        """Guards an object outside the arguments, and the parts of it that were read."""
        if source in self._sources:
            self._need(f"{expression} is {self._sources[source]}")
            return
        if source.form is Form.FIXED and not is_known:
            self._need(f"{expression} is {(expression := self.name(source.real))}")
        self._sources[source] = x = self.let(expression)
        if source.form is Form.ARGUMENT and source.tree is not None:
            self._need(f"{x} is {self.at(source.tree)}")
        elif source.form is Form.LEAF and isinstance(source.tree, trees.Leaf):
            self._follow_leaf(source.real, source.tree.position, x)
        elif source.form is Form.PARTS and not source.parts and not source.ends:
            self._match_value(source.real, x)
        else:
            for key, part in self._read_parts(source, x):
                self._follow_part(source, key, part)
        if source in self._recording.outer.seen:
            self._need(f"{self.name(fingerprint)}({x}) == {self.name(self._recording.outer.seen[source])}")
        for each in source.implied:
            if each not in self._sources:
                self._follow(each, self.name(each.real), is_known=True)

    def _follow_leaf(self, real: Any, position: int, x: str) -> None:
        if not isinstance(real, np.ndarray):
            self._need(self._leaf_test(real, x))
        else:
            self._need(f"{self._array_test(real, x)} and {x}.strides == {real.strides}")
            if self._samples[position].strides != real.strides:
                x = self.let(f"{x}.transpose({memory_order(real)})")
        self._leaves[position] = x

    def _follow_part(self, source: Source, key: Any, part: str) -> None:
        if key in source.parts:
            self._follow(source.parts[key], part)
        else:
            self._match_value(source.before[key], part)

    def _match_value(self, value: Any, x: str) -> None:
        if purity.is_immutable(value) and not isinstance(value, types.CodeType | None):
            self._need(self._value_test(value, self.let(x)))
        else:
            self._need(f"{x} is {self.name(value)}")

    def _read_parts(self, source: Source, x: str) -> list[tuple[Any, str]]:
        """The key of each part that is still to be guarded, and an expression for it."""
        kind, keys = type(source.real), source.keys
        if source.form is Form.CALL:
            return [(key, f"{x}()") for key in keys]
        if source.form is Form.FIXED:
            if kind is types.CellType and not keys:
                self._need(f"not {self.name(cell_parts)}({x})")
            return [(key, f"{x}.{key}") for key in keys]
        if source.form is Form.PARTS:
            self._need(f"type({x}) is {self.name(kind)}")
        if source.is_whole and source.form is Form.NAMESPACE:
            self._need(f"len({x}) == {len(source.real)}")
        elif source.is_whole:
            return self._all_parts(source, x)
        x = x if source.form is Form.NAMESPACE or not keys else self._mapping(kind, x)
        for key in keys:
            if source.before.get(key, ABSENT) is ABSENT:
                self._need(f"{self.name(key)} not in {x}")
        return [(key, f"{x}[{self.name(key)}]") for key in keys if key in source.before]

    def _all_parts(self, source: Source, x: str) -> list[tuple[Any, str]]:
        kind, keys, values = type(source.real), tuple(source.before), tuple(source.before.values())
        factory = source.real.default_factory if kind is defaultdict else None
        if source.parts or len(keys) <= _LONGEST_SPELT or not issubclass(kind, list | tuple | dict | set):
            return list(zip(keys, self._parts(kind, keys, factory, x), strict=True))
        if issubclass(kind, dict):
            self._need(f"{self.name(_same_values)}({x}, {self.name(keys)})")
            x = f"{x}.values()"
        self._need(f"{self.name(_same_values)}({x}, {self.name(values)})")
        return []


class _Writer(Guards):
    def __init__(self, recording: Recording, accepts: Accepts | None) -> None:
        super().__init__(recording, accepts is not None)
        self._accepts = accepts
        self._outputs: dict[Output, str] = {}
        self._on_device = any(isinstance(self._samples[leaf], Resident) for leaf in recording.inputs)

    def call(self, run: Run) -> None:
        recording = self._recording
        names = [self.leaf(leaf) for leaf in recording.inputs]
        samples = [self._samples[leaf] for leaf in recording.inputs]
        passed = list(map(self._passed, names, samples))
        constant = {source: outside for source, outside in recording.outer.arrays if outside.is_constant}
        writes = _Writes(recording, constant)
        everything = f"({''.join(f'{x}, ' for x in [*names, *map(self.at, constant)])})"
        # The native call declines to write to a dense array that overlaps another. It cannot see the rest.
        is_strided = any(role(x) is Role.ARRAY and not x.flags.c_contiguous for x in samples)
        if recording.written and (is_strided or constant):
            if self._accepts:
                self._need(f"{self.name(self._accepts)}([{', '.join(f'{x}.shape' for x in passed)}])")
            self.lines.append(f"{self.name(writes.check)}({everything})")
        if script := recording.script:
            generators = f"({''.join(f'{self.leaf(slot.leaf)}, ' for slot in script.slots)})"
            run, passed = partial(script.run, run), [generators, *passed]
        self._run(f"results = {self.name(run)}({', '.join(passed)})", int in map(type, samples))
        if self._accepts or (script and script.called_back):
            self._need("results is not None")
        if recording.written:
            copied = " or ".join(f"results[{result}] is not {names[at]}" for result, at in recording.written)
            self.lines.append(f"if {copied}: {self.name(writes.copy_back)}({everything}, results)")

    def _run(self, line: str, has_ints: bool) -> None:
        """Where 64 bits are not enough, as for a factorial, Python can do it once the ints are built in."""
        recording = self._recording
        calls_out = any(isinstance(node.op, ops.CustomCall) for node in recording.graph.all_nodes())
        if has_ints and not recording.written and not calls_out:
            noting = f"{self.name(recording.outer.history)}.needs_ints = True"
            self.lines += [f"try: {line}", f"except OverflowError: {noting}; break"]
        else:
            self.lines.append(line)

    def _passed(self, x: str, sample: Any) -> str:
        if type(sample) is int:
            return f"{self.name(np.empty)}(({'-' * (sample < 0)}{x}, 0))"
        return x if role(sample) is Role.ARRAY else f"{self.name(np.array)}({x})"

    def give_results(self) -> None:
        result = self._build(self._recording.result)
        changes = [(branch, new, self._children(new)) for branch, new in self._recording.changes.items()]
        for branch, new, values in changes:
            self._refill(self.branches[branch], new, values)
        self.lines.append(f"return {result}")

    def _refill(self, x: str, tree: trees.Branch, values: str) -> None:
        keys = tuple(map(self._recording.outer.real, tree.keys))
        self.lines.append(f"{self.name(trees.refill)}({x}, {self.name(keys)}, {values})")

    def _children(self, tree: trees.Branch) -> str:
        return f"({''.join(f'{self._build(child)}, ' for child in tree.children)})"

    def _build(self, tree: trees.Tree) -> str:
        real = self._recording.outer.real
        if isinstance(tree, trees.Leaf):
            output = self._recording.outputs[tree.position]
            return self.at(output) if isinstance(output, Source) else self._output(output)
        if isinstance(tree, trees.Static):
            is_set = type(tree.value) in (set, frozenset)
            value = self.name(type(tree.value)(map(real, tree.value)) if is_set else real(tree.value))
            is_mutable = isinstance(tree.value, set | bytearray | np.ndarray)
            return f"{self.name(copy.copy)}({value})" if is_mutable else value
        if tree in self.branches:
            return self.branches[tree]
        kind = self.name(real(tree.kind))
        if tree.kind is tuple:
            return self._children(tree)
        if not trees.is_mutable(tree.kind):
            return f"{self.name(trees.assemble)}({kind}, {self._children(tree)})"
        x = self.branches[tree] = self.let(
            f"{self.name(trees.blank)}({kind}, {self.name(real(tree.factory))})"
        )
        self._refill(x, tree, self._children(tree))
        return x

    def _output(self, output: Output) -> str:
        x = self.leaf(output.position) if output.is_argument else f"results[{output.position}]"
        if output.choice:
            chosen = self.let(f"{self.name(_ints)}(results[{output.choice.position}])")
            for number, option in output.choice.options:
                x = f"({self._viewed(self.leaf(option.position), option)} if {chosen} == {number} else {x})"
            x = self.let(x)
        if not output.views:
            if self._on_device and not output.is_argument:
                return x  # Making a scalar of it would wait for the device.
            return x + {Role.SCALAR: "[()]", Role.PYTHON: ".item()"}.get(output.role, "")
        if output not in self._outputs:
            self._outputs[output] = self.let(self._viewed(x, output))
        return self._outputs[output]

    def _viewed(self, x: str, output: Output) -> str:
        for view, numbers in output.views:
            made = self.name(partial(_copied_view, view) if self._on_device else view)
            x = f"{made}({x})" if numbers is None else f"{made}({x}, *{self.name(_ints)}(results[{numbers}]))"
        return x


def _ints(vector: Any) -> Any:
    return np.asarray(vector).tolist()


def _copied_view(over: Callable[..., Array], x: Any, *numbers: int) -> object:
    """A device array has no views."""
    from tensorweld.backends.gpu.runtime.arrays import DeviceArray, beside

    return beside(x, over(np.asarray(x), *numbers)) if isinstance(x, DeviceArray) else over(x, *numbers)


class _Writes:
    """For written arguments that the compiled code could not use as they are."""

    def __init__(self, recording: Recording, others: Mapping[Source, Outside]) -> None:
        """`others` follow the inputs: they were read, but are constants in the program."""
        self._written, self._names = recording.written, [*recording.names, *(x.path for x in others)]
        outer = {x.leaf: x for source, x in recording.outer.arrays if source.form is Form.LEAF}
        arrays = [*map(outer.get, recording.inputs), *others.values()]
        self._reads = {at: x.reads for at, x in enumerate(arrays) if x and x.reads}
        for _, at in recording.written:
            self._reads.pop(at, None)
        last = recording.graph.nodes[-1] if recording.graph.nodes else None
        values = last.operands[1:] if last and isinstance(last.op, ops.Check) else recording.graph.results
        self._places = [getattr(values[result].node, "where", None) for result, _ in recording.written]

    def check(self, inputs: Sequence[Any]) -> None:
        for (_, at), where in zip(self._written, self._places, strict=True):
            x, name = inputs[at], self._names[at]
            if not x.flags.writeable:
                raise BadValueError(
                    f"the function writes to `{name}`, which is read-only", where=where, fix="pass a copy"
                )
            for other, y in enumerate(inputs):
                if other != at and _overlap(x, y) and any(_overlap(x, z) for z in self._used(other, y)):
                    problem = f"the function writes to `{name}`, which overlaps `{self._names[other]}`"
                    raise ArgumentError(problem, where=where, fix="pass a copy of one of them")

    def _used(self, at: int, x: Any) -> list[Any]:
        """A function may write to one part of a global through an argument, and read the rest by name."""
        is_known = at in self._reads and x.flags.c_contiguous
        return [layout.over(x) for layout in self._reads[at]] if is_known else [x]

    def copy_back(self, inputs: Sequence[Any], results: Sequence[Array]) -> None:
        self.check(inputs)
        for result, at in self._written:
            if results[result] is inputs[at]:
                continue
            if isinstance(inputs[at], Resident):
                problem = (
                    f"the function writes to `{self._names[at]}`, which this back end cannot do in place"
                )
                raise ArgumentError(
                    problem, fix="give tw.jit the array's back end, and pass no part of it twice"
                )
            inputs[at][...] = results[result]


def _overlap(x: object, y: object) -> bool:
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
        return x is y
    try:
        return bool(np.shares_memory(x, y, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
