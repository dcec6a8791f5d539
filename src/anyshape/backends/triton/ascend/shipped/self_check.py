"""Checks the model in this folder.

    python self_check.py            runs it on the NPU, and compares with NumPy's results
    python self_check.py --lower    needs no NPU: takes each kernel through buffer planning

--lower needs triton-ascend, and bishengir-compile from CANN or from the package ascendnpu-ir.
"""

import argparse
import importlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4}  # of the relative L2 error


def compare(model: Any, folder: Path = FOLDER) -> list[str]:
    """A message for each output that differs from `check.npz`, which holds tensors as bytes."""
    import numpy as np
    import torch

    def tensor(data: Any, name: str, port: dict[str, Any]) -> Any:
        dtype, shape = getattr(torch, port["dtype"]), data[f"{name} shape"].tolist()
        flat = (
            torch.from_numpy(data[name]).view(dtype) if all(shape) else torch.empty(0, dtype=dtype)
        )
        return flat.reshape(shape)

    faults, inputs, outputs = [], model.program["inputs"], model.program["outputs"]
    with np.load(folder / "check.npz") as data:
        results = model(**{p["name"]: tensor(data, f"input {n}", p) for n, p in enumerate(inputs)})
        for number, port in enumerate(outputs):
            got, want = results[port["name"]].cpu(), tensor(data, f"output {number}", port)
            if got.shape != want.shape:
                faults.append(f"{port['name']} has shape {list(got.shape)}, not {list(want.shape)}")
            elif not _agree(got, want, _TOLERANCES.get(port["dtype"])):
                faults.append(f"{port['name']} differs")
    return faults


def _agree(got: Any, want: Any, tolerance: float | None) -> bool:
    if tolerance is None:
        return bool(got.equal(want))
    got, want, is_finite = got.double(), want.double(), want.isfinite()
    error, norm = (got - want)[is_finite].norm(), want[is_finite].norm()
    rest_agrees = got[~is_finite].allclose(want[~is_finite], equal_nan=True)
    return bool(rest_agrees and error <= tolerance * norm)


def lower(program: dict[str, Any]) -> list[str]:
    """The kernels that do not reach HIVM, or that overflow a buffer."""
    kernels, faults = importlib.import_module("kernels"), []
    if (package := importlib.util.find_spec("ascendnpuir")) and package.origin:
        os.environ["PATH"] += os.pathsep + str(Path(package.origin).with_name("bin"))
    launched = [own for each in (program, *program["operators"]) for own in each["kernels"]]
    routines = {routine["name"]: routine for own in launched for routine in own}
    for name, routine in routines.items():
        try:
            _to_hivm(_to_linalg(getattr(kernels, name), routine["signature"]), program["chip"])
        except Exception as error:  # the compilers raise many kinds
            detail = getattr(error, "stderr", None) or error
            faults.append(f"{name}: {str(detail)[:2000]}")
        else:
            print(f"{name} lowers to HIVM for {program['chip']}")
    return faults


def _to_linalg(function: Any, signature: dict[str, str]) -> str:
    """The first stages of `triton.compile`, which as a whole needs CANN."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    backend = make_backend(GPUTarget("npu", "Ascend910B2", 0))
    options, context, stages = backend.parse_options({}), ir.context(), dict[str, Any]()
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    metadata, source = dict(vars(options)), ASTSource(function, signature, {})
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    return str(stages["ttadapter"](stages["ttir"](module, metadata), metadata))


def _to_hivm(linalg: str, chip: str) -> None:
    """Lowers to HIVM. The exit status is ignored: without CANN the last step always fails."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = (
            f"bishengir-compile kernel.mlir --target={chip} --enable-auto-multi-buffer=true "
            "--enable-hfusion-compile --enable-triton-kernel-compile --save-temps=out -o kernel"
        )
        done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
        said = done.stdout + done.stderr
        # The compiler also reports an overflow that it avoided by giving up double buffering.
        if overflow := re.search(r"\w+ overflow.*", said):
            raise RuntimeError(overflow[0])
        if not Path(folder, "out", "module.hivm.opt.mlir").exists():
            raise RuntimeError(said)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lower", action="store_true")
    parser.add_argument("--device", default="npu", help="such as npu:1")
    arguments = parser.parse_args()
    if arguments.lower:
        faults = lower(json.loads((FOLDER / "program.json").read_text()))
    else:
        launcher = importlib.import_module("launcher")
        faults = compare(launcher.Model(FOLDER, arguments.device))
    print(*faults or ["The self-check passed."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
