"""`make compare`: that it runs, refuses to time wrong output, and reports what it measured."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest

import flash_ref
from compare import measure, publish, results
from compare.cases import CASES, Case


def test_a_run_writes_json_and_a_chart(tmp_path):
    out = tmp_path / "run.json"
    options = "--sections", "overhead", "--commit", "abc", "--out", out
    subprocess.run(
        [sys.executable, "-m", "compare", *options], cwd=Path(__file__).parents[1], check=True
    )
    run = json.loads(out.read_text())
    assert run["commit"] == "abc"
    assert set(run["rows"][0]["ms"]) == {"flash", "pytorch"}
    assert "PyTorch" in "".join(ElementTree.parse(out.with_suffix(".svg")).getroot().itertext())


@pytest.mark.parametrize(
    ("case", "function"),
    [
        (Case("masks", 2, 4, 2, 200, 32, "document"), "attention"),
        (Case("bias", 2, 2, 2, 64, 32, dtype="float16"), "attention"),
        (Case("softmax", 2, 2, 2, 9, 70, dtype="float16"), "masked_softmax"),
    ],
)
def test_wrong_output_is_caught_before_timing(case, function):
    assert measure.prepare(case, ["flash"]) == {}
    right = getattr(flash_ref, function)
    with patch.object(flash_ref, function, lambda *a, **k: 1.05 * right(*a, **k)):
        assert "is off by" in measure.prepare(case, ["flash"])["flash"]


def test_fa3_follows_cudnn_only_beyond_three_percent():
    cudnn_now = [0.198 * 1.02, 0.486 * 1.1]
    assert results.recorded_fa3(CASES[0], cudnn_now) == pytest.approx([0.148, 0.320 * 1.1])


@pytest.mark.parametrize("gpu", [results.RECORDED_DEVICE, "another card"])
def test_publish_rewrites_only_what_is_between_the_markers(tmp_path, gpu):
    times = {"flash": [0.1, 0.4], "cudnn": [0.198, 0.486]}
    row = asdict(CASES[0]) | {"work": [5e10, 2e11], "ms": times, "errors": {}}
    run, page = tmp_path / "run.json", tmp_path / "performance.md"
    run.write_text(json.dumps({"device": gpu, "pytorch": "2", "commit": "abc", "rows": [row]}))
    page.write_text("before\n<!-- compare:dense -->\nstale\n<!-- /compare -->\nafter\n")
    with patch.object(sys, "argv", ["publish", str(run), "--docs", str(tmp_path)]):
        publish.main()

    text, recorded = page.read_text(), gpu == results.RECORDED_DEVICE
    assert text.startswith("before\n")
    assert text.endswith("after\n")
    assert "stale" not in text
    assert ("500 / 500 | 1.48 / 0.80" if recorded else "500 / 500 | 1.98 / 1.21") in text
    assert ("FA3 (recorded)" in (tmp_path / "chart.svg").read_text()) == recorded
