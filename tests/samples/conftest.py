import sys

import pytest


@pytest.fixture
def printed(monkeypatch, capsys):
    def run(sample, *arguments):
        monkeypatch.setattr(sys, "argv", [sample.__file__, *map(str, arguments)])
        sample.main()
        return capsys.readouterr().out

    return run
