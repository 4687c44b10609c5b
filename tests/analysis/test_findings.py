"""Each rule with a case that must trigger it and one that must not. The runs are from an H100."""

import csv
import shutil

import pytest

from mltrace.analysis import tradeoffs
from mltrace.analysis.arms import group
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir
from mltrace.runner.finalize import finalize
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


def test_an_idle_gpu_whose_data_is_ready_waits_for_the_host(recorded):
    findings = recorded("shared", lambda row: [row | {"util_pct": 30}]).findings
    assert "starved" not in findings
    assert "waits for the host" in findings["host_bound"]


def test_a_short_steady_phase_is_not_taken_for_an_idle_one(recorded):
    run = recorded("bs16")
    assert run.metrics["steady_s"] < 1
    assert run.metrics["gpu/steady_util_pct"] > 95


def test_throttling_counts_only_where_it_costs_clock(recorded):
    assert "power limit slowed gpu0" in recorded("matmul").findings["throttled"]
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


def trained(mode, overhead_s, step_s):
    metrics = {"wall_s": overhead_s + 100 * step_s, "steps": 100, "step_time_s": step_s}
    return made_run(mode, metrics, compile=mode)


def test_compilation_pays_back_sooner_with_its_cache_warm():
    plain = [trained("false", 5, 0.1), trained("false", 5, 0.1001)]
    text = across(*plain, trained("true", 45, 0.0801), trained("true", 9, 0.08))["compile"]
    assert "pays back after about 2,000 steps" in text
    assert "With its cache warm it takes 4.0 s: 200 steps" in text
    assert "shows no gain" in across(*plain, trained("true", 45, 0.0995))["compile"]
    assert not across(*plain)
    assert not across(plain[0], trained("true", 4, 0.08))


def test_the_fastest_arm_need_not_be_the_leanest():
    def arm(name, speed, joules):
        return made_run(name, {"samples_per_s": speed, "gpu/joules_per_sample": joules})

    text = across(arm("a", 100, 2.0), arm("b", 90, 1.5))["energy"]
    assert text.startswith("a is the fastest, but b takes 25% less energy a sample at 10% less")
    assert not across(arm("a", 100, 1.5), arm("b", 90, 2.0))
