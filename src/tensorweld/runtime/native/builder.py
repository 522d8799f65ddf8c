"""A small structured language over llvmlite.ir, in which every value is a 64-bit word.

Integers and pointers travel in the same registers on every supported host, so one type serves for
both, and a C function is just an address. Python's indentation mirrors the control flow:

    def total(b: Builder, values: Word, count: Word) -> Word:
        result = b.variable(0)
        with b.loop(count) as index:
            result.set(result.get() + values[index * WORD])
        return result.get()
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, TypeAlias, Union

import llvmlite.binding as llvm
from llvmlite import ir

from tensorweld.runtime.loader import baseline_machine
from tensorweld.runtime.os.float_mode import mode_functions

WORD: Final = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)

Operand: TypeAlias = Union["Word", int]
Body: TypeAlias = Callable[..., Operand | None]
"""Emits a function, given a Builder and a Word for each parameter, and gives its result."""


def _arithmetic(instruction: str) -> Callable[["Word", Operand], "Word"]:
    def emit(self: "Word", other: Operand) -> "Word":
        b = self.builder
        return Word(b, getattr(b.ir, instruction)(self.value, b.value(other)))

    return emit


def _comparison(operator: str) -> Callable[["Word", Operand], "Word"]:
    def emit(self: "Word", other: Operand) -> "Word":
        b = self.builder
        return Word(b, b.ir.icmp_signed(operator, self.value, b.value(other)))

    return emit


@dataclass(frozen=True, slots=True, eq=False)
class Word:
    """A signed integer, an address or a comparison's result. `address[offset]` counts in bytes."""

    builder: "Builder"
    value: ir.Value

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("udiv")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until the code runs: use Builder.when")

    def __getitem__(self, offset: Operand) -> "Word":
        return Word(self.builder, self.builder.ir.load(self._pointer(offset)))

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.builder.ir.store(self.builder.value(value), self._pointer(offset))

    def load_int(self, offset: Operand) -> "Word":
        """Load a 32-bit C int."""
        emit = self.builder.ir
        return Word(self.builder, emit.sext(emit.load(self._pointer(offset, _I32)), _I64))

    def as_int(self) -> "Word":
        """The C int that a function returned. The upper half of its register is arbitrary."""
        emit = self.builder.ir
        return Word(self.builder, emit.sext(emit.trunc(self.value, _I32), _I64))

    def load_atomic(self, offset: Operand) -> "Word":
        return Word(self.builder, self.builder.ir.load_atomic(self._pointer(offset), "seq_cst", WORD))

    def publish(self, offset: Operand, value: Operand) -> None:
        """Store with release ordering: whoever sees the value also sees everything written before it."""
        self.builder.ir.store_atomic(self.builder.value(value), self._pointer(offset), "release", WORD)

    def exchange(self, offset: Operand, value: Operand) -> "Word":
        """Store atomically, and give the old value."""
        return self._update("xchg", offset, value)

    def fetch_subtract(self, offset: Operand, value: Operand) -> "Word":
        """Subtract atomically, and give the old value."""
        return self._update("sub", offset, value)

    def replace(self, offset: Operand, old: Operand, new: Operand) -> "Word":
        """Compare and swap, and say whether it did."""
        b = self.builder
        outcome = b.ir.cmpxchg(self._pointer(offset), b.value(old), b.value(new), "seq_cst")
        return Word(b, b.ir.extract_value(outcome, 1))

    def _update(self, operation: str, offset: Operand, value: Operand) -> "Word":
        b = self.builder
        return Word(b, b.ir.atomic_rmw(operation, self._pointer(offset), b.value(value), "seq_cst"))

    def _pointer(self, offset: Operand, pointee: ir.Type = _I64) -> ir.Value:
        address = self + offset if isinstance(offset, Word) or offset else self
        return self.builder.ir.inttoptr(address.value, pointee.as_pointer())


@dataclass(frozen=True, slots=True)
class Variable:
    builder: "Builder"
    slot: ir.Value

    def get(self) -> Word:
        return Word(self.builder, self.builder.ir.load(self.slot))

    def set(self, value: Operand) -> None:
        self.builder.ir.store(self.builder.value(value), self.slot)


