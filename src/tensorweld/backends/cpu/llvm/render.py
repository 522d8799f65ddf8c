"""Writes a whole program's loop IR as one LLVM module."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import cast

from tensorweld.analysis.ranges import Range, counter_range
from tensorweld.backends.cpu.llvm.instructions import write_expr, write_store
from tensorweld.backends.cpu.llvm.narrowing import Narrowing, fits
from tensorweld.backends.cpu.llvm.streams import Streams, hidden
from tensorweld.backends.cpu.llvm.tasks import NO_FAILURE, define_task, procedure_task, serial_for
from tensorweld.backends.cpu.llvm.writer import FunctionWriter, ModuleWriter, type_of
from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import Expr, Prim, size_of
from tensorweld.ir.sizes import Size, least, most
from tensorweld.ir.types import DType
from tensorweld.runtime import abi
from tensorweld.schedule.buffer import SIZES, Buffer, Space
from tensorweld.target import Target

ENTRY = "run"
NEST = "nest"  # Starts the name of each function that is a scalar nest.
SHARER = "share"  # Starts the name of each function that hands a kernel to the pool.
_BLOCK_LAUNCHES = 128  # LLVM takes time that is quadratic in the length of a basic block.
_MOST_ARGUMENTS = 256  # And in the number of these. A kernel with more is passed a closure.
_READ_INTO_SECOND_LEVEL = ("i32", "0"), ("i32", "2"), ("i32", "1")
_COPIED_AT_ONCE = 256 << 20  # Bytes, between two polls.
_MOST_PIECES = 1024
_UNLIKELY = '!0 = !{!"branch_weights", i32 1, i32 2000}'


def render(
    body: s.Block, target: Target, arena_bytes: int = 0, local_bytes: int = 0, status: Buffer | None = None
) -> str:
    return write_program(ModuleWriter(target), body, arena_bytes, local_bytes, status)


def write_program(
    module: ModuleWriter, body: s.Block, arena_bytes: int, local_bytes: int, status: Buffer | None
) -> str:
    """In scratch memory, `local_bytes` for each thread follow the arena.

    If those are symbolic, the arena must end with a spare word, where kernels find their number.

    `status` is the output that holds a check's status. The caller has no place for it: it is returned.
    """
    w = _Statements(module, local_bytes)
    w.prologue.append(f"%local = getelementptr i8, ptr %scratch, i64 {w.size_at_start(arena_bytes)}")
    if isinstance(local_bytes, Size):
        w.prologue.append(f"store i64 {w.size_at_start(local_bytes)}, ptr {_stride_place(w, '%local')}")
    if status:
        w.place(status, w.at_start("alloca i32"))
    w.write(body)
    w.lines += [f"ret i32 {_returned(w, status)}", "interrupted:", f"ret i32 {abi.STATUS_INTERRUPTED}"]
    parameters = "ptr %inputs, ptr %outputs, ptr %weights, ptr %scratch, ptr %context"
    module.add(f"@{ENTRY}", f"define i32 @{ENTRY}({parameters}) #0 {w.text()}")
    return module_text(module, module.texts.values())


def write_early(module: ModuleWriter, kernels: Iterable[s.Kernel]) -> None:
    """Writes kernels of an unfinished program, but none that must know the size of a thread's scratch."""
    for kernel in kernels:
        if not kernel.inline and (not kernel.parallel or kernel.local_bytes == 0):
            _function(module, kernel, 0)
    module.expect_more()


def module_text(module: ModuleWriter, definitions: Iterable[str]) -> str:
    triple = f'target triple = "{module.target.triple}"'
    return "\n".join(
        [triple, *module.declarations.values(), *definitions, _attributes(module.target), _UNLIKELY]
    )


def _stride_place(w: FunctionWriter, locals: str) -> str:
    return w.at_start(f"getelementptr i64, ptr {locals}, i64 -1")


def _attributes(target: Target) -> str:
    wanted = {
        "nounwind": True,
        "optsize": target.small_code,
        '"prefer-vector-width"="512"': target.architecture == "x86_64",
        '"frame-pointer"="non-leaf"': target.object_format == "macho",  # Apple's ABI demands it.
    }
    return f"attributes #0 = {{ {' '.join(name for name in wanted if wanted[name])} }}"


