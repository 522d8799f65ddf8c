"""Loads object code into this process."""

import llvmlite.binding as llvm

from tensorweld.errors import InternalError
from tensorweld.runtime.elf import defined_symbols, mark_writable, undefined_symbols
from tensorweld.runtime.llvm import baseline_machine

__all__ = ["ALLOWED_SYMBOLS", "LoadedCode", "load_object", "undefined_symbols"]

ALLOWED_SYMBOLS = frozenset({"memcpy", "memmove", "memset"})


class LoadedCode:
    """Executable code. It has a JIT engine to itself, so its memory is freed when this is dropped."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address(self, symbol: str) -> int:
        address: int = self._engine.get_function_address(symbol)
        if not address:
            raise InternalError(f"the compiled code does not define {symbol!r}")
        return address


def load_object(*objects: bytes) -> LoadedCode:
    """Link objects that a `target_machine` for this processor emitted."""
    # LLVM turns some instructions into library calls, and an unresolved one would end the process.
    wanted = {name for code in objects for name in undefined_symbols(code)} - ALLOWED_SYMBOLS
    if wanted and (calls := wanted - {name for code in objects for name in defined_symbols(code)}):
        raise InternalError(f"the compiled code calls library functions: {', '.join(sorted(calls))}")
    machine = baseline_machine(llvm.get_process_triple(), opt=0)
    # llvmlite's own memory manager maps all sections together, which the small code model relies on.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    # It aborts if it has reserved too little, and LLVM forgets to count the table behind calls to
    # memcpy. Passing off an empty section as data reserves a writable page, where that table fits.
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(mark_writable(code, ".note.GNU-stack")))
    engine.finalize_object()
    return LoadedCode(engine)
