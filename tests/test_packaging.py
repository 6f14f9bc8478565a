"""irflow installs with plain pip, and runs without Kompute, JAX or a compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_pip_install(form, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"CC": "false", "CXX": "false"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "venv", "env")
    requirement = f"git+{ROOT.as_uri()}"
    if form == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", ROOT)
        [requirement] = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
        assert packages == {"irflow", "irflow_runtime", "irflow_spirv"}
        assert {f"{package}/py.typed" for package in packages} <= set(names)
    run("env/bin/pip", "install", requirement)
    assert not {"kp", "jax"} & set(run("env/bin/pip", "list").split())
    shutil.copy(ROOT / "samples" / "softmax.mlir", tmp_path)
    assert "check passed" in run("env/bin/irflow", "run", "softmax.mlir", "--check")
    run("env/bin/irflow", "inspect", "softmax.mlir", "--html", "report.html")
