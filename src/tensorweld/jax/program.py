"""Compiles one of JAX's modules, and writes the stub that XLA compiles in its place.

The stub has the same signature and attributes, so JAX cannot tell. Its body is one call:

    %r:1 = stablehlo.custom_call @tensorweld(%a0, %a1) {backend_config = {key = 4711 : i64}, ...}
"""

import functools
import itertools
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import jaxlib
from jax.extend.mlir import ir

from tensorweld.driver.cache import signature_of, text_source
from tensorweld.driver.compile import compile_options, compile_source
from tensorweld.errors import TensorweldError, UnsupportedError
from tensorweld.formats.source import Source
from tensorweld.formats.stablehlo import for_xla
from tensorweld.formats.stablehlo.callbacks import callback_name
from tensorweld.ir.callbacks import provided
from tensorweld.ir.graph import Aliases
from tensorweld.ir.types import Array
from tensorweld.jax.ffi import TARGET, Target
from tensorweld.runtime.native.callbacks import arrays_at
from tensorweld.runtime.native.trampoline import program_of
from tensorweld.runtime.options import Options

_TOKEN: Final = "!stablehlo.token"
# XLA packs these, where we give each element a byte. The group that matches is the number of bits.
_PACKED: Final = re.compile(r"(?:u?i([24])|f(4)E2M1FN)>")


def read(module: Any, name: str, *, with_lines: bool) -> Source:
    """The user's lines make better messages. But they take time, and an edit would miss the disk cache."""
    text = module.operation.get_asm(enable_debug_info=with_lines)
    return text_source(for_xla(text, jaxlib.__version__), f"<StableHLO of {name}>")


class LoadedProgram:
    """Compiled code that XLA can call by `key`, for as long as this lives.

    Code for the CPU is entered directly. Other back ends, a job's ranks and a call that is to be autotuned
    need Python, and their results are copied.
    """

    def __init__(
        self,
        source: Source,
        options: Mapping[str, Any],
        aliases: Aliases = (),
        callbacks: Sequence[Callable[..., Any]] = (),
    ) -> None:
        checked = replace(compile_options(**options), aliases=aliases)
        if callbacks:  # Timing the program would call them again and again.
            checked = replace(checked, autotune=0.0)
        self._functions = {
            callback_name(index, takes_token=ordered): functools.partial(_call_back, function, ordered)
            for index, function in enumerate(callbacks)
            for ordered in (False, True)
        }
        self._inputs, self._outputs, _ = signature_of(source)
        # A cycle would keep the code until Python next collects garbage.
        self._target = Target(weakref.proxy(self), [x.nbytes for x in self._outputs])
        self.key, self._tuning = self._target.key, threading.Lock()
        self._compile(source, checked, None)

    def __call__(self, buffers: int) -> None:
        arrays, count = arrays_at(buffers, (*self._inputs, *self._outputs)), len(self._inputs)
        with self._tuning:
            if self._untuned:
                self._compile(*self._untuned, arrays[:count])
        with provided(self._functions):
            results = self._call(*arrays[:count])
        for place, result in zip(arrays[count:], results, strict=True):
            place[...] = result

    def _compile(self, source: Source, options: Options, arguments: Sequence[Array] | None) -> None:
        """It lets go of the source as soon as it can, since that may hold a model's weights as text."""
        with provided(self._functions):
            code = compile_source(source, options, arguments)
        self._call = code.call
        self._untuned = (source, options) if code.awaits_tuning and arguments is None else None
        if options.backend == "cpu" and not self._untuned and (program := program_of(code.call)):
            self._target.run_natively(program, code.scratch_bytes)


def _call_back(function: Callable[..., Any], takes_token: bool, *arrays: Array) -> Any:
    """An exception becomes the error that it does under XLA, whose text Equinox reads."""
    try:
        return function(None, *arrays)[1:] if takes_token else function(*arrays)
    except Exception:
        raise TensorweldError(
            f"CpuCallback error calling callback: {traceback.format_exc().rstrip()}"
        ) from None


