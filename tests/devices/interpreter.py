"""Runs a routine's source in Triton's interpreter, on addresses, with that interpreter mended.

Its bfloat16 arithmetic is wrong, and it has no libdevice. 3.6 cannot loop with NumPy 2.4, and its
plain maximum and minimum keep a NaN, which a GPU's skip.
Triton is patched only during a launch, so `TRITON_INTERPRET` need not be set for the process.
"""

import functools
import hashlib
import linecache
import sys
import types

import ml_dtypes
import numpy as np
import triton.language as tl
from devices import tracing
from triton.language import core  # noqa: F401  (`_patch_lang` looks for it here)
from triton.runtime import JITFunction, interpreter

_Handle, _builder = interpreter.TensorHandle, interpreter.interpreter_builder
_TYPES = {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}
_NUMPY_NAMES = {"pow": "power", "rint": "rint", "fmod": "fmod"}


def _bfloats(handle):
    return handle.data.view(ml_dtypes.bfloat16).astype(np.float32)


def _mend():
    kind = type(_builder)
    cast, dot, patch_tensor = kind.cast_impl, kind.create_dot, interpreter._patch_lang_tensor

    def cast_impl(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            return cast(self, _Handle(_bfloats(source), tl.float32), target)
        if target.scalar == tl.bfloat16:
            return _Handle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, source, target)

    def create_dot(self, a, b, *rest):
        if a.dtype.scalar == tl.bfloat16:
            a, b = (_Handle(_bfloats(x), tl.float32) for x in (a, b))
        return dot(self, a, b, *rest)

    def create_splat(self, type, scalar):  # or a comparison would get the type of its operands
        return _Handle(np.full(type.shape, scalar.data.flat[0]), scalar.dtype.scalar)

    def patch_lang_tensor(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    kind.cast_impl, kind.create_dot, kind.create_splat = cast_impl, create_dot, create_splat
    kind.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    kind.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    kind.get_bf16 = lambda self, x: cast_impl(self, self.get_fp32(x), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_lang_tensor
    # It only feeds assertions that are off, and takes half the time.
    object.__setattr__(_builder.options, "sanitize_overflow", False)


_mend()
tracing.install()


class _Libdevice:
    def __getattr__(self, name):
        function = getattr(np, _NUMPY_NAMES.get(name, name))

        def call(*operands):
            data = function(*(x.handle.data for x in operands))
            return tl.tensor(_Handle(data, operands[0].dtype), operands[0].type)

        return call


@functools.cache
def function_of(source, name):
    module_name = f"routine_{hashlib.sha1(source.encode()).hexdigest()}"
    file = f"<{module_name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    module = sys.modules[module_name] = types.ModuleType(module_name)
    exec(compile(source, file, "exec"), module.__dict__)
    module.libdevice = _Libdevice()
    return getattr(module, name).fn


def _argument(kind, number):
    if not kind.startswith("*"):
        return tl.tensor(_Handle(np.array([number], np.int64), tl.int64), tl.int64)
    prefix = kind[1:].rstrip("0123456789")
    pointer = tl.pointer_type(getattr(tl, _TYPES[prefix] + kind[1 + len(prefix) :]))
    return tl.tensor(_Handle(np.array([number], np.uint64), pointer), pointer)


def launch(source, name, signature, arguments, programs, check_addresses, trace=None):
    """`check_addresses(addresses, bytes)` sees each access first. Programs run in a mixed order.

    `trace(program, verb, addresses, lanes)` also learns who accesses them, and in how big a block.
    """
    function, kind = function_of(source, name), type(_builder)

    def guarded(verb, method, pointers_at, mask_at):
        def access(*given, **named):
            pointers, mask = given[pointers_at], given[mask_at].data.astype(bool)
            width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
            check_addresses(addresses, width)
            if trace:
                trace(_builder.grid_idx[0], verb, addresses, pointers.data.size)
            return method(_builder, *given, **named)

        return access

    _builder.create_masked_load = guarded("load", kind.create_masked_load, 0, 1)
    _builder.create_masked_store = guarded("store", kind.create_masked_store, 0, 2)
    _builder.create_atomic_rmw = guarded("add", kind.create_atomic_rmw, 1, 3)
    scope = interpreter._patch_lang(_argument)  # any function of this module
    scope.set_attr(JITFunction, "__call__", lambda self, *given, **named: self.fn(*given, **named))
    try:
        values = list(map(_argument, signature.values(), arguments))
        _builder.set_grid_dim(programs, 1, 1)
        with np.errstate(all="ignore"):
            for number in np.random.default_rng(programs).permutation(programs):
                _builder.set_grid_idx(int(number), 0, 0)
                function(*values)
    finally:
        scope.restore()
