from types import SimpleNamespace

import pytest

from irflow.cli import main
from tests.programs import ADD


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds `add.mlir`, and requires its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IRFLOW_TRACEBACK", "1")
    (tmp_path / "add.mlir").write_text(ADD)

    def cli(line, status=0):
        returned = main(line.split())
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return cli
