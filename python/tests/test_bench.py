"""`make compare`: that it runs, refuses to time wrong output, and reports what it measured."""

import argparse
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from conftest import needs_gpu
from torch.testing import assert_close

import flash_ref
from bench import __main__ as command
from bench import chart, measure, problems, tables, times
from bench.cases import CASES, DENSE_BIAS, LEFT_PADDED, PADDED, SECTIONS, SETS, TRAINED, Case
from bench.peers import PEERS, ours
from bench.problems import problem_of
from bench.publish import publish

DOCS, H100 = times.PUBLISHED.parent, "NVIDIA H100 80GB HBM3"
CPU = f"CPU, {torch.get_num_threads()} threads"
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
    Case("trained", 1, 2, 2, 300, 32, "causal", scores="recent"),
    PACKED,
]


def a_line(device=H100, errors=(), **ms):
    return times.Times(CASES[0], [5e10, 2e11], ms, dict(errors), device, "commit abc")


def test_a_run_replaces_only_its_own_lines_and_draws_a_chart(tmp_path):
    out, other = tmp_path / "run.csv", a_line(flash=[1, 2])
    stale = times.Times(SETS["cpu-decode"][0], [1], {"flash": [9]}, {}, CPU)
    times.save([stale, other], out)
    options = "--sections", "overhead", "cpu-decode", "--commit", "xyz", "--out", out
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-m", "bench", *options], env=environment)
    kept, *run = times.load(out)
    assert kept == other
    assert all(t.origin.endswith("commit xyz") for t in run)
    passes = [{name: len(ms) for name, ms in t.ms.items()} for t in run]
    assert (passes[0], passes[-1]) == ({"flash": 2, "pytorch": 2}, {"flash": 1, "pytorch": 1})
    assert b"- cpu-decode, flash: " in output
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.section} {case.label}")
def test_one_wrong_row_is_caught_before_timing(case):
    def spoiled(function, inputs, d_out):
        def wrong(*tensors):
            output = function(*tensors).clone()
            output[-1, -1, -1] *= 1.25
            return output

        return right(wrong, inputs, d_out)

    problem, right = problem_of(case), problems.passes_of
    assert problem.check(ours(problem)) == ""
    with patch.object(problems, "passes_of", spoiled):
        row = measure.measure(case, ["flash"])
    assert row.ms == {}
    assert row.errors["flash"] == measure.prepare(case, "flash") != ""


@pytest.mark.parametrize(
    "case", [c for c in SMALL if c.section in ("dense-mask", "decode", "bias")]
)
def test_a_peer_is_given_the_same_problem(case):
    problem = problem_of(case)
    functions = (PEERS[name].function_for(problem) for name in ("flash", "pytorch"))
    both = (problems.passes_of(f, problem.inputs, problem.d_out) for f in functions)
    for mine, theirs in zip(*both, strict=True):
        assert_close(mine(), theirs(), atol=0.05, rtol=0.05)


def test_ours_with_no_bias_is_checked_without_it():
    case = next(case for case in SMALL if case.section == "alibi")
    problem = problem_of(case)
    assert measure.prepare(case, "flash-no-bias") == ""
    assert problem.check(PEERS["flash-no-bias"].function_for(problem)).startswith("O is wrong")


def test_left_padding_has_huge_rows_and_passes_the_check():
    problem = problem_of(Case("dense-mask", 2, 2, 2, 64, 32, LEFT_PADDED))
    assert (problem.bias.amax(-1) < -1e38).flatten(1).tolist() == [
        [True] * 32 + [False] * 32,
        [False] * 64,
    ]
    assert problem.work()[0] == 4 * 32 * 2 * (32 * 33 + 64 * 65) // 2
    assert problem.check(ours(problem)) == ""


def test_trained_scores_have_their_shapes():
    cases = (Case("trained", 1, 8, 8, 257, 64, scores=scores) for scores in TRAINED)
    wide, recent, sink = (
        p.inputs[0].float() @ p.inputs[1].float().mT / 8 for p in map(problem_of, cases)
    )
    assert wide.std().item() == pytest.approx(4, abs=0.1)
    assert recent.mean((0, 1, 2))[::128].tolist() == pytest.approx([0, 10, 20], abs=0.1)
    assert sink.mean((0, 1, 2))[:2].tolist() == pytest.approx([14, 0], abs=0.1)


@needs_gpu
def test_a_crowded_gpu_has_one_sm_less():
    """A block for each SM, each of which fills its SM, then takes two waves."""
    sms = torch.cuda.get_device_properties().multi_processor_count
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = measure.Graph(lambda: measure.spinner()(grid=(sms, 1, 1), args=[1e6]))
        assert graph.crowded_turn() == pytest.approx(2 * graph.rough_ms, rel=0.1)


@pytest.mark.parametrize("name", flash_ref.PATTERNS)
def test_flex_is_given_the_same_mask_and_flops_count_its_pairs(name):
    problem = problem_of(Case("masks", 1, 1, 1, 128, 128, name, "float32"))
    zeros, one_hot = torch.zeros_like(problem.inputs[0]), torch.eye(128, device=problem.device)
    seen = ours(problem)(zeros, zeros, one_hot[None, None])[0, 0] > 0
    assert torch.equal(problem.visible_to(problem.positions)[0, 0], seen)
    assert problem.work() == [4 * 128 * seen.sum(), 10 * 128 * seen.sum()]


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_one_lost_tile_of_a_long_backward_is_caught(mask):
    def lose_a_tile(q, k, v):
        """Rows 320 to 335 add nothing to the gradient of keys 64 to 127."""
        frozen = torch.cat([k[:, :, :64], k[:, :, 64:128].detach(), k[:, :, 128:]], 2)
        o, tile = right(q, k, v), right(q, frozen, v)
        return torch.cat([o[:, :, :320], tile[:, :, 320:336], o[:, :, 336:]], 2)

    problem = problem_of(Case("dense", 1, 1, 1, 1000, 32, mask))
    right = ours(problem)
    assert problem.check(right) == ""
    assert problem.check(lose_a_tile).startswith("dK is wrong")


