"""Starts LLVM, in a way that is safe across threads and `fork`."""

import functools
from collections.abc import Callable
from typing import TypeVar

import llvmlite.binding as llvm

from tensorweld.runtime.forks import hold_while_forking
from tensorweld.target.cpu import Target

T = TypeVar("T")

# llvmlite takes this re-entrant lock around every call into LLVM. A child forked while another thread
# held it could never compile or free code, so forking waits for it.
_LOCK = llvm.ffi.lib._lock
hold_while_forking(_LOCK)


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but threads that race for the first call do not each run `make`."""
    made: list[T] = []

    @functools.wraps(make)
    def get() -> T:
        if not made:
            with _LOCK:
                if not made:
                    made.append(make())
        return made[0]

    return get


@once
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(target: Target, opt: int = 2) -> llvm.TargetMachine:
    """A new machine that emits objects for `target`. Those for this processor suit `load_object`."""
    relocation = "pic" if target.has_system else "static"
    return _machine(target.triple, target.cpu, target.features, opt, relocation, target.abi)


def baseline_machine(triple: str, opt: int) -> llvm.TargetMachine:
    """A new machine that emits objects which run on every processor of an architecture."""
    return _machine(triple, "", "", opt)


def _machine(
    triple: str, cpu: str, features: str, opt: int, relocation: str = "pic", abi: str = ""
) -> llvm.TargetMachine:
    _initialize()
    # The JIT's default is the large code model, which spends a register on every constant's address.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt, reloc=relocation, codemodel="small", abiname=abi
    )