def _returned(w: FunctionWriter, status: Buffer | None) -> str:
    if status is None:
        return str(abi.STATUS_OK)
    number = w.value(f"load i32, ptr {w.address(status)}")
    failed = w.value(f"add i32 {number}, {abi.STATUS_INTERRUPTED}")
    return w.value(f"select i1 {w.value(f'icmp eq i32 {number}, 0')}, i32 {abi.STATUS_OK}, i32 {failed}")


class _Statements(FunctionWriter):
    def __init__(self, module: ModuleWriter, local_bytes: int = 0) -> None:
        super().__init__(module)
        self._local_bytes = local_bytes
        self._exits: list[str] = []
        self._launches = 0
        self._sizes: dict[int, str] = {}
        self._narrowing = Narrowing(self) if module.target.pointer_bytes < 8 else None
        self._reduces_strength = module.target.architecture == "x86_64"
        self._streams: Streams | None = None

    def write(self, block: s.Block) -> None:
        for statement in block:
            match statement:
                case s.Let(expr):
                    self.names[expr] = self._compute(expr)
                case s.Store(buffer, index, value, mask):
                    write_store(self, buffer, index, value, mask)
                case s.Prefetch(buffer, offset) if self.module.target.has_system:
                    place = self.element(self.address(buffer), DType.U8, offset)
                    self.intrinsic("void", "prefetch.p0", place, *_READ_INTO_SECOND_LEVEL)
                case s.Assign(variable, value):
                    self.lines.append(f"store {self.typed(value)}, ptr {self.address(variable)}")
                case s.For(counter, start, stop, step, body):
                    ends = [self._narrowing.of(end) for end in (start, stop)] if self._narrowing else []
                    self.counted(counter, self.names[start], self.names[stop], step, body, ends)
                case s.Repeat(body):
                    self._repeat(body)
                case s.Break(condition):
                    self._leave_if(self.names[condition], self._exits[-1])
                case s.If():
                    self._branch(statement)
                case s.ScalarNest():
                    self._call_nest(statement)
                case s.Shared():
                    self._share(statement)
                case s.Launch():
                    self._launch(statement)
                case s.Call():
                    self._call_procedure(statement)
                case s.Copy(source, destination, kernel=s.Kernel() as kernel):
                    self._launch(s.Launch(kernel, (source, destination)))
                case s.Copy():
                    self._copy(statement)
                case s.CallOut() if statement.draw:
                    self._draw(statement)
                case s.CallOut():
                    self._call_out(statement)
                case s.Fail(condition, number):
                    self._return_if(self.names[condition], str(abi.STATUS_INTERRUPTED + number))
                case s.ReadClock(variable):
                    ticks = self.intrinsic("i64", "readcyclecounter")
                    self.lines.append(f"store i64 {ticks}, ptr {self.address(variable)}")
                case s.Poll():
                    self._poll()

    def size(self, size: int) -> str:
        """Works out a size here."""
        if not isinstance(size, Size):
            return str(size)
        b = LoopBuilder()
        result = b.place(size_of(size, b.epoch(), self._narrowing is not None))
        self.write(b.body)
        return self.names[result]

    def size_at_start(self, size: int) -> str:
        if size not in self._sizes:
            lines, self.lines = self.lines, self.prologue
            self._sizes[size], self.lines = self.size(size), lines
        return self._sizes[size]

    def _poll(self) -> None:
        status = self.value(f"call i32 {self.service(abi.CONTEXT_INTERRUPTED)}(ptr %context)")
        self._leave_if(self.value(f"icmp ne i32 {status}, 0"), "interrupted")

    def _copy(self, copy: s.Copy) -> None:
        if copy.number is not None:
            stored = f"i{8 * copy.source.nbytes} {copy.number}"
            self.lines.append(f"store {stored}, ptr {self.address(copy.destination)}, align 1")
            return
        nbytes, places = copy.source.nbytes, [self.address(copy.destination), self.address(copy.source)]
        if isinstance(nbytes, Size):
            self._move(places[0], places[1], nbytes)
            return
        piece = max(_COPIED_AT_ONCE, nbytes // _MOST_PIECES) if copy.polls else nbytes + 1
        for start in range(0, nbytes, piece):
            if start:
                self._poll()
                places = [self.value(f"getelementptr i8, ptr {x}, i64 {piece}") for x in places]
            self._move(places[0], places[1], min(piece, nbytes - start))

    def _move(self, destination: str, source: str, nbytes: int) -> None:
        arguments = ("ptr", destination), ("ptr", source), ("i64", self.size(nbytes)), ("i1", "0")
        self.intrinsic("void", "memcpy.p0.p0.i64", *arguments)

    def let(self, symbol: Expr, value: int) -> None:
        self.names[symbol] = str(value)
        if self._narrowing:
            self._narrowing.known[symbol] = value, value

    def _compute(self, expr: Expr) -> str:
        if expr.prim is Prim.RARELY:
            return self._rarely(expr)
        return self._narrowing.write(expr) if self._narrowing else write_expr(self, expr)

    def counted(
        self, counter: Expr, start: str, stop: str, step: int, body: s.Block, ends: list[Range]
    ) -> None:
        """`ends` are the ranges of `start` and `stop`. Only 32-bit targets need them."""
        type = "i64"
        if self._narrowing and fits(*ends, (0, ends[1][1] + step)):
            self._narrowing.known[counter] = counter_range(*ends)
            type, (start, stop) = "i32", (self.value(f"trunc i64 {end} to i32") for end in (start, stop))
        ahead = len(self.lines)
        before, top, end = self.block, self.fresh("for"), self.fresh("end")
        name = self.names[counter] = self.fresh()
        following = self.fresh()
        self.lines.append(
            f"br i1 {self.value(f'icmp slt {type} {start}, {stop}')}, label %{top}, label %{end}"
        )
        self.label(top)
        self.lines.append(phi := f"{name} = phi {type} [{start}, %{before}]")
        if type != "i64":
            self.names[counter] = self.value(f"sext {type} {name} to i64")
        if self._reduces_strength:
            self._write_reduced(counter, body, ahead)
        else:
            self.write(body)
        # The step has no block of its own. LLVM would sink the sums into that, weave them, and spill them.
        self.lines[self.lines.index(phi, ahead)] += f", [{following}, %{self.block}]"
        self.lines.append(f"{following} = add nsw {type} {name}, {step}")
        test = "ne" if step == 1 and self._reduces_strength else "slt"  # A stream's register can test that.
        again = self.value(f"icmp {test} {type} {following}, {stop}")
        self.lines.append(f"br i1 {again}, label %{top}, label %{end}")
        self.label(end)

    def _write_reduced(self, counter: Expr, body: s.Block, ahead: int) -> None:
        """Writes a loop's body, and spares LLVM its addresses. `ahead` is the last line before the loop."""
        statements = list(_outside_loops(body))
        if any(isinstance(x, s.For | s.Repeat) for x in statements):
            self.names[counter] = hidden(self, self.names[counter])
            self.write(body)
            return
        inside = {x.expr for x in statements if isinstance(x, s.Let)}
        streams, top = Streams(self, counter, inside), len(self.lines)
        self._streams = streams
        self.write(body)
        self._streams = None
        lines, self.lines = self.lines, []
        streams.write_starts()
        starts, self.lines = self.lines, []
        streams.write_steps()
        lines[top:top] = self.lines
        lines[ahead:ahead] = starts
        self.lines = lines

    def element(self, base: str, dtype: DType, index: Expr) -> tuple[str, str]:
        pointer = self._streams and index.lanes == 1 and self._streams.address(base, index, dtype.itemsize)
        return ("ptr", pointer) if pointer else super().element(base, dtype, index)

    def _fall_into(self, label: str) -> None:
        self.lines.append(f"br label %{label}")
        self.label(label)

    def _leave_if(self, condition: str, label: str) -> None:
        stay = self.fresh("stay")
        self.lines.append(f"br i1 {condition}, label %{label}, label %{stay}")
        self.label(stay)

    def _repeat(self, body: s.Block) -> None:
        top = self.fresh("repeat")
        self._exits.append(self.fresh("end"))
        self._fall_into(top)
        self.write(body)
        self.lines.append(f"br label %{top}")
        self.label(self._exits.pop())

    def _branch(self, statement: s.If) -> None:
        then, end = self.fresh("then"), self.fresh("end")
        odds = ", !prof !0" if statement.body[:1] == [s.Poll()] else ""
        self.lines.append(f"br i1 {self.names[statement.condition]}, label %{then}, label %{end}{odds}")
        self.label(then)
        self.write(statement.body)
        self._fall_into(end)

    def _call_nest(self, nest: s.ScalarNest) -> None:
        inner = _NestStatements(self.module)
        function = inner.define(nest)
        pointers = _pointers(["%context", "%local", *map(self.address, inner.passed)])
        status = self.value(f"call i32 {function}({pointers})")
        self._return_if(self.value(f"icmp ne i32 {status}, {abi.STATUS_OK}"), status)

    def _share(self, shared: s.Shared) -> None:
        inner, stride = _SharedStatements(self.module, self._local_bytes, shared), self._local_bytes
        steps = inner.define()
        task = define_task(
            self.module,
            steps,
            len(inner.passed),
            None if isinstance(stride, Size) else stride,
            shared.symbols,
        )
        failure = self.at_start("alloca i64")
        self.lines.append(f"store i64 {NO_FAILURE}, ptr {failure}")
        pointers = ["%context", "%local", failure, *map(self.address, inner.passed)]
        closure = self._table([("ptr", x) for x in pointers])
        self._run_range(shared.pays, task, closure, self.names[shared.tasks])
        status = self.value(f"trunc i64 {self.value(f'load i64, ptr {failure}')} to i32")
        self._return_if(self.value(f"icmp ne i32 {status}, {abi.STATUS_OK}"), status)

    def _return_if(self, condition: str, status: str) -> None:
        leave, stay = self.fresh("leave"), self.fresh("stay")
        self.lines.append(f"br i1 {condition}, label %{leave}, label %{stay}, !prof !0")
        self.lines += [f"{leave}:", f"ret i32 {status}"]
        self.label(stay)

    def _rarely(self, expr: Expr) -> str:
        condition, usual, *arguments = expr.args
        before, slow, end = self.block, self.fresh("slow"), self.fresh("end")
        self.lines.append(f"br i1 {self.names[condition]}, label %{slow}, label %{end}, !prof !0")
        self.label(slow)
        routine = _routine(self.module, cast(s.Routine, expr.attr))
        result = self.value(f"call {type_of(expr)} {routine}({', '.join(map(self.typed, arguments))})")
        self._fall_into(end)
        return self.value(f"phi {type_of(expr)} [{self.names[usual]}, %{before}], [{result}, %{slow}]")

    def _launch(self, launch: s.Launch) -> None:
        kernel = launch.kernel
        is_wide = kernel.parameters > _MOST_ARGUMENTS
        function = _function(self.module, kernel, self._local_bytes)
        if is_wide:
            self.run_tasks(kernel, function, chain(["%local"], map(self.address_here, launch.buffers)))
        else:
            # Found at the start, all addresses would be live at once, which LLVM is slow on.
            locate = self.address if self._exits else self.address_here
            pointers = [
                *["%context"] * (kernel.parallel or kernel.takes_context),
                "%local",
                *map(locate, launch.buffers),
            ]
            self.lines.append(f"call void {function}({_pointers(pointers)})")
        self._launches += 1
        if self._launches % _BLOCK_LAUNCHES == 0:
            self._end_block()

    def run_tasks(self, kernel: s.Kernel, function: str, pointers: Iterable[str]) -> None:
        """Calls a kernel that takes its pointers in a closure. The context is the last, if it takes one."""
        closure = self.at_start(f"alloca ptr, i64 {1 + kernel.parameters + kernel.takes_context}")
        for index, pointer in enumerate(chain(pointers, ["%context"] * kernel.takes_context)):
            self.lines.append(f"store ptr {pointer}, ptr {self._entry(closure, index)}")
            if (index + 1) % _BLOCK_LAUNCHES == 0:
                self._end_block()
        tasks = self.size(kernel.tasks)
        alone = f"call void {function}(ptr {closure}, i64 0, i64 {tasks}, i64 0)"
        if not kernel.parallel:
            self.lines.append(alone)
            return
        done = self._run_if_short(kernel, tasks, alone) if kernel.is_sized else None
        arguments = f"ptr %context, ptr {function}, ptr {closure}, i64 {tasks}"
        self.lines.append(f"call void {self.service(abi.CONTEXT_PARALLEL_FOR)}({arguments})")
        if done:
            self._fall_into(done)

    def _run_if_short(self, kernel: s.Kernel, tasks: str, call: str) -> str:
        """Makes the call if threads would not pay, and then skips to the label that it gives."""
        is_long = self.value(f"icmp sge i64 {self.size(kernel.shares_if)}, 0")
        pays = self.value(f"and i1 {is_long}, {self.value(f'icmp sgt i64 {tasks}, 1')}")
        shared, done = self.fresh("shared"), self.fresh("end")
        self._leave_if(pays, shared)
        self.lines += [call, f"br label %{done}"]
        self.label(shared)
        return done

    def _call_procedure(self, call: s.Call) -> None:
        function = _procedure(self.module, call.procedure)
        passed = [
            ("ptr", "%context"),
            *(self.element(self.address(buffer), DType.U8, offset) for buffer, offset in call.pointers),
            *((type_of(x), self.names[x]) for x in call.arguments),
        ]
        if call.on_threads is None:
            self.lines.append(f"call void {function}({', '.join(map(' '.join, passed))})")
            return
        _, tasks = passed.pop(1 + len(call.pointers))
        task = procedure_task(self.module, function, [type for type, _ in passed], 1 + len(call.pointers))
        self._run_range(call.on_threads, task, self._table(passed), tasks)

    def _run_range(self, on_threads: Expr, task: str, closure: str, tasks: str) -> None:
        choices = f"ptr {self.service(abi.CONTEXT_PARALLEL_FOR)}, ptr {serial_for(self.module)}"
        run = self.value(f"select i1 {self.names[on_threads]}, {choices}")
        self.lines.append(f"call void {run}(ptr %context, ptr {task}, ptr {closure}, i64 {tasks})")

    def _call_out(self, call: s.CallOut) -> None:
        buffers = self._table([("ptr", self.address(x)) for x in call.buffers])
        table = self.service(abi.CONTEXT_CALLS)
        target, state = (
            self.value(f"load ptr, ptr {self._entry(table, 2 * call.number + k)}") for k in (0, 1)
        )
        status = self.value(f"call i32 {target}({_pointers([state, '%context', buffers])})")
        self._leave_if(self.value(f"icmp ne i32 {status}, 0"), "interrupted")

    def _draw(self, call: s.CallOut) -> None:
        from tensorweld.runtime.native.draws import scalar_draw

        self.module.declarations.update(scalar_draw(call.draw, self.module.target.triple))
        stream, first, second, result = map(self.address, call.buffers)
        state = self._entry(self.service(abi.CONTEXT_CALLS), 2 * call.number + 1)
        needs, *numbers = (self.value(f"load i64, ptr {x}") for x in (state, first, second))
        words = [needs, self.value(f"ptrtoint ptr {stream} to i64"), *numbers]
        drawn = self.value(f"call i64 @draw.{call.draw}({', '.join(f'i64 {x}' for x in words)})")
        self.lines.append(f"store i64 {drawn}, ptr {result}")

    def _table(self, words: list[tuple[str, str]]) -> str:
        """Puts values on the stack, each with its type, a pointer's width apart."""
        table = self.at_start(f"alloca ptr, i64 {len(words)}")
        for index, (type, value) in enumerate(words):
            self.lines.append(f"store {type} {value}, ptr {self._entry(table, index)}")
        return table

    def _entry(self, pointers: str, index: int) -> str:
        return self.value(f"getelementptr ptr, ptr {pointers}, i64 {index}")

    def _end_block(self) -> None:
        """A branch that does nothing, and that LLVM may not remove."""
        flag, then, end = self.at_start("alloca i1"), self.fresh("then"), self.fresh("end")
        clear = f"store volatile i1 0, ptr {flag}"
        self.lines.append(clear)
        self.lines.append(f"br i1 {self.value(f'load volatile i1, ptr {flag}')}, label %{then}, label %{end}")
        self.label(then)
        self.lines.append(clear)
        self._fall_into(end)


class _NestStatements(_Statements):
    """A scalar nest takes each buffer as a parameter, so that LLVM can be told that they do not overlap.

    It works on its own copies of private buffers and variables, which can then live in registers.
    """

    def __init__(self, module: ModuleWriter) -> None:
        super().__init__(module)
        self.passed: dict[Buffer | s.Variable, str] = {}
        self._reduces_strength = False  # LLVM's loop passes need to see the addresses.

    def define(self, nest: s.ScalarNest) -> str:
        self.write(nest.body)
        copied = [x for x in self.passed if self.address(x) != self.passed[x]]
        for place in copied:
            if isinstance(place, s.Variable) or place in nest.results:
                self._move(self.passed[place], self.address(place), _nbytes(place))
        self.lines += [f"ret i32 {abi.STATUS_OK}", "interrupted:", f"ret i32 {abi.STATUS_INTERRUPTED}"]
        body, self.lines = self.lines, []
        for place in copied:
            self._move(self.address(place), self.passed[place], _nbytes(place))
        self.lines += body
        parameters = ", ".join(["ptr %context", "ptr %local", *map(self._declared, self.passed)])
        # Without builtins, LLVM turns no loop into a call of the C library.
        rest = f'({parameters}) noinline "no-builtins" #0 {self.text()}'
        return self.module.define("define internal i32 ", rest, NEST)

    def _declared(self, place: Buffer | s.Variable) -> str:
        others = (x for x in self.passed if isinstance(x, Buffer) and x is not place)
        is_apart = isinstance(place, s.Variable) or not any(map(place.overlaps, others))
        extent = f"dereferenceable({nbytes}) " if (nbytes := least(_nbytes(place))) > 0 else ""
        return f"ptr {'noalias ' * is_apart}{extent}{self.passed[place]}"

    def address_here(self, buffer: Buffer) -> str:
        return self.address(buffer)

    def _locate(self, place: Buffer | s.Variable) -> str:
        if place is SIZES:
            return super()._locate(place)
        self.passed[place] = parameter = f"%p{len(self.passed)}"
        is_copied = isinstance(place, s.Variable) or place.space is Space.PRIVATE
        return super()._locate(place) if is_copied else parameter


class _SharedStatements(_Statements):
    """The steps that one task takes of a shared loop. It is passed each buffer that is not its own."""

    def __init__(self, module: ModuleWriter, local_bytes: int, shared: s.Shared) -> None:
        super().__init__(module, local_bytes)
        self._shared = shared
        self.passed: dict[Buffer, str] = {}

    def define(self) -> str:
        shared = self._shared
        self.names |= {shared.begin: "%begin", shared.end: "%end"}
        self.prologue.append(
            f"%local = getelementptr i8, ptr %own, i64 {self.size_at_start(shared.own_bytes)}"
        )
        self.write(shared.body)
        self.lines += [f"ret i32 {abi.STATUS_OK}", "interrupted:", f"ret i32 {abi.STATUS_INTERRUPTED}"]
        parameters = ["ptr %context", "ptr %own", "i64 %begin", "i64 %end"]
        parameters += [f"ptr {name}" for name in self.passed.values()]
        return self.module.define("define internal i32 ", f"({', '.join(parameters)}) #0 {self.text()}")

    def address_here(self, buffer: Buffer) -> str:
        return self.address(buffer)

    def _locate(self, place: Buffer | s.Variable) -> str:
        if isinstance(place, s.Variable) or place is SIZES:
            return super()._locate(place)
        if place not in self._shared.own:
            return self.passed.setdefault(place, f"%p{len(self.passed)}")
        if place.space is Space.LOCAL:
            return self.at_start(f"getelementptr i8, ptr %own, i64 {self.size_at_start(place.at)}")
        return super()._locate(place)


def _outside_loops(block: s.Block) -> Iterator[s.Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, s.If):
            yield from _outside_loops(statement.body)


def _nbytes(place: Buffer | s.Variable) -> int:
    return place.nbytes if isinstance(place, Buffer) else place.dtype.itemsize * place.lanes


def _pointers(names: list[str]) -> str:
    return ", ".join(f"ptr {name}" for name in names)


def _function(module: ModuleWriter, kernel: s.Kernel, local_bytes: int) -> str:
    """What a launch calls."""
    if kernel not in module.kernels:
        function = _kernel(module, kernel, local_bytes)
        is_shared = kernel.parallel and kernel.parameters <= _MOST_ARGUMENTS
        module.kernels[kernel] = _sharer(module, kernel, function) if is_shared else function
    return module.kernels[kernel]


def _sharer(module: ModuleWriter, kernel: s.Kernel, function: str) -> str:
    """Hands a parallel kernel to the pool. Written at each launch, it would take LLVM quadratic time."""
    w = _Statements(module)
    pointers = ["%local", *(f"%p{index}" for index in range(kernel.parameters))]
    w.run_tasks(kernel, function, pointers)
    w.lines.append("ret void")
    parameters = _pointers(["%context", *pointers])
    return module.define("define internal void ", f"({parameters}) noinline #0 {w.text()}", SHARER)


def _kernel(module: ModuleWriter, kernel: s.Kernel, local_bytes: int) -> str:
    """A parallel kernel is a task for the pool, with its pointers in a closure; a serial one takes them."""
    w = _Statements(module)
    is_wide = kernel.parameters > _MOST_ARGUMENTS
    buffers = [] if is_wide else [f"%p{index}" for index in range(kernel.parameters)]
    if is_wide:
        w.tables[Space.PARAMETER] = w.at_start("getelementptr ptr, ptr %closure, i64 1")
    if kernel.parallel or is_wide:
        parameters = "ptr %closure, i64 %begin, i64 %end, i64 %worker"
        context = [(1 + kernel.parameters, "%context")] * kernel.takes_context
        for index, name in [*enumerate(["%locals", *buffers]), *context]:
            slot = w.at_start(f"getelementptr ptr, ptr %closure, i64 {index}")
            w.prologue.append(f"{name} = load ptr, ptr {slot}")
        is_stored = isinstance(local_bytes, Size)
        stride = w.at_start(f"load i64, ptr {_stride_place(w, '%locals')}") if is_stored else local_bytes
        offset = w.at_start(f"mul i64 %worker, {stride}")
        w.prologue.append(f"%local = getelementptr i8, ptr %locals, i64 {offset}")
        w.counted(kernel.task, "%begin", "%end", 1, kernel.body, [(0, most(kernel.tasks))] * 2)
    else:
        parameters = _pointers([*["%context"] * kernel.takes_context, "%local", *buffers])
        if kernel.tasks == 1:
            w.let(kernel.task, 0)
            w.write(kernel.body)
        else:
            w.counted(kernel.task, "0", w.size(kernel.tasks), 1, kernel.body, [(0, most(kernel.tasks))] * 2)
    w.lines += ["ret void", *["interrupted:", "ret void"] * kernel.polls]
    inlining = "alwaysinline" if kernel.inline else "noinline"
    return module.define("define internal void ", f"({parameters}) {inlining} #0 {w.text()}")


def _routine(module: ModuleWriter, routine: s.Routine) -> str:
    if routine not in module.routines:
        w = _Statements(module)
        w.names.update((parameter, w.fresh()) for parameter in routine.parameters)
        w.write(routine.body)
        w.lines.append(f"ret {w.typed(routine.result)}")
        parameters = ", ".join(map(w.typed, routine.parameters))
        module.routines[routine] = module.define(
            f"define internal {type_of(routine.result)} ", f"({parameters}) noinline #0 {w.text()}"
        )
    return module.routines[routine]


def _procedure(module: ModuleWriter, procedure: s.Procedure) -> str:
    if procedure not in module.routines:
        w = _Statements(module)
        w.names.update((parameter, w.fresh()) for parameter in procedure.parameters)
        w.write(procedure.body)
        w.lines += ["ret void", *["interrupted:", "ret void"] * procedure.polls]
        pointers = _pointers(["%context", *(f"%p{index}" for index in range(procedure.buffers))])
        parameters = ", ".join([pointers, *map(w.typed, procedure.parameters)])
        rest = f"({parameters}) noinline #0 {w.text()}"
        module.routines[procedure] = module.define("define internal void ", rest, f"{procedure.name}_")
    return module.routines[procedure]
