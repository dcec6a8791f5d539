"""The package as users install it: outside the checkout, with no compiler on the PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from systems import IS_WINDOWS

CHECKOUT = Path(__file__).parent.parent


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    repository, tools, environment = (tmp_path / name for name in ("repository", "tools", "venv"))
    shutil.copytree(CHECKOUT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, repository)
    if IS_WINDOWS:  # git has a folder to itself there
        tools = Path(shutil.which("git")).parent
    else:
        tools.mkdir()
        (tools / "git").symlink_to(shutil.which("git"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": str(tools), "ANYSHAPE_CACHE_MB": "0"}

    def run(*command, folder=tmp_path):
        return subprocess.check_output(command, cwd=folder, env=variables)

    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "All")):
        run("git", *arguments, folder=repository)
    run(sys.executable, "-m", "venv", environment)
    program = "Scripts/{}.exe" if IS_WINDOWS else "bin/{}"
    pip, anyshape = (environment / program.format(name) for name in ("pip", "anyshape"))
    run(pip, "wheel", "--no-deps", repository)
    (wheel,) = tmp_path.glob("anyshape-*-py3-none-any.whl")
    model = CHECKOUT / "tests" / "stored" / "format1" / "onnx.anyshape"
    for origin in (wheel, f"git+{repository.as_uri()}"):
        run(pip, "install", "--no-compile", origin)
        assert json.loads(run(anyshape, "demo", "--json"))["agrees"]
        run(anyshape, "explain", model, "--no-profile", "--html", "page.html")  # it has data files
        run(pip, "uninstall", "--yes", "anyshape")
        assert not anyshape.exists()
