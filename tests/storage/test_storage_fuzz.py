"""Damaged and hostile input ends in a refusal, within a cap on time and memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The caps need Linux's resource limits.")
def test_the_loader_and_the_text_detectors_survive_fuzzing(tmp_path):
    command = [sys.executable, "-m", "fixtures.fuzz", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    endings = set(json.loads(run.stdout))
    # A file whose checksum was recomputed may be well formed, and then gives other answers.
    resigned = {
        f"{kind}: {ending}"
        for kind in ("restructured", "other tensor")
        for ending in ("refused", "failed in use", "answered")
    }
    refused = {f"{kind}: refused" for kind in ("cut", "flipped", "bomb", "text")}
    assert endings - resigned == {"original: answered", *refused}
    assert "restructured: refused" in endings
