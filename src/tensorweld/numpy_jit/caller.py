"""Writes a Python function for each trace, which checks a call, runs the program and gives the results.

def attempt(*args, **kwargs):
    while True:
        if not (len(args) == 2): break
        ...
        if not (type(v1) is float): break
        results = run(v0, array(v1))
        return results[0]
    return miss(args, kwargs)
"""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.errors import ArgumentError, BadValueError
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.arguments import Role, role
from tensorweld.frontends.numpy.outer import Form, Source
from tensorweld.frontends.numpy.recording import Recording
from tensorweld.frontends.numpy.results import Output
from tensorweld.frontends.numpy.trace import Outside
from tensorweld.ir import ops
from tensorweld.ir.resident import Resident
from tensorweld.ir.types import Array
from tensorweld.numpy_jit.guards import Guards

Run: TypeAlias = Callable[..., tuple[Array, ...]]
MISS: Final = object()  # The call needs another trace.


def make_attempt(recording: Recording, run: Run) -> types.FunctionType:
    """It takes the arguments of the user's function, and gives its result or MISS."""
    writer = _Writer(recording)
    writer.match_call()
    writer.call(run)
    writer.give_results()
    body = "".join(f"        {line}\n" for line in writer.lines)
    text = f"def attempt(*args, **kwargs):\n    while True:\n{body}    return miss(args, kwargs)"
    scope: dict[str, Any] = writer.constants | {"miss": lambda args, kwargs: MISS}
    exec(compile(text, "<tw.jit>", "exec"), scope)
    attempt: types.FunctionType = scope.pop("attempt")
    return attempt


def with_fallback(attempt: types.FunctionType, miss: Callable[..., Any]) -> types.FunctionType:
    """The same, but it gives `miss(args, kwargs)` in place of MISS."""
    return types.FunctionType(attempt.__code__.replace(), attempt.__globals__ | {"miss": miss})


class _Writer(Guards):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._outputs: dict[Output, str] = {}
        self._on_device = any(isinstance(self._samples[leaf], Resident) for leaf in recording.inputs)

    def call(self, run: Run) -> None:
        recording, array = self._recording, self.name(np.array)
        names = [self.leaf(leaf) for leaf in recording.inputs]
        samples = [self._samples[leaf] for leaf in recording.inputs]
        passed = [
            x if role(sample) is Role.ARRAY else f"{array}({x})"
            for x, sample in zip(names, samples, strict=True)
        ]
        constant = {source: outside for source, outside in recording.outer.arrays if outside.is_constant}
        writes = _Writes(recording, constant)
        everything = f"({''.join(f'{x}, ' for x in [*names, *map(self.at, constant)])})"
        # The native call declines to write to a dense array that overlaps another. It cannot see the rest.
        is_strided = any(role(x) is Role.ARRAY and not x.flags.c_contiguous for x in samples)
        if recording.written and (is_strided or constant):
            self.lines.append(f"{self.name(writes.check)}({everything})")
        self.lines.append(f"results = {self.name(run)}({', '.join(passed)})")
        if recording.written:
            copied = " or ".join(f"results[{result}] is not {names[at]}" for result, at in recording.written)
            self.lines.append(f"if {copied}: {self.name(writes.copy_back)}({everything}, results)")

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
        if not output.views:
            if self._on_device and not output.is_argument:
                return x  # Making a scalar of it would wait for the device.
            return x + {Role.SCALAR: "[()]", Role.PYTHON: ".item()"}.get(output.role, "")
        if output not in self._outputs:
            for view, shift in output.views:
                made = self.name(partial(_copied_view, view) if self._on_device else view)
                x = f"{made}({x})" if shift is None else f"{made}({x}, int(results[{shift}]))"
            self._outputs[output] = self.let(x)
        return self._outputs[output]


def _copied_view(over: Callable[..., Array], x: Any, *shift: int) -> object:
    """A device array has no views."""
    from tensorweld.runtime.gpu.arrays import DeviceArray, beside

    return beside(x, over(np.asarray(x), *shift)) if isinstance(x, DeviceArray) else over(x, *shift)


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
