"""A stand-in for libcuda that records calls, enforces the driver's rules, and runs the kernels.

Device memory is host memory. Work waits in its stream until somebody synchronises, so a missing
synchronisation gives wrong results here too. A "cubin" is the routine's source.
"""

import ctypes
import itertools
import json
import struct
import threading
import traceback
from collections import defaultdict
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from devices import interpreter

from anyshape.backends.triton import cubins
from anyshape.runtime.cuda import driver
from anyshape.runtime.cuda.abi import Cubin

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, CAPTURE_UNSUPPORTED = 1, 2, 201, 900
SCRATCH_POINTERS, SHARED_BYTES = 2, 64 * 1024  # as Triton's kernels have
_P, _ATTRIBUTES = c_uint64, {16: 4, 75: 9, 76: 0, 97: 227 * 1024}
_CONTEXT, _RELAXED_CAPTURE = 0xC0, 2


class NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2, from cuda.h."""

    _fields_ = (
        ("function", _P),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", _P),
        *((name, _P) for name in ("extra", "kernel", "context")),
    )


def source_cubins(routines, device):
    """In place of `compile_routines`."""

    def cubin(routine):
        threads = 32 * routine.tuning.warps
        code = json.dumps([routine.source, routine.signature, threads]).encode()
        shared_bytes = SHARED_BYTES * ("tl.dot" in routine.source)
        count = len(routine.signature) + SCRATCH_POINTERS
        return Cubin(routine.name, code, threads, shared_bytes, count, 12)

    return list(map(cubin, routines))


def install(replace=setattr):
    """Puts a new stand-in in the driver's place, and leaves Triton's compiler out."""
    stand_in = StandIn()
    replace(driver, "open_library", lambda: stand_in)
    replace(cubins, "compile_routines", source_cubins)
    return stand_in


def _put(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def call(*parameters, needs_context=True, capturable=True):
    def declare(method):
        method.driver_call = parameters, needs_context, capturable
        return method

    return declare


class StandIn:
    def __init__(self):
        self.calls = []  # names
        self.launched = []  # (routine's name, programs, stream)
        self.faults = []  # broken rules
        self.blocks = {}  # address: array
        self.free_bytes = 1 << 32
        self.failing = {}  # name: the error that it gives next
        self.captures = {}  # stream: its work
        self.objects, self._handles = {}, itertools.count(0x1000, 8)
        self._streams, self._running = defaultdict(list), threading.RLock()
        self._local = threading.local()
        self._text = ctypes.create_string_buffer(b"the stand-in refused")
        for name, method in vars(StandIn).items():
            if hasattr(method, "driver_call"):
                setattr(self, name, self._exported(name, method))

    def _exported(self, name, method):
        parameters, needs_context, capturable = method.driver_call

        def entry(*arguments):
            self.calls.append(name)
            try:
                assert self.contexts or not needs_context, "no context is current"
                is_relaxed = capturable == "if relaxed" and self._mode == _RELAXED_CAPTURE
                assert capturable is True or is_relaxed or not self.captures, "it voids a capture"
                return self.failing.pop(name, 0) or method(self, *arguments) or 0
            except Exception:
                self.faults.append(f"{name}: {traceback.format_exc()}")
                return INVALID_VALUE

        callback = ctypes.CFUNCTYPE(c_int, *parameters)(entry)
        # As a library gives it: without types, which the caller must declare.
        bare = type("Function", (ctypes._CFuncPtr,), {"_flags_": ctypes._FUNCFLAG_CDECL})
        function = ctypes.cast(callback, bare)
        function.restype, function.callback = c_int, callback
        return function

    @property
    def contexts(self):
        return self._local.__dict__.setdefault("contexts", [])

    def _new(self, pointer, thing):
        self.objects[handle := next(self._handles)] = thing
        _put(pointer, handle)

    def adopt(self, array):
        """Makes the bytes of `array` device memory."""
        if array.size:
            self.blocks[array.ctypes.data] = array

    def _check(self, addresses, width):
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max()) + width
            inside = any(a <= low and high <= a + x.nbytes for a, x in list(self.blocks.items()))
            assert inside, "an access outside device memory"

    def _check_range(self, address, size):
        assert size > 0, "an empty copy"
        self._check(np.array([address], np.uint64), size)

    def _enqueue(self, stream, work):
        key = (stream, threading.get_ident() if stream == 2 else 0)
        self.captures.get(stream, self._streams[key]).append(work)

    def drain(self, stream=None):
        with self._running:
            for key, queue in list(self._streams.items()):
                while queue and stream in (None, key[0]):
                    queue.pop(0)()

    def _launch(self, function, grid, block, shared_bytes, parameters):
        """Copies the arguments now, as the driver does."""
        kernel = self.objects[function]
        assert 0 < grid[0] < 2**31 and list(grid[1:]) == [1, 1]
        assert list(block) == [kernel["threads"], 1, 1]
        assert shared_bytes == SHARED_BYTES * ("tl.dot" in kernel["source"])
        assert shared_bytes <= kernel["shared_bytes"], "too much shared memory"
        signature = kernel["signature"]
        pointers = (c_void_p * (len(signature) + SCRATCH_POINTERS)).from_address(parameters)
        arguments = [struct.unpack("q", ctypes.string_at(p, 8))[0] for p in pointers]
        assert arguments[len(signature) :] == [0] * SCRATCH_POINTERS
        for kind, argument in zip(signature.values(), arguments, strict=False):
            assert not kind.startswith("*") or argument % 16 == 0, "a pointer is not aligned"
        name, programs = kernel["name"], grid[0]

        def run(stream):
            assert kernel["module"] in self.objects, "the module was unloaded"
            self.launched.append((name, programs, stream))
            interpreter.launch(kernel["source"], name, signature, arguments, programs, self._check)

        return run

    def _node(self, pointer):
        node = NodeParameters.from_address(pointer)
        assert not (node.extra or node.kernel or node.context)
        dimensions = list(node.grid), list(node.block), node.shared_bytes
        return self._launch(node.function, *dimensions, node.parameters)

    @call(c_uint, needs_context=False)
    def cuInit(self, flags):
        assert flags == 0

    @call(_P, needs_context=False)
    def cuDriverGetVersion(self, result):
        _put(result, 13000, c_int)

    @call(c_int, _P, needs_context=False)
    def cuGetErrorString(self, code, result):
        _put(result, ctypes.addressof(self._text))

    @call(_P, c_int, needs_context=False)
    def cuDeviceGet(self, result, number):
        _put(result, number, c_int)

    @call(_P, c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, result, attribute, device):
        _put(result, _ATTRIBUTES[attribute], c_int)

    @call(_P, c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, result, device):
        _put(result, _CONTEXT)

    @call(_P, needs_context=False)
    def cuCtxGetDevice(self, result):
        return _put(result, 0, c_int) if self.contexts else INVALID_CONTEXT

    @call(_P, needs_context=False)
    def cuCtxPushCurrent_v2(self, context):
        assert context == _CONTEXT
        self.contexts.append(context)

    @call(_P)
    def cuCtxPopCurrent_v2(self, result):
        _put(result, self.contexts.pop())

    @property
    def _mode(self):
        return getattr(self._local, "mode", 0)

    @call(_P, needs_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._local.mode = self._mode, c_int.from_address(mode).value
        _put(mode, before, c_int)

    @call(_P, c_char_p)
    def cuModuleLoadData(self, result, image):
        self._new(result, json.loads(image))

    @call(_P, _P, c_char_p)
    def cuModuleGetFunction(self, result, module, name):
        kernel = dict(zip(("source", "signature", "threads"), self.objects[module], strict=True))
        assert f"def {name.decode()}(" in kernel["source"]
        self._new(result, kernel | {"name": name.decode(), "module": module, "shared_bytes": 49152})

    @call(_P, capturable="if relaxed")
    def cuModuleUnload(self, module):
        self.drain()
        del self.objects[module]

    @call(_P, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= _ATTRIBUTES[97]
        self.objects[function]["shared_bytes"] = value

    @call(_P, c_size_t, capturable=False)
    def cuMemAlloc_v2(self, result, size):
        assert size > 0
        if size > self.free_bytes:
            return OUT_OF_MEMORY
        raw = np.full(size + 256, 0xFF, np.uint8)  # all NaN
        block = raw[-raw.ctypes.data % 256 :][:size]
        self.adopt(block)
        return _put(result, block.ctypes.data)

    @call(_P, capturable="if relaxed")
    def cuMemFree_v2(self, address):
        self.drain()
        del self.blocks[address]

    @call(_P, c_size_t, c_uint, capturable=False)
    def cuMemHostAlloc(self, result, size, flags):
        assert flags & 2, "kernels cannot reach it"
        return StandIn.cuMemAlloc_v2(self, result, size)

    @call(_P, _P, c_uint)
    def cuMemHostGetDevicePointer_v2(self, result, address, flags):
        _put(result, address)

    @call(_P, capturable="if relaxed")
    def cuMemFreeHost(self, address):
        self.drain()
        del self.blocks[address]

    @call(_P, _P, c_size_t, _P, capturable=False)
    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self._check_range(target, size)
        data = ctypes.string_at(source, size)
        self._enqueue(stream, lambda: ctypes.memmove(target, data, size))

    @call(_P, _P, c_size_t, _P, capturable=False)
    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        self._check_range(source, size)
        self._enqueue(stream, lambda: ctypes.memmove(target, source, size))

    @call(_P, _P, c_size_t, _P)
    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        def copy():
            self._check_range(source, size)
            self._check_range(target, size)
            ctypes.memmove(target, source, size)

        self._enqueue(stream, copy)

    @call(_P, capturable=False)
    def cuStreamSynchronize(self, stream):
        self.drain(stream)

    @call(_P, _P)
    def cuStreamIsCapturing(self, stream, result):
        _put(result, stream in self.captures, c_int)

    @call(_P, *[c_uint] * 7, _P, _P, _P)
    def cuLaunchKernel(self, function, *rest):
        *dimensions, shared_bytes, stream, parameters, extra = rest
        assert not extra
        run = self._launch(function, dimensions[:3], dimensions[3:], shared_bytes, parameters)
        self._enqueue(stream, lambda: run(stream))

    @call(_P, c_uint)
    def cuGraphCreate(self, result, flags):
        self._new(result, {})

    @call(_P, _P, _P, c_size_t, _P)
    def cuGraphAddKernelNode_v2(self, result, graph, before, count, parameters):
        nodes = self.objects[graph]
        assert bool(before) == bool(count)
        assert [c_uint64.from_address(before + 8 * n).value for n in range(count)] == [*nodes][-1:]
        nodes[handle := next(self._handles)] = self._node(parameters)
        _put(result, handle)

    @call(_P, _P, c_uint64)
    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._new(result, (graph, dict(self.objects[graph])))

    @call(_P, _P, _P)
    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, parameters):
        graph, nodes = self.objects[executable]
        assert node in self.objects[graph]
        nodes[node] = self._node(parameters)

    @call(_P, _P)
    def cuGraphLaunch(self, executable, stream):
        runs = list(self.objects[executable][1].values())
        self._enqueue(stream, lambda: [run(stream) for run in runs])

    @call(_P)
    def cuGraphExecDestroy(self, executable):
        del self.objects[executable]

    @call(_P)
    def cuGraphDestroy(self, graph):
        del self.objects[graph]
