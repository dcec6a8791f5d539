"""Generated code keeps each system's rules for stacks and for calls into other libraries."""

import ctypes
import dataclasses
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from anyshape.backends.llvm.assembler import assemble, disassemble
from anyshape.backends.llvm.cells import nanoseconds
from anyshape.backends.llvm.ir import I64, PTR, Module
from anyshape.runtime.loader import Library
from anyshape.target import host_target, resolve_target


def native(module):
    library = Library(assemble(str(module), host_target()))
    function = ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("f"))
    function.library = library
    return function


def clock(target, is_precise):
    fn = Module(target).function("f", I64, [], exported=True)
    fn.ret(nanoseconds(fn, is_precise))
    return fn.module


def test_a_frame_of_many_pages_on_a_new_stack():
    """Windows grows a stack only when its pages are touched in order."""
    module = Module(host_target())
    inner = module.function("inner", I64, [PTR], optimised=False)
    inner.store(inner.parameters[0], inner.constant(7, I64))
    inner.ret(inner.load(inner.parameters[0], I64))
    fn = module.function("f", I64, [], exported=True)
    fn.ret(fn.call("inner", I64, [fn.stack(I64, 50_000)]))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(native(module)).result() == 7


@pytest.mark.parametrize("is_precise", [False, True])
def test_the_clocks_count_nanoseconds(is_precise):
    now, tick = native(clock(host_target(), is_precise)), 40e6
    before, start = time.monotonic_ns(), now()
    time.sleep(0.2)
    assert 0.2e9 - tick < now() - start < time.monotonic_ns() - before + tick


@pytest.mark.skipif("neon" in host_target().features, reason="needs LLVM's assembler for x86")
@pytest.mark.parametrize(
    ("triple", "function"),
    [
        ("x86_64-unknown-linux-gnu", "clock_gettime"),
        ("x86_64-pc-windows-msvc", "QueryUnbiasedInterruptTime"),
    ],
)
def test_the_target_decides_the_clock_and_it_may_be_far_away(triple, function):
    target = dataclasses.replace(resolve_target("cpu:x86-64"), triple=triple)
    listing = disassemble(str(clock(target, False)), target)
    assert re.findall(r"callq\s+(\S+)", listing) == [f"*{function}@GOTPCREL(%rip)"]
