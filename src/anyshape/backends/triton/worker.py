"""A script that compiles the jobs in a folder to cubins. Several workers share one folder.

It imports nothing of anyshape, and only it imports Triton.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_job(source: Path, job: dict[str, Any]) -> tuple[bytes, dict[str, int]]:
    spec = importlib.util.spec_from_file_location(f"routine{source.stem}", source)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    signature = job["signature"]
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    program = ASTSource(getattr(module, job["name"]), signature, {}, aligned)
    for stages in range(job["stages"], 0, -1):
        options = {
            "num_warps": job["warps"],
            "num_stages": stages,
            "enable_fp_fusion": job["contracts"],
            "enable_reflect_ftz": job["flushes"],
            "maxnreg": job["registers"],
        }
        kernel = triton.compile(program, GPUTarget("cuda", job["capability"], 32), options)
        if kernel.metadata.shared <= job["shared_bytes"]:
            return kernel.asm["cubin"], launch_of(kernel, len(signature))
    raise RuntimeError(f"it needs {kernel.metadata.shared} bytes of shared memory")


def launch_of(kernel: Any, declared: int) -> dict[str, int]:
    """The launch parameters of `kernel`. Raises if it needs more than a plain launch.

    A plain launch passes null for the parameters that Triton appends.
    """
    metadata = kernel.metadata
    head = re.search(r"\.entry\s+\w+\s*\(([^)]*)\)", kernel.asm["ptx"])
    types = re.findall(r"\.param\s+\.(\w+)", head[1] if head else "")
    if len(types) < declared or any(type[1:] != "64" for type in types):
        raise RuntimeError(f"its parameters are {types}, not {declared} or more of 64 bits")
    needs = "global_scratch_size profile_scratch_size launch_cooperative_grid launch_pdl"
    if wanted := [name for name in needs.split() if getattr(metadata, name, 0)]:
        raise RuntimeError(f"it needs {wanted}")
    (ptx,) = re.findall(r"^\.version (\d+)", kernel.asm["ptx"], re.MULTILINE)
    return {
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "parameters": len(types),
        "cuda": int(ptx) + 4,  # Triton writes its assembler's newest PTX, and PTX 8 is CUDA 12's
    }


def main(folder: Path) -> None:
    for source in sorted(folder.glob("*.py")):
        try:
            job = source.with_suffix(".job").rename(source.with_suffix(".taken"))
        except FileNotFoundError:  # another worker has it
            continue
        cubin, launch = compile_job(source, json.loads(job.read_text()))
        source.with_suffix(".cubin").write_bytes(json.dumps(launch).encode() + b"\n" + cubin)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