class Interface:
    """What JAX sees of a module: the signature and attributes of its main function."""

    def __init__(self, module: Any) -> None:
        self._module = module
        main = ir.SymbolTable(module.operation)["main"].attributes
        signature = ir.FunctionType(ir.TypeAttr(main["function_type"]).value)
        self._inputs, self._outputs = list(map(str, signature.inputs)), list(map(str, signature.results))
        self._input_attributes = _attributes(main, "arg_attrs", len(self._inputs))
        self._output_attributes = _attributes(main, "res_attrs", len(self._outputs))
        # Tokens only order whole programs, so the stub passes them through, and the call has none.
        if self._outputs.count(_TOKEN) > self._inputs.count(_TOKEN):
            raise UnsupportedError("the program returns a token that it has made", fix="pass the token in")
        self._arguments = [at for at, type in enumerate(self._inputs) if type != _TOKEN]
        self._results = [at for at, type in enumerate(self._outputs) if type != _TOKEN]

    @property
    def has_packed_types(self) -> bool:
        return any(map(_PACKED.search, (*self._inputs, *self._outputs)))

    @property
    def aliases(self) -> Aliases:
        """JAX has paired each donated argument with a result of its size, if not always of its type."""
        pairs = []
        for argument, at in enumerate(self._arguments):
            if "tf.aliasing_output" in (attributes := self._input_attributes[at]):
                result = ir.IntegerAttr(attributes["tf.aliasing_output"]).value
                if self._outputs[result] == self._inputs[at]:
                    pairs.append((self._results.index(result), argument))
        return tuple(sorted(pairs))

    def stub(self, key: int) -> Any:
        inputs = map("%a{} : {} {}".format, range(len(self._inputs)), self._inputs, self._input_attributes)
        outputs = map("{} {}".format, self._outputs, self._output_attributes)
        meshes = [str(op) for op in self._module.body if op.operation.name == "sdy.mesh"]
        main = f"func.func public @main({', '.join(inputs)}) -> ({', '.join(outputs)}) {{"
        text = "\n".join([*meshes, main, *self._body(key), "}"])
        stub, attributes = ir.Module.parse(text, self._module.context), self._module.operation.attributes
        for at in range(len(attributes)):
            stub.operation.attributes[attributes[at].name] = attributes[at].attr
        return stub

    def _body(self, key: int) -> list[str]:
        lines: list[str] = []
        operands = [_converted(lines, f"%a{at}", _unpacking(self._inputs[at])) for at in self._arguments]
        lines.append(self._call(key, operands))
        tokens = (f"%a{at}" for at, type in enumerate(self._inputs) if type == _TOKEN)
        results = (f"%r#{result}" for result in itertools.count())
        returned = [
            next(tokens) if type == _TOKEN else _converted(lines, next(results), _unpacking(type)[::-1])
            for type in self._outputs
        ]
        return [*lines, f'"func.return"({", ".join(returned)}) : ({", ".join(self._outputs)}) -> ()']

    def _call(self, key: int, operands: Sequence[str]) -> str:
        inputs = [_unpacking(self._inputs[at])[-1] for at in self._arguments]
        outputs = [_unpacking(self._outputs[at])[-1] for at in self._results]
        aliases = (
            f"#stablehlo.output_operand_alias<output_tuple_indices = [{result if len(outputs) > 1 else ''}], "
            f"operand_index = {argument}, operand_tuple_indices = []>"
            for result, argument in self.aliases
        )
        named = f"%r:{len(outputs)} = " if outputs else ""
        return (
            f"{named}stablehlo.custom_call @{TARGET}({', '.join(operands)}) "
            f"{{api_version = 4 : i32, has_side_effect = true, backend_config = {{key = {key} : i64}}, "
            f"operand_layouts = [{_row_major(inputs)}], result_layouts = [{_row_major(outputs)}], "
            f"output_operand_aliases = [{', '.join(aliases)}]}} "
            f": ({', '.join(inputs)}) -> ({', '.join(outputs)})"
        )


def _attributes(main: Any, name: str, count: int) -> list[Any]:
    return list(map(ir.DictAttr, ir.ArrayAttr(main[name]))) if name in main else [{}] * count


def _unpacking(type: str) -> list[str]:
    """The types that a tensor passes through on its way to the call."""
    if (found := _PACKED.search(type)) is None:
        return [type]
    return [type, *(f"{type[: found.start()]}ui{bits}>" for bits in (found[1] or found[2], 8))]


def _converted(lines: list[str], value: str, types: Sequence[str]) -> str:
    for old, new in itertools.pairwise(types):
        op = "convert" if "ui8>" in old + new else "bitcast_convert"
        lines.append(f"%c{len(lines)} = stablehlo.{op} {value} : ({old}) -> {new}")
        value = f"%c{len(lines) - 1}"
    return value


def _row_major(types: Sequence[str]) -> str:
    ranks = (len(re.findall(r"[0-9]x", type)) for type in types)
    return ", ".join(f"dense<{list(range(n))[::-1] or ''}> : tensor<{n}xindex>" for n in ranks)