class Builder:
    """Emits the body of one function."""

    def __init__(self, function: ir.Function) -> None:
        entry, body = function.append_basic_block(), function.append_basic_block()
        self._entry = ir.IRBuilder(entry)
        self._entry.position_before(self._entry.branch(body))
        self.ir = ir.IRBuilder(body)
        self._loop_exits: list[ir.Block] = []

    def value(self, operand: Operand) -> ir.Value:
        return operand.value if isinstance(operand, Word) else ir.Constant(_I64, int(operand))

    def word(self, constant: int) -> Word:
        return Word(self, self.value(constant))

    def variable(self, initial: Operand) -> Variable:
        variable = Variable(self, self._entry.alloca(_I64))
        variable.set(initial)
        return variable

    def stack(self, words: Operand) -> Word:
        """The address of memory that lasts until the function returns."""
        place = self.ir if isinstance(words, Word) else self._entry
        return Word(self, self.ir.ptrtoint(place.alloca(_I64, self.value(words)), _I64))

    def text(self, string: str) -> Word:
        """The address of a C string that lasts until the function returns."""
        data = string.encode()
        address = self.stack(len(data) // WORD + 1)
        for offset in range(0, len(data) + 1, WORD):
            address[offset] = int.from_bytes(data[offset : offset + WORD], "little")
        return address

    def select(self, condition: Word, if_true: Operand, if_false: Operand) -> Word:
        return Word(self, self.ir.select(self._truth(condition), self.value(if_true), self.value(if_false)))

    def minimum(self, x: Word, y: Operand) -> Word:
        return self.select(x < y, x, y)

    def maximum(self, x: Word, y: Operand) -> Word:
        return self.select(x > y, x, y)

    def call(self, function: Operand | Body, *arguments: Operand) -> Word:
        """Call the C function at an address, or a body, which is compiled once as a function."""
        if callable(function):
            callee = _define(self.ir.module, function)
        else:
            callee = self.ir.inttoptr(self.value(function), _signature(len(arguments)).as_pointer())
        return Word(self, self.ir.call(callee, [self.value(argument) for argument in arguments]))

    def address(self, body: Body) -> Word:
        return Word(self, self.ir.ptrtoint(_define(self.ir.module, body), _I64))

    def external(self, home: str, name: str) -> Word:
        """An address that is found when the code is loaded, so that the code suits any process."""
        module, symbol = self.ir.module, f"{home}.{name}"
        declared = module.globals.get(symbol) or ir.GlobalVariable(module, ir.IntType(8), symbol)
        return Word(self, self.ir.ptrtoint(declared, _I64))

    def fence(self) -> None:
        """Finish earlier stores before starting later loads."""
        self.ir.fence("seq_cst")

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        module = self.ir.module
        x86 = module.triple.startswith("x86_64")
        name, arguments = ("llvm.x86.sse2.pause", []) if x86 else ("llvm.aarch64.isb", [_I32(15)])
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.ir.call(module.declare_intrinsic(name, fnty=signature), arguments)

    def enter_ieee_mode(self) -> Word:
        """Set this thread's floating-point mode to the default, and give what `leave_ieee_mode` takes."""
        return self._call_linked("float_mode.enter")

    def leave_ieee_mode(self, saved: Word) -> None:
        self._call_linked("float_mode.leave", saved)

    def _call_linked(self, name: str, *arguments: Word) -> Word:
        module = self.ir.module
        function = module.globals.get(name) or ir.Function(module, _signature(len(arguments)), name)
        return Word(self, self.ir.call(function, [argument.value for argument in arguments]))

    def give(self, result: Operand = 0) -> None:
        """Return from the function. This must be the last statement of its block."""
        self.ir.ret(self.value(result))

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        """Run the body if a comparison holds, or a word is not zero."""
        with self.ir.if_then(self._truth(condition)):
            yield

    @contextmanager
    def forever(self) -> Iterator[None]:
        start, end = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.branch(start)
        self.ir.position_at_end(start)
        self._loop_exits.append(end)
        yield
        self._loop_exits.pop()
        self.ir.branch(start)
        self.ir.position_at_end(end)

    def break_if(self, condition: Word) -> None:
        onward = self.ir.append_basic_block()
        self.ir.cbranch(self._truth(condition), self._loop_exits[-1], onward)
        self.ir.position_at_end(onward)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0) -> Iterator[Word]:
        counter = self.variable(start)
        with self.forever():
            index = counter.get()
            self.break_if(index >= stop)
            yield index
            counter.set(index + 1)

    def _truth(self, condition: Word) -> ir.Value:
        return (condition.differs(0) if condition.value.type == _I64 else condition).value


def emit_object(triple: str, *bodies: Body) -> bytes:
    """Compile these functions and all that they call. Each symbol is named after its body."""
    module = ir.Module()
    module.triple = triple
    for body in bodies:
        _define(module, body)
    with llvm.parse_assembly(str(module)) as parsed:
        parsed.link_in(llvm.parse_assembly(mode_functions(triple.partition("-")[0], "dso_local")))
        parsed.verify()
        return bytes(baseline_machine(triple, opt=0).emit_object(parsed))


def keep_forever(value: object) -> None:
    """Leak a reference, so that not even the interpreter's shutdown frees `value`."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _define(module: ir.Module, body: Body) -> ir.Function:
    if body.__name__ not in module.globals:
        function = ir.Function(module, _signature(body.__code__.co_argcount - 1), body.__name__)
        function.attributes.add("nounwind")
        b = Builder(function)
        result = body(b, *(Word(b, argument) for argument in function.args))
        b.give(0 if result is None else result)
    return module.globals[body.__name__]


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(_I64, [_I64] * arity)
