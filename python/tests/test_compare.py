"""`make compare`: that it runs, refuses to time wrong output, and reports what it measured."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import torch
from torch.testing import assert_close

import flash_ref
from bench import __main__ as command
from bench import contenders, measure, publish, results, tables
from bench.cases import CASES, DENSE_BIAS, MASKS, PADDED, SECTIONS, SETS, Case

PYTHON = Path(__file__).parents[1]
H100 = results.RECORDED_DEVICE
PACKED = Case("packed", 5, 2, 2, 40, 32, "causal")
SMALL = [
    Case("masks", 3, 8, 4, 200, 32, "document"),
    Case("dense-mask", 3, 3, 3, 64, 32, PADDED),
    Case("dense-mask", 2, 3, 3, 64, 32, DENSE_BIAS),
    Case("decode", 2, 4, 2, 1, 32, seq_k=100),
    Case("deterministic", 1, 2, 1, 64, 32, "causal"),
    Case("alibi", 2, 4, 4, 64, 32, "causal"),
    Case("bias", 2, 2, 2, 64, 32, dtype="float16"),
    Case("softmax", 2, 2, 2, 9, 70, dtype="float16"),
    PACKED,
]


def test_a_run_writes_json_and_a_chart(tmp_path):
    out = tmp_path / "run.json"
    options = "--sections", "overhead", "cpu-decode", "--commit", "abc", "--out", out
    subprocess.run([sys.executable, "-m", "bench", *options], cwd=PYTHON, check=True)
    run = json.loads(out.read_text())
    assert run["commit"] == "abc"
    passes = [{name: len(ms) for name, ms in row["ms"].items()} for row in run["rows"]]
    assert (passes[0], passes[-1]) == ({"flash": 2, "pytorch": 2}, {"flash": 1, "pytorch": 1})
    assert "PyTorch" in "".join(ElementTree.parse(out.with_suffix(".svg")).getroot().itertext())


@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.section} {case.label}")
def test_one_wrong_row_is_caught_before_timing(case):
    def spoiled(function, inputs, d_out):
        def wrong(*tensors):
            output = function(*tensors).clone()
            output[-1, -1, -1] *= 1.25
            return output

        return right(wrong, inputs, d_out)

    assert measure.problem_of(case).check("flash") == ""
    right = contenders.passes_of
    with patch.object(contenders, "passes_of", spoiled):
        row = measure.measure(case, ["flash"])
    assert row["ms"] == {}
    assert row["errors"]["flash"] == measure.prepare(case, "flash") != ""


@pytest.mark.parametrize(
    "case", [c for c in SMALL if c.section in ("dense-mask", "decode", "bias")]
)
def test_a_peer_is_given_the_same_problem(case):
    problem = measure.problem_of(case)
    for ours, theirs in zip(problem.passes("flash"), problem.passes("pytorch"), strict=True):
        assert_close(ours(), theirs(), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", MASKS)
def test_flex_is_given_the_same_mask_and_flops_count_its_pairs(name):
    problem = measure.problem_of(Case("masks", 1, 1, 1, 128, 128, name, "float32"))
    zeros, one_hot = torch.zeros_like(problem.qkv[0]), torch.eye(128, device=problem.device)
    seen = problem.function("flash")(zeros, zeros, one_hot[None, None])[0, 0] > 0
    assert torch.equal(problem.visible_to(problem.positions)[0, 0], seen)
    assert problem.work() == [4 * 128 * seen.sum(), 10 * 128 * seen.sum()]


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_one_lost_tile_of_a_long_backward_is_caught(mask):
    def lose_a_tile(q, k, v):
        """Rows 320 to 335 add nothing to the gradient of keys 64 to 127."""
        frozen = torch.cat([k[:, :, :64], k[:, :, 64:128].detach(), k[:, :, 128:]], 2)
        o, tile = right(q, k, v), right(q, frozen, v)
        return torch.cat([o[:, :, :320], tile[:, :, 320:336], o[:, :, 336:]], 2)

    problem = measure.problem_of(Case("dense", 1, 1, 1, 1000, 32, mask))
    right = problem.function("flash")
    assert problem.check("flash") == ""
    with patch.object(problem, "function", return_value=lose_a_tile):
        assert problem.check("flash").startswith("dK is wrong")


def test_flash_attention_runs_where_it_can_be_imported():
    def varlen(q, k, v, *, max_seqlen_q, max_seqlen_k, **options):
        assert min(max_seqlen_q, max_seqlen_k) >= max(PACKED.packed_lengths())
        return flash_ref.attention(q, k, v, return_lse=True, **options)

    problem = measure.problem_of(PACKED)
    module = SimpleNamespace(flash_attn_varlen_func=varlen)
    with patch.dict(sys.modules, flash_attn_interface=module):
        assert problem.check("fa3") == ""
    with patch.dict(sys.modules, flash_attn_interface=None):
        row = measure.measure(PACKED, ["fa3"])
    assert row["ms"] == row["errors"] == {}


def test_contenders_take_turns_and_the_median_round_counts():
    clock = iter([1, 2, 3, 70, 80, 90, 4, 5, 6])
    timers = {"a": [lambda: next(clock), lambda: next(clock)], "b": [lambda: next(clock)]}
    assert measure.take_turns(timers) == {"a": [4, 5], "b": [6]}


def test_a_hung_task_ends_only_its_process():
    worker = command.Worker(timeout=1)
    with pytest.raises(RuntimeError, match="terminated"):
        worker.run(time.sleep, 600)
    assert worker.run(os.getppid) == os.getpid()


def test_a_crashed_case_is_reported_as_failed():
    with patch.object(command.Worker, "run", side_effect=RuntimeError("illegal address")):
        row = command.Worker(timeout=1).measure(CASES[0], ["flash"])
    record = results.recorded_times(CASES[0], H100)
    failed = results.Result(CASES[0], "", row["work"], row["ms"], record, row["errors"])
    table = tables.by_section([failed])["dense"]
    assert "| failed |" in table
    assert "illegal address" in table


def test_every_record_belongs_to_a_contender_of_a_case():
    found = [(case, name) for case in CASES for name in results.recorded_times(case, H100)]
    assert len(found) == len(results.RECORD.read_text().splitlines()) - 1
    assert all(name in SECTIONS[case.section][1:] for case, name in found)
    assert tuple(flash_ref.PATTERNS) == MASKS


def test_a_peer_is_skipped_only_where_it_has_a_record():
    arguments = argparse.Namespace(peers=["fa2"], recorded=["fa2"])
    assert command.contenders(SETS["models"][0], H100, arguments) == ["flash"]
    assert command.contenders(SETS["models"][0], "another card", arguments) == ["flash", "fa2"]
    assert command.contenders(SETS["grid"][0], H100, arguments) == ["flash", "fa2"]


@pytest.mark.parametrize("case", SETS["packed"], ids=lambda case: case.label)
def test_packed_lengths_are_typical(case):
    pairs = sum(n * (n + 1) / 2 for n in case.packed_lengths())
    assert pairs == pytest.approx(case.batch * (case.seq + 1) * (case.seq + 2) / 6, rel=0.03)


@pytest.mark.parametrize("gpu", [H100, "another card"])
def test_publish_rewrites_only_what_is_between_the_markers(tmp_path, gpu):
    times = {"flash": [0.1, 0.4], "cudnn": [0.25, 0.6]}  # cuDNN is 20% behind its record
    row = asdict(CASES[0]) | {"work": [5e10, 2e11], "ms": times, "errors": {}}
    del row["seq_k"]  # version 0.1.0 did not store it
    run, page = tmp_path / "run.json", tmp_path / "performance.md"
    run.write_text(json.dumps({"device": gpu, "pytorch": "2", "commit": "abc", "rows": [row]}))
    markers = "<!-- compare:{} -->\nstale\n<!-- /compare -->\n"
    page.write_text(f"before\n{markers.format('dense')}{markers.format('summary')}after\n")
    with patch.object(sys, "argv", ["publish", str(run), "--docs", str(tmp_path)]):
        publish.main()

    text, recorded = page.read_text(), gpu == H100
    assert text.startswith("before\n")
    assert text.endswith("after\n")
    assert "stale" not in text
    assert ("500 / 500 | 1.49 / 0.80" if recorded else "500 / 500 | 2.50 / 1.50") in text
    assert ("0.150 / 0.318 | 0.149 / 0.384 | 0.250 / 0.600" in text) == recorded
    assert ("FA4 (recorded); cuDNN | 1 of 6 | 1.49 / 0.80" in text) == recorded
    assert ("cuDNN (recorded) | 1 | 0.79 / 0.83" in text) == recorded
    assert ("FA3 (recorded)" in (tmp_path / "chart.svg").read_text()) == recorded


def test_the_page_has_a_place_for_every_table():
    page = (PYTHON.parent / "docs/performance.md").read_text()
    assert [name for name in (*SECTIONS, "summary") if f"<!-- compare:{name} -->" not in page] == []
