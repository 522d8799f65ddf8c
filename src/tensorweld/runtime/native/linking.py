"""Compiles and loads native code, and tells it the addresses that differ from one process to the next."""

from collections.abc import Callable, Mapping

import llvmlite.binding as llvm

from tensorweld.runtime.builder import Body, Module, keep_forever
from tensorweld.runtime.loader import LoadedCode, baseline_machine, emitted, load_object, parsed
from tensorweld.runtime.native import cpython
from tensorweld.runtime.os import calls

_FINDERS: Mapping[str, Callable[[str], int]] = {"python": cpython.address_of, "system": calls.address_of}


def emit_object(triple: str, *bodies: Body, is_hot: bool = False) -> bytes:
    """Compile these functions and all that they call, for a host. Only hot code is worth optimising."""
    module = Module(triple)
    for body in bodies:
        module.function(body)
    with parsed(module.text(), llvm.create_context()) as code:
        machine = baseline_machine(triple, opt=2 * is_hot)
        if is_hot:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return emitted(code, machine)


def link(object_code: bytes, **finders: Callable[[str], int]) -> LoadedCode:
    """Resolves each `Builder.external(home, name)` to what the finder called `home` gives for `name`."""
    known = {**_FINDERS, **finders}

    def find(symbol: str) -> int | None:
        home, _, name = symbol.partition(".")
        return known[home](name) if home in known else None

    return load_object(object_code, find=find)


class Permanent:
    """Functions that stay loaded: threads may be in them as the process ends."""

    def __init__(self, *bodies: Body, is_hot: bool = False, **finders: Callable[[str], int]) -> None:
        self.name = bodies[0].__name__
        self.object_code: bytes | None = None  # It may be set to what another process emitted.
        self._bodies, self._is_hot = bodies, is_hot
        self._finders = finders

    def emit(self) -> bytes:
        if self.object_code is None:
            self.object_code = emit_object(llvm.get_process_triple(), *self._bodies, is_hot=self._is_hot)
        return self.object_code

    def load(self) -> list[int]:
        """The functions' addresses."""
        code = link(self.emit(), **self._finders)
        keep_forever(code)
        return [code.address(body.__name__) for body in self._bodies]
