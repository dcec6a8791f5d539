"""Runs a test file as a script, whose functions may then run as real gloo ranks on loopback."""

import datetime
import os
import subprocess
import sys
import tempfile

import pytest
import torch.distributed as dist
import torch.multiprocessing

LOOPBACK = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="names the loopback as POSIX does")


def run_script(path):
    folders = os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])
    environment = {**LOOPBACK, "PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run([sys.executable, path], env=environment, timeout=600)
    assert done.returncode == 0


def on_ranks(count, function):
    """The ranks are forked, so they import nothing, and have what this process has compiled."""

    def be_a_rank(rank):
        timeout = datetime.timedelta(seconds=300)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, count, rank)
        function(rank, count)
        dist.barrier()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(be_a_rank, nprocs=count, start_method="fork")
