"""`python -m causal_ppl`, from a folder outside the checkout."""

import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_demo_finds_the_textbook_effect_and_writes_both_reports(tmp_path):
    output = subprocess.check_output([sys.executable, "-m", "causal_ppl"], cwd=tmp_path, text=True)
    effect = float(re.search(r"raises wt82_71 by ([\d.]+)", output)[1])
    assert effect == pytest.approx(3.45, abs=0.4)
    assert "wt82_71 =" in output and "learned - best_constant" in output
    assert "The effect of qsmk" in (tmp_path / "nhefs_report.html").read_text("utf-8")
    assert "A policy to maximise" in (tmp_path / "thornton_report.html").read_text("utf-8")