def test_flash_attention_runs_where_it_can_be_imported():
    def varlen(q, k, v, *, max_seqlen_q, max_seqlen_k, **options):
        assert min(max_seqlen_q, max_seqlen_k) >= max(problem.lengths)
        return flash_ref.attention(q, k, v, return_lse=True, **options)

    problem = problem_of(PACKED)
    module = SimpleNamespace(flash_attn_varlen_func=varlen)
    with patch.dict(sys.modules, flash_attn_interface=module):
        assert problem.check(PEERS["fa3"].function_for(problem)) == ""
    with patch.dict(sys.modules, flash_attn_interface=None):
        row = measure.measure(PACKED, ["fa3"])
    assert row.ms == row.errors == {}


def test_peers_take_turns_and_the_median_round_counts():
    clock = iter([1, 200, 3, 70, 201, 90, 4, 6])
    timers = {"a": [lambda: next(clock), lambda: next(clock)], "b": [lambda: next(clock)]}
    assert measure.take_turns(timers) == {"a": [4, 200.5], "b": [6]}


def test_a_hung_case_ends_only_its_process_and_is_reported_as_failed():
    """With no new process, the second try would find the pool "not usable" instead."""
    worker, endless = command.Worker(timeout=1), Case("cpu", 1, 1, 1, 1 << 19, 8, dtype="float32")
    row = worker.measure(endless, ["flash"])
    row.case = CASES[0]
    row.keep_peers_of(a_line(flash=[1, 2], fa3=[3, 4]))
    table = tables.all_tables([row])["dense"]
    assert "| failed |" in table
    assert "took over 1 s: A process in the process pool was terminated" in table


def test_every_record_belongs_to_a_peer_of_a_case():
    lines = times.load(times.PUBLISHED)
    assert len(lines) == len(times.PUBLISHED.read_text().splitlines()) - 1
    assert all(t.case.section in PEERS[name].sections.split() for t in lines for name in t.ms)
    assert {section for peer in PEERS.values() for section in peer.sections.split()} == {*SECTIONS}


def test_a_line_for_an_unknown_case_is_refused(tmp_path):
    (tmp_path / "old.json").write_text('{\n "device": "CPU"\n}')
    with pytest.raises(ValueError, match=r"cases\.py lacks"):
        times.load(tmp_path / "old.json")


def test_a_peer_is_skipped_only_where_it_has_a_record():
    arguments = argparse.Namespace(peers=["fa2"], recorded=["fa2"])
    assert command.peers_to_run(CASES[0], a_line(fa2=[1, 2]), arguments) == ["flash"]
    assert command.peers_to_run(CASES[0], None, arguments) == ["flash", "fa2"]
    assert command.peers_to_run(CASES[0], a_line(fa3=[1, 2]), arguments) == ["flash", "fa2"]


def test_packed_lengths_are_those_of_the_record():
    for t in times.load(times.PUBLISHED):
        if t.case.section == "packed":
            assert problems.Attention(t.case, "meta").work() == pytest.approx(t.work, rel=1e-5)


@pytest.mark.parametrize("recorded", [False, True])
def test_publish_rewrites_only_what_is_between_the_markers(tmp_path, recorded):
    then = a_line(flash=[9, 9], fa3=[0.15, 0.3181], fa4=[0.149, 0.384], cudnn=[0.2, 0.5])
    now = a_line(H100 if recorded else "another card", flash=[0.1, 0.4], cudnn=[0.25, 0.6])
    if recorded:
        now.keep_peers_of(then)
    assert tables.changes([now], {CASES[0]: then})[1:] == ["- dense, cudnn: 0.80 / 0.83"]
    record, run, page = (tmp_path / name for name in ("times.csv", "run.csv", "performance.md"))
    times.save([then], record)
    times.save([now], run)
    markers = "<!-- compare:{} -->\nstale\n<!-- /compare -->\n"
    page.write_text(f"before\n{markers.format('dense')}{markers.format('summary')}after\n")
    with patch.object(chart.Figure, "savefig", autospec=True) as savefig:
        publish(record, [run])

    text, legend = page.read_text(), savefig.call_args.args[0].legends[0]
    assert times.load(record) == ([now] if recorded else [then, now])
    assert text.startswith("before\n")
    assert text.endswith("after\n")
    assert "stale" not in text
    assert ("500 / 500 | 1.49 / 0.80" if recorded else "500 / 500 | 2.50 / 1.50") in text
    assert ("0.150 / 0.318 | 0.149 / 0.384 | 0.250 / 0.600" in text) == recorded
    assert ("FA4 (recorded); cuDNN | 1 of 6 | 1.49 / 0.80" in text) == recorded
    assert ("FA3 (recorded)" in [label.get_text() for label in legend.texts]) == recorded


def test_the_page_has_every_table_as_the_record_makes_it():
    page, made = (
        (DOCS / "performance.md").read_text(),
        tables.all_tables(times.load(times.PUBLISHED)),
    )
    for name in *SECTIONS, "summary":
        assert f"<!-- compare:{name} -->\n{made[name]}\n" in page, f"{name}: run `make publish`"
