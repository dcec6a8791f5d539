"""Compiles routines to cubins, in parallel processes and through the disk cache. Needs no GPU."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from anyshape.backends.triton.routines import Routine
from anyshape.errors import Error
from anyshape.runtime.cuda.abi import Cubin
from anyshape.runtime.system.cores import default_threads
from anyshape.storage import cache
from anyshape.target import Device

_MOST_WORKERS = 16
_LONGEST_REPORT = 4000


def compile_routines(routines: Sequence[Routine], device: Device) -> list[Cubin]:
    """A cubin for each routine. Equal routines are compiled once, and share one object."""
    jobs = [(_job(routine, device), routine.source) for routine in routines]
    triton = _triton_identity() if jobs else ""
    keys = {job: "\n".join([triton, *job]) for job in jobs}
    found = {job: data for job, key in keys.items() if (data := cache.fetch_bytes(key))}
    # Matmuls take longest to compile, so they start first and none is left to the end.
    missing = sorted(keys.keys() - found.keys(), key=lambda job: ("tl.dot" not in job[1], job))
    found |= zip(missing, _run_workers(missing), strict=True)
    cache.store_bytes({keys[job]: found[job] for job in missing})
    cubins = {}
    for job, data in found.items():
        launch, _, code = data.partition(b"\n")
        cubins[job] = Cubin(json.loads(job[0])["name"], code, **json.loads(launch))
    return [cubins[job] for job in jobs]


def _job(routine: Routine, device: Device) -> str:
    options = routine.tuning._asdict()
    machine = {"capability": int(device.name[3:]), "shared_bytes": device.buffer_bytes}
    return json.dumps({"name": routine.name, "signature": routine.signature} | options | machine)


def _triton_identity() -> str:
    """A cache key for Triton. Importing it would take a second and load a second LLVM."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise Error("compiling for a GPU needs Triton 3.6 or later: pip install 'triton>=3.6'")
    return f"{spec.origin} {os.stat(spec.origin).st_mtime_ns}"


def _run_workers(jobs: Sequence[tuple[str, str]]) -> list[bytes]:
    with tempfile.TemporaryDirectory(prefix="anyshape-") as name:
        folder = Path(name)
        paths = [folder / f"{number:05}" for number in range(len(jobs))]
        for path, (job, source) in zip(paths, jobs, strict=True):
            path.with_suffix(".py").write_text(source)
            path.with_suffix(".job").write_text(job)
        # Triton's switches, such as that for its interpreter, are not meant for these kernels.
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("TRITON_") or key.endswith("_PATH")
        }
        environment["TRITON_CACHE_DIR"] = str(folder / "cache")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), name]
        with (folder / "log").open("w+") as log:
            workers: list[subprocess.Popen[bytes]] = []
            try:
                for _ in range(min(len(jobs), default_threads(), _MOST_WORKERS)):
                    workers.append(
                        subprocess.Popen(command, env=environment, stdout=log, stderr=log)
                    )
                if status := next(filter(None, (worker.wait() for worker in workers)), 0):
                    report = (folder / "log").read_text(errors="replace")[-_LONGEST_REPORT:]
                    ending = f"its process ended with status {status}"  # all there is, if killed
                    raise Error(f"Triton could not compile a kernel:\n{report or ending}")
            finally:
                for worker in workers:
                    worker.kill()
                    worker.wait()
        return [path.with_suffix(".cubin").read_bytes() for path in paths]
