"""Each rule with a case that must trigger it and one that must not. The runs are from an H100."""

import csv
import shutil
from dataclasses import replace

import pytest

from mltrace.comparison.arms import group
from mltrace.comparison.compare import compare
from mltrace.features.searches.next_value import next_for_largest
from mltrace.features.searches.trials import Trials
from mltrace.features.training import tradeoffs
from mltrace.finalize.steps import finalize
from mltrace.record.model import Hints
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir
from mltrace.report.answer import answer
from tests.helpers import FIXTURES, made_run


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("mltrace.report.page._drawings", lambda _: {})

    def finalized(name, edit=None):
        """`edit` turns each row of GPU samples into rows, for what one card cannot record."""
        run = RunDir(shutil.copytree(FIXTURES / "h100_runs" / name, tmp_path / name))
        if edit:
            rows = list(csv.DictReader(run.gpu_samples.read_text().splitlines()))
            with run.gpu_samples.open("w", newline="") as file:
                table = csv.DictWriter(file, rows[0], lineterminator="\n")
                table.writeheader()
                table.writerows(edited for row in rows for edited in edit(row))
        return Run.of(run, finalize(run))

    return finalized


def across(*runs):
    return {finding.name: finding.text for finding in tradeoffs.find(group([runs]), 0.02)}


def test_a_starved_loader_and_the_same_job_with_workers(recorded):
    assert "busy for 29% of the steady phase" in recorded("starved").findings["starved"]
    profiled = recorded("starved_profiled").findings["starved"]
    assert "starved by input" in profiled
    assert "waiting for data takes 66% of a step" in profiled
    assert list(recorded("fed").findings) == ["memory"]


def test_a_search_guesses_from_the_peaks_a_batch_near_the_limit(recorded):
    trials = Trials("bs", Hints())
    trials.ran = {16: [recorded("bs16")], 32: [recorded("bs32")]}
    # On the card, a batch of 240 ran, and one of 261 did not.
    assert 200 < next_for_largest(trials.memory_shares(), set(), 16, 16384) <= 240


def test_an_idle_gpu_whose_data_is_ready_waits_for_the_host(recorded):
    findings = recorded("tiny").findings
    assert "starved" not in findings
    assert "waits for the host" in findings["host_bound"]


def test_a_short_steady_phase_is_not_taken_for_an_idle_one(recorded):
    run = recorded("bs16")
    assert run.metrics["steady_s"] < 1
    assert run.metrics["gpu/steady_util_pct"] > 95


def test_throttling_counts_only_where_it_costs_clock(recorded):
    finding = recorded("matmul").findings["throttled"]
    assert "power limit slowed gpu0 for 100% of the steady phase, at 1,365 MHz" in finding
    grazing = recorded("bs32")
    assert grazing.metrics["gpu/throttled_pct"] > 20
    assert "throttled" not in grazing.findings


def test_heat_is_told_from_power(recorded):
    hot = recorded("matmul", lambda row: [row | {"clock_reasons": 0x20}])
    assert hot.findings["throttled"].startswith("Heat slowed gpu0")


def test_another_process(recorded):
    assert "Another process was on gpu0" in recorded("shared").findings["shared"]
    assert "shared" not in recorded("starved").findings


@pytest.mark.parametrize(
    ("odd", "evidence"),
    [({"sm_clock_mhz": 1500}, "1,500 MHz"), ({"util_pct": 60}, "60% busy"), ({}, None)],
)
def test_one_gpu_of_four_lags(recorded, odd, evidence):
    def four(row):
        return [row | {"device": f"gpu{n}"} | (odd if n == 2 else {}) for n in range(4)]

    finding = recorded("fed", four).findings.get("lagging")
    assert finding.startswith(f"gpu2 lags the other GPUs: {evidence}") if odd else not finding


def test_the_largest_batch_lies_between_one_that_ran_and_one_that_did_not(recorded):
    small, large, fits, too_large = (recorded(f"bs{bs}") for bs in (16, 32, 240, 261))
    assert (fits.outcome, too_large.outcome) == ("ok", "oom")
    assert across(small, large).keys() == {"largest_batch"}
    assert "The largest batch is about 249:" in across(small, large)["largest_batch"]
    assert not across(small)
    assert not across(small, recorded("starved"))


def test_the_estimate_stays_under_a_batch_that_ran_out_of_memory():
    def fitted(bs, mib):
        metrics = {"gpu/peak_memory_mib": mib, "gpu/peak_memory_pct": mib / 800}
        return made_run(f"bs={bs}", metrics, bs=bs)

    runs = (fitted(1, 2000), fitted(2, 3000), made_run("bs=40", {}, "oom", bs=40))
    assert "about 39:" in across(*runs)["largest_batch"]


def series(*arms):
    """The figures of sweeps with three repeats: the arms E1 to E5, and the identical A and B."""
    rows = csv.DictReader((FIXTURES / "h100_runs" / "series.csv").read_text().splitlines())
    runs = []
    for row in (row for row in rows if row["name"].startswith(arms)):
        name, bs, mode = map(row.pop, ("name", "bs", "compile"))
        runs.append(made_run(name, {k: float(v) for k, v in row.items()}, bs=bs, compile=mode))
    return runs


def test_the_series_has_a_winner_and_the_identical_pair_has_none():
    assert answer(compare([series("E")], 0.02)).startswith("E4_bs32_compile_ro is ")
    assert answer(compare([series("A", "B")], 0.02)).startswith("No winner")


def test_compilation_pays_back_sooner_with_its_cache_warm():
    text = across(*series("E1", "E3"))["compile"]
    assert "pays back after about 6,281 steps" in text
    assert "With its cache warm it takes 11.3 s: 2,624 steps" in text
    assert "compile" not in across(*series("E1", "E2"))
    no_faster = [replace(run, params={**run.params, "compile": "true"}) for run in series("B")]
    assert "shows no gain" in across(*series("A"), *no_faster)["compile"]


def test_the_fastest_arm_need_not_be_the_leanest():
    text = across(*series("E3", "E5"))["energy"]
    assert text.startswith("E5_bs64_nocompile is the fastest, but E3_bs16_compile_ro takes 5% less")
    assert "energy" not in across(*series("E"))
