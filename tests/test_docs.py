"""The manual's examples run: each page's Python blocks in order, and the `irflow` commands in its shell blocks."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from irflow.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\.venv/bin/)?irflow (.*)", re.MULTILINE)
OPTIONAL = {"torch", "torch_mlir", "onnx", "transformers"}


def only_names_files_that_exist(words):
    """A command on the reader's own `model.onnx` cannot be run."""
    return len(words) < 2 or words[1].startswith("-") or Path(words[1]).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IRFLOW_CACHE_DIR", str(tmp_path / "cache"))
    text, names = page.read_text(), {"__name__": "example"}
    for package in sorted(OPTIONAL.intersection(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE))):
        pytest.importorskip(package)
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec"), names)
            continue
        for line in COMMAND.findall(block[2].replace("\\\n", " ")):
            if only_names_files_that_exist(words := shlex.split(line, comments=True)):
                assert main(words) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!\w+:)([^)#]+)", prose))
