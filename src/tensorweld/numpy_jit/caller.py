"""Writes a Python function for each trace, since walking the arguments would cost more than most calls.

def attempt(args, kwargs):
    if not (len(args) == 2): return MISS
    ...
    if not (type(v1) is float): return MISS
    results = run(v0, array(v1))
    return results[0]
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.errors import ArgumentError, BadValueError
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.arguments import Role, role
from tensorweld.frontends.numpy.recording import Output, Recording
from tensorweld.ir import ops
from tensorweld.ir.resident import Resident
from tensorweld.ir.types import Array

Attempt: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
MISS: Final = object()  # The call needs another trace.


def make_attempt(
    recording: Recording, leaves: Sequence[Any], run: Callable[..., tuple[Array, ...]]
) -> Attempt:
    writer = _Writer(recording, leaves)
    writer.match_call()
    writer.call(run)
    writer.give_results()
    text = "\n    ".join(["def attempt(args, kwargs):", *writer.lines])
    exec(compile(text, "<tw.jit>", "exec"), writer.constants)
    attempt: Attempt = writer.constants["attempt"]
    return attempt


class _Writer:
    """Nothing of the user's is written into the text: it is all in `constants`."""

    def __init__(self, recording: Recording, leaves: Sequence[Any]) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"__name__": __name__, "MISS": MISS}
        self._recording, self._samples = recording, leaves
        self._leaves = [""] * len(leaves)
        self._branches: dict[trees.Branch, str] = {}
        self._outputs: dict[Output, str] = {}
        self._numbers = itertools.count()
        self._on_device = any(isinstance(leaves[leaf], Resident) for leaf in recording.inputs)

    def _name(self, value: object) -> str:
        name = f"c{next(self._numbers)}"
        self.constants[name] = value
        return name

    def _let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _need(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISS")

    def match_call(self) -> None:
        recording = self._recording
        keywords = f"len(kwargs) == {len(recording.named)}" if recording.named else "not kwargs"
        self._need(f"len(args) == {len(recording.positional)} and {keywords}")
        for at, tree in enumerate(recording.positional):
            self._match(tree, self._let(f"args[{at}]"))
        for key, tree in recording.named.items():
            self._need(f"{self._name(key)} in kwargs")
            self._match(tree, self._let(f"kwargs[{self._name(key)}]"))
        if len(recording.named) > 1:  # A function that takes `**named` sees their order.
            self._need(f"tuple(kwargs) == {self._name(tuple(recording.named))}")
        mutable = [name for branch, name in self._branches.items() if trees.is_mutable(branch.kind)]
        if recording.changes and len(mutable) > 1:
            self._need(f"len({{{', '.join(f'id({name})' for name in mutable)}}}) == {len(mutable)}")
        if conditions := recording.tape.conditions(self._leaves, self._name):
            # Tracing again raises the error at the user's line.
            self.lines += ["try:", *(f"    if not ({each}): return MISS" for each in conditions)]
            self.lines.append("except (ArithmeticError, ValueError, TypeError): return MISS")

    def _match(self, tree: trees.Tree, x: str) -> None:
        if isinstance(tree, trees.Leaf):
            self._leaves[tree.position] = x
            self._need(self._leaf_test(self._samples[tree.position], x))
        elif isinstance(tree, trees.Static):
            self._need(f"{x} is {self._name(tree.value)} or {self._equals(x, tree.value)}")
        elif tree in self._branches:
            self._need(f"{x} is {self._branches[tree]}")
        else:
            self._branches[tree] = x
            self._need(f"type({x}) is {self._name(tree.kind)}")
            if tree.marker is not None:
                self._need(f"{x} is {self._name(tree.marker)} or {x} == {self._name(tree.marker)}")
            for child, part in zip(tree.children, self._parts(tree, x), strict=True):
                self._match(child, self._let(part))

    def _equals(self, x: str, value: Any) -> str:
        """Equal values may still differ, as 1 and True do in a frozenset, or range(0) and range(3, 3)."""
        test = f"type({x}) is {self._name(type(value))} and {x} == {self._name(value)}"
        return (
            test if type(value) in (int, str, bytes) else f"{test} and repr({x}) == {self._name(repr(value))}"
        )

    def _leaf_test(self, sample: Any, x: str) -> str:
        test, kind = f"type({x}) is {self._name(type(sample))}", role(sample)
        if kind is Role.ARRAY:
            dtype = self._name(sample.dtype)
            test += f" and {x}.shape == {sample.shape} and ({x}.dtype is {dtype} or {x}.dtype == {dtype})"
            test += f" and {'' if sample.flags.c_contiguous else 'not '}{x}.flags.c_contiguous"
        return test

    def _parts(self, tree: trees.Branch, x: str) -> list[str]:
        if issubclass(tree.kind, list | tuple):
            self._need(f"len({x}) == {len(tree.keys)}")
            return [f"{x}[{at}]" for at in tree.keys]
        if not trees.is_mutable(tree.kind):
            return [f"{x}.{key}" for key in tree.keys]
        if tree.kind is defaultdict:
            self._need(f"{x}.default_factory is {self._name(tree.factory)}")
        if not issubclass(tree.kind, dict):
            x = self._let(f"{self._name(trees.reader(tree.kind))}({x})")
        if all(type(key) is str for key in tree.keys):
            self._need(f"tuple({x}) == {self._name(tree.keys)}")
        else:
            self._need(self._equals(self._let(f"tuple({x})"), tree.keys))
        return [f"{x}[{self._name(key)}]" for key in tree.keys]

    def call(self, run: Callable[..., tuple[Array, ...]]) -> None:
        recording, array = self._recording, self._name(np.array)
        names = [self._leaves[leaf] for leaf in recording.inputs]
        samples = [self._samples[leaf] for leaf in recording.inputs]
        passed = [
            x if role(sample) is Role.ARRAY else f"{array}({x})"
            for x, sample in zip(names, samples, strict=True)
        ]
        writes = _Writes(recording)
        everything = f"({''.join(f'{x}, ' for x in names)})"
        # The native call declines to write to a dense array that overlaps another. It cannot see the rest.
        if recording.written and any(role(x) is Role.ARRAY and not x.flags.c_contiguous for x in samples):
            self.lines.append(f"{self._name(writes.check)}({everything})")
        self.lines.append(f"results = {self._name(run)}({', '.join(passed)})")
        if recording.written:
            copied = " or ".join(f"results[{result}] is not {names[at]}" for result, at in recording.written)
            self.lines.append(f"if {copied}: {self._name(writes.copy_back)}({everything}, results)")

    def give_results(self) -> None:
        result = self._build(self._recording.result)
        changes = [(branch, new, self._children(new)) for branch, new in self._recording.changes.items()]
        for branch, new, values in changes:
            self.lines.append(
                f"{self._name(trees.refill)}({self._branches[branch]}, {self._name(new.keys)}, {values})"
            )
        self.lines.append(f"return {result}")

    def _children(self, tree: trees.Branch) -> str:
        return f"({''.join(f'{self._build(child)}, ' for child in tree.children)})"

    def _build(self, tree: trees.Tree) -> str:
        restore = self._recording.restore
        if isinstance(tree, trees.Leaf):
            return self._output(self._recording.outputs[tree.position])
        if isinstance(tree, trees.Static):
            value = self._name(restore(tree.value))
            return (
                f"{self._name(copy.copy)}({value})"
                if isinstance(tree.value, set | bytearray | np.ndarray)
                else value
            )
        if tree in self._branches:
            return self._branches[tree]
        if tree.marker is not None and (marker := restore(tree.marker)) is not tree.marker:
            return self._name(marker)
        kind = self._name(restore(tree.kind))
        if tree.kind is tuple:
            return self._children(tree)
        if not trees.is_mutable(tree.kind):
            return f"{self._name(trees.assemble)}({kind}, {self._children(tree)})"
        x = self._branches[tree] = self._let(
            f"{self._name(trees.blank)}({kind}, {self._name(restore(tree.factory))})"
        )
        values = self._children(tree)
        self.lines.append(f"{self._name(trees.refill)}({x}, {self._name(tree.keys)}, {values})")
        return x

    def _output(self, output: Output) -> str:
        x = self._leaves[output.position] if output.is_argument else f"results[{output.position}]"
        if output.view is None:
            if self._on_device and not output.is_argument:
                return x  # Making a scalar of it would wait for the device.
            return x + {Role.SCALAR: "[()]", Role.PYTHON: ".item()"}.get(output.role, "")
        if output not in self._outputs:
            over = partial(_copied_view, output.view.over) if self._on_device else output.view.over
            self._outputs[output] = self._let(f"{self._name(over)}({x})")
        return self._outputs[output]


def _copied_view(over: Callable[[Array], Array], x: Any) -> object:
    """A device array has no views."""
    from tensorweld.runtime.gpu.arrays import DeviceArray, beside

    return beside(x, over(np.asarray(x))) if isinstance(x, DeviceArray) else over(x)


class _Writes:
    """For written arguments that the compiled code could not use as they are."""

    def __init__(self, recording: Recording) -> None:
        self._written, self._names = recording.written, recording.names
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
                if other != at and _overlap(x, y):
                    problem = f"the function writes to `{name}`, which overlaps `{self._names[other]}`"
                    raise ArgumentError(problem, where=where, fix="pass a copy of one of them")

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
