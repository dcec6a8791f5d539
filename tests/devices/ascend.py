"""Exports a folder for Ascend, and runs it in Triton's interpreter or lowers it."""

import os
import subprocess
from typing import NamedTuple

import numpy as np
import pytest
import torch

from anyshape.api.ascend_export import export
from anyshape.api.entry import open_provider
from anyshape.backends.triton.ascend.shipped import launcher
from anyshape.compiler import Options


def exported(folder, model, feed, target="ascend910b"):
    export(open_provider(model, target, Options()), folder, feed)
    return folder


def lowered(folder):
    """Huawei's compilers need an environment of their own, whose Python `ASCEND_PYTHON` names."""
    if not (python := os.environ.get("ASCEND_PYTHON")):
        pytest.skip("Huawei's compilers are not installed: `make test-devices` runs this")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, folder / "self_check.py", "--lower"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


class Access(NamedTuple):
    verb: str  # load, store or add
    buffer: int
    elements: np.ndarray
    lanes: int


class Interpreted(launcher.Model):
    """The launcher, with the CPU for a device. It notes what its last call did."""

    def __init__(self, folder):
        self.launches, self.allocated = [], []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launcher, "load_kernels", lambda _: (folder / "kernels.py").read_text())
            super().__init__(folder, "cpu")

    def __call__(self, /, **inputs):
        self.launches, self.allocated = [], []
        return super().__call__(**inputs)

    def _allocate(self, size):
        self.allocated.append(size)
        return super()._allocate(size).fill_(0x7F)

    def launch(self, routine, programs, arguments):
        from devices import interpreter

        assert programs <= 64
        tensors = [x for x in arguments if torch.is_tensor(x)]
        accesses = [[] for _ in range(programs)]

        def trace(program, verb, addresses, lanes):
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                spans = [range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
                buffer = [low in span and high in span for span in spans].index(True)
                elements = (addresses.astype(np.int64) - spans[buffer][0]) // tensors[
                    buffer
                ].itemsize
                accesses[program].append(Access(verb, buffer, elements, lanes))

        source = self.kernels.replace("extra.ascend", "extra")
        numbers = [x.data_ptr() if torch.is_tensor(x) else x for x in arguments]
        name, signature = routine["name"], routine["signature"]
        interpreter.launch(source, name, signature, numbers, programs, lambda *_: None, trace)
        self.launches.append(accesses)
