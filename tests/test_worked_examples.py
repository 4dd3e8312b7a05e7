import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "examples" / "worked_examples.py"


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("tiny", "0.635417 0.635417 0.781250 1.687500"),
        ("prostate", "0.014 0.096 0.243 0.309 0.221 0.092 0.022 0.003"),
        ("circulant", "11.215114 2.821083"),
        ("gamma_spectrum", "0.036586 40.000000 5.922110"),
        ("thresholds", "0.326363 0.721037"),
    ],
)
def test_prints_the_published_values_and_draws(name, published, capsys):
    script = runpy.run_path(str(SCRIPT))
    axes = script["Figure"]().subplots(1, 2)
    script[name](*axes)
    assert published in " ".join(capsys.readouterr().out.split())
    assert all(ax.lines for ax in axes)
