"""Runs each page's ``python`` blocks as one script, and its ``bash`` blocks as another."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
INTERPRETERS = {"python": [sys.executable, "-W", "error"], "bash": ["bash", "-eu"]}


def script(page, language):
    """The page's code, on the lines where the page has it, so that tracebacks point there."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.M | re.S):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n"))
        code += textwrap.dedent(block[1])
    return code


@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(page, language, id=f"{page.stem}-{language}")
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for language in INTERPRETERS
        if script(page, language)
    ],
)
def test_examples(page, language, tmp_path):
    if "import torch" in script(page, language):
        pytest.importorskip("torch")  # `make torch` runs these
    file = tmp_path / f"{page.stem}_page"
    file.write_text(script(page, language), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "MPLBACKEND": "agg"}
    command = [*INTERPRETERS[language], file]
    assert subprocess.run(command, cwd=tmp_path, env=environment, timeout=300).returncode == 0
