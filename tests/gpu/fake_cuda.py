"""Stands in for NVIDIA's driver library, under the real cuda-bindings. Kernels run on the processor.

It follows the driver's documentation, strictly: work waits in its stream until something makes it run, a call
needs a current context, and an address must be in a live allocation. It shows that we use the interface as it
is documented, and nothing about a real driver.
"""

import collections
import ctypes
import functools
import itertools
import subprocess
import tempfile
import threading
import traceback
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from gpu import cuda_on_cpu

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, NOT_READY, LAUNCH_FAILED = 1, 2, 100, 201, 600, 719
MEMORY_BYTES, SHARED_BYTES = 256 << 20, 163 << 10
_ATTRIBUTES = {1: 1024, 10: 32, 13: 1410000, 16: 2, 36: 1215000, 37: 5120, 75: 8, 76: 0, 97: SHARED_BYTES}
_NO_CONTEXT = "cuInit", "cuDevice", "cuCtxPush"
_LIBRARY = """
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** found, int version, unsigned long long flags, int* status) {
  *found = find(name);
  return 0;
}
"""
_P, _SIGNATURES = c_uint64, {}


class Refusal(Exception):
    pass


class _KernelNode(ctypes.Structure):
    _fields_ = (("function", _P), ("shape", c_uint * 7), ("arguments", _P), ("extra", _P))


class _Side(ctypes.Structure):
    _fields_ = (("start", _P * 4), ("type", c_int), ("host", _P), ("device", _P), ("rest", _P * 4))


class _CopyNode(ctypes.Structure):
    _fields_ = (("source", _Side), ("destination", _Side), ("shape", _P * 3))


def takes(*types):
    def note(function):
        _SIGNATURES[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)
        return function

    return note


def _give(address, value, type=_P):
    type.from_address(address).value = value


