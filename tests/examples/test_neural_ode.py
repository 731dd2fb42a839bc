import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "neural_ode.py")


@pytest.mark.slow
def test_a_short_run_follows_the_pendulum_and_plots(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "1000", "--out", str(tmp_path)])
    runpy.run_path(SCRIPT, run_name="__main__")
    error = float(re.search(r"error: (\S+) where observed", capsys.readouterr().out)[1])
    assert error < 0.25  # a pendulum at rest would be off by 0.9
    assert (tmp_path / "neural_ode.png").read_bytes().startswith(b"\x89PNG")