def _need(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


class FakeDriver:
    def __init__(self):
        self.calls = collections.Counter()
        self.failing = {}  # The status that a function is to give.
        self.faults = []  # Misuse, which no test may leave behind.
        self.memory, self.objects = {}, {}
        self.pending = collections.defaultdict(collections.deque)  # By stream.
        self._handles, self._thread, self._lock = (
            itertools.count(0x1000),
            threading.local(),
            threading.RLock(),
        )

    @functools.cache  # noqa: B019
    def callback(self, name):
        def checked(*arguments):
            self.calls[name] += 1
            try:
                with self._lock:
                    if name in self.failing:
                        return self.failing[name]
                    _need(name.startswith(_NO_CONTEXT) or self.depth, INVALID_CONTEXT)
                    return getattr(self, name)(*arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {traceback.format_exc()}")
                return error.args[0] if isinstance(error, Refusal) else LAUNCH_FAILED

        return _SIGNATURES[name](checked)

    @property
    def depth(self):
        return getattr(self._thread, "depth", 0)

    def _new(self, out, thing):
        _give(out, handle := next(self._handles))
        self.objects[handle] = thing

    def _room(self, address):
        """The bytes from here to the end of its allocation."""
        ends = [at + x.size for at, x in list(self.memory.items()) if at <= address <= at + x.size]
        _need(ends)
        return ends[0] - address

    def finish(self, stream):
        while self.pending[stream]:
            self.pending[stream].popleft()()

    def allocate(self, nbytes):
        memory = np.full(nbytes + 512, 0xFF, np.uint8)
        part = memory[-memory.ctypes.data % 256 :][:nbytes]
        self.memory[part.ctypes.data] = part
        return part.ctypes.data

    def _copy(self, destination, source, nbytes, *on_device):
        def run():
            _need(all(self._room(address) >= nbytes for address in on_device))
            ctypes.memmove(destination, source, nbytes)

        return run

    def _launch(self, function, shape, arguments):
        module, name, attributes = self.objects[function]
        blocks, *_, threads, _, _, shared_bytes = shape
        _need([*shape[1:3], *shape[4:6]] == [1] * 4 and shared_bytes <= attributes.get(8, 48 << 10))
        kernels = self.objects[module]
        pointers = [_P.from_address(x).value for x in (_P * kernels.parameters[name]).from_address(arguments)]
        return lambda: self.objects[module].launch(
            name, blocks, threads, shared_bytes, pointers, [*map(self._room, pointers)]
        )

    @takes(c_uint)
    def cuInit(self, flags):
        _need(flags == 0)

    @takes(_P)
    def cuDeviceGetCount(self, out):
        _give(out, 1, c_int)

    @takes(_P, c_int)
    def cuDeviceGet(self, out, ordinal):
        _give(out, ordinal, c_int)

    @takes(_P, c_int, c_int)
    def cuDeviceGetName(self, out, length, device):
        ctypes.memmove(out, b"Fake GPU\0", 9)

    @takes(_P, c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        _give(out, _ATTRIBUTES[attribute], c_int)

    @takes(_P, c_int)
    def cuDeviceTotalMem(self, out, device):
        _give(out, MEMORY_BYTES)

    @takes(_P, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        self._new(out, "context")

    @takes(_P)
    def cuCtxPushCurrent(self, context):
        _need(self.objects[context] == "context")
        self._thread.depth = self.depth + 1

    @takes(_P)
    def cuCtxPopCurrent(self, out):
        self._thread.depth -= 1

    @takes()
    def cuCtxSynchronize(self):
        for stream in list(self.pending):
            self.finish(stream)

    @takes(_P, c_uint)
    def cuStreamCreate(self, out, flags):
        self._new(out, "stream")

    @takes(_P)
    def cuStreamSynchronize(self, stream):
        self.finish(stream)

    @takes(_P, _P, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.pending[stream].append(functools.partial(self.finish, self.objects[event]["stream"]))

    @takes(_P, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(out, {})

    @takes(_P, _P)
    def cuEventRecord(self, event, stream):
        (record := self.objects[event])["stream"] = stream
        self.pending[stream].append(lambda: record.update(time=next(self._handles)))

    @takes(_P, _P, _P)
    def cuEventElapsedTime(self, out, first, second):
        _give(out, self.objects[second]["time"] - self.objects[first]["time"], c_float)

    @takes(_P)
    def cuEventDestroy(self, event):
        del self.objects[event]

    @takes(_P, c_size_t)
    def cuMemAlloc(self, out, nbytes):
        _need(nbytes)
        if nbytes + sum(x.size for x in list(self.memory.values())) > MEMORY_BYTES:
            return OUT_OF_MEMORY
        return _give(out, self.allocate(nbytes))

    @takes(_P)
    def cuMemFree(self, address):
        del self.memory[address]

    @takes(_P, _P, c_size_t, _P)
    def cuMemcpyHtoDAsync(self, destination, source, nbytes, stream):
        self.pending[stream].append(self._copy(destination, source, nbytes, destination))

    @takes(_P, _P, c_size_t, _P)
    def cuMemcpyDtoHAsync(self, destination, source, nbytes, stream):
        self.pending[stream].append(self._copy(destination, source, nbytes, source))

    @takes(_P, _P, c_size_t, _P)
    def cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        self.pending[stream].append(self._copy(destination, source, nbytes, source, destination))

    @takes(_P, c_char_p)
    def cuModuleLoadData(self, out, source):
        self._new(out, cuda_on_cpu.build(source.decode()))

    @takes(_P)
    def cuModuleUnload(self, module):
        del self.objects[module]

    @takes(_P, _P, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        _need(name.decode() in self.objects[module].parameters)
        self._new(out, (module, name.decode(), {}))

    @takes(_P, c_int, _P)
    def cuFuncGetAttribute(self, out, attribute, function):
        module, name, _ = self.objects[function]
        _give(out, {0: self.objects[module].max_threads[name]}[attribute], c_int)

    @takes(_P, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        _need(attribute == 8 and value <= SHARED_BYTES)
        self.objects[function][2][attribute] = value

    @takes(_P, *[c_uint] * 7, _P, _P, _P)
    def cuLaunchKernel(self, function, *rest):
        *shape, stream, arguments, extra = rest
        _need(not extra)
        self.pending[stream].append(self._launch(function, shape, arguments))

    @takes(_P, c_uint)
    def cuGraphCreate(self, out, flags):
        self._new(out, {})

    def _add_node(self, out, graph, before, count, work):
        nodes = self.objects[graph]
        _need([_P.from_address(before + 8 * at).value for at in range(count)] == list(nodes)[-1:])
        _give(out, handle := next(self._handles))
        nodes[handle] = work

    @takes(_P, _P, _P, c_size_t, _P)
    def cuGraphAddKernelNode(self, out, graph, before, count, parameters):
        node = _KernelNode.from_address(parameters)
        _need(not node.extra)
        self._add_node(
            out, graph, before, count, self._launch(node.function, list(node.shape), node.arguments)
        )

    @takes(_P, _P, _P, c_size_t, _P, _P)
    def cuGraphAddMemcpyNode(self, out, graph, before, count, parameters, context):
        node = _CopyNode.from_address(parameters)
        ends, (nbytes, *others) = (node.destination.device, node.source.device), node.shape
        _need(others == [1, 1] and node.source.type == node.destination.type == 2)
        _need(self.objects[context] == "context")
        self._add_node(out, graph, before, count, self._copy(*ends, nbytes, *ends))

    @takes(_P, _P, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, list(self.objects[graph].values()))

    @takes(_P, _P)
    def cuGraphLaunch(self, executable, stream):
        self.pending[stream].extend(self.objects[executable])

    @takes(_P)
    def cuGraphDestroy(self, graph):
        del self.objects[graph]

    @takes(_P)
    def cuGraphExecDestroy(self, executable):
        del self.objects[executable]


@functools.cache
def has_real_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def install():
    """For the rest of the process. A module is then its source, not a cubin. None if there is a real driver."""
    if has_real_driver():
        return None
    driver = FakeDriver()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"
        subprocess.run(["gcc", *flags, "-o", path], input=_LIBRARY, text=True, check=True)
        library = ctypes.CDLL(str(path))

    @ctypes.CFUNCTYPE(c_void_p, c_char_p)
    def find(name):
        return (
            ctypes.cast(driver.callback(name.decode()), c_void_p).value
            if name.decode() in _SIGNATURES
            else None
        )

    driver.kept = library, find
    c_void_p.in_dll(library, "find").value = ctypes.cast(find, c_void_p).value
    from tensorweld.backends.gpu.runtime.cuda import CudaDevice

    CudaDevice.build = lambda self, source: source.encode() + b"\0"
    return driver
