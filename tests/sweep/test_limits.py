"""Inputs that would expand without bound are refused before they do."""

import signal

import pytest

from mltrace.commands.job import launch
from mltrace.config import compose
from mltrace.errors import UsageError
from tests.helpers import OFFLINE

STUDY = "-m hydra/sweeper=optuna compare.metric=wall_s"
HUNDRED = f"[{','.join(map(str, range(1, 101)))}]"


@pytest.fixture
def dry_run(ws, monkeypatch):
    """Runs in this process, and fails if more than a few points are composed."""
    monkeypatch.chdir(ws.path)
    composed, draft = [], compose.Composer.draft

    def counted(composer, chosen):
        composed.append(chosen)
        assert len(composed) < 10
        return draft(composer, chosen)

    monkeypatch.setattr(compose.Composer, "draft", counted)

    def run(job, settings):
        command = ["--", "true"] if job == "run" else []
        return launch(job, [OFFLINE, "dry_run=true", *settings.split(), *command])

    return run


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        ("run", "repeats=1000000", "1,000,000 runs, and the limit is 10,000"),
        ("run", "-m vars.a=range(1000000000)", "1,000,000,000 runs.*Give vars.a fewer"),
        ("run", "vars.a=range(1000000000)", "Add -m"),
        ("run", "-m vars.a=shuffle(range(0,1,1e-300))", "the limit"),
        ("run", "-m vars.a=range(0,inf)", "no list of values"),
        ("run", "-m vars.a=range(0,1,0)", "no list of values"),
        ("run", "-m vars.a=range(100) vars.b=range(100) vars.c=x,y", "20,000 runs"),
        ("run", "-m vars.a=range(5000) repeats=3", "15,000 runs"),
        ("run", "-m repeats=range(1,1001)", "500,500 runs"),
        ("serve", "-m vars.a=range(100) replicas=101", "10,100 runs"),
        ("serve", "replicas.a.repeats=1000000", "1,000,000 runs"),
        ("serve", "replicas=2000", "over the limit of 1,024"),
        ("serve", "server.port_span=1000000000", "port_span"),
        ("serve", "client.args.requests=1000000000", "limit of 1,000,000"),
        ("train", "nodes.count=1000000000", "over the limit"),
        ("run", f"{STUDY} vars.a=1,2 hydra.sweeper.n_trials=6000 repeats=2", "12,000 runs"),
        ("run", f"{STUDY} vars.a=shuffle(range(1000000000))", "Drop shuffle"),
        ("run", f"{STUDY} vars.a=range(1000000000) hydra/sweeper/sampler=grid", "grid sampler"),
        ("attention", "grid.decode_batches=1000000000", "limit is 1,000,000"),
        pytest.param(
            "attention",
            " ".join(
                f"grid.mixed.{key}={HUNDRED}"
                for key in ("prefill_batches", "prefill_lengths", "decode_batches")
            ),
            "shapes, and the limit is 100,000",
            id="attention-grid",
        ),
    ],
)
def test_too_much_is_refused_at_once(dry_run, job, settings, message):
    with pytest.raises(UsageError, match=message):
        dry_run(job, settings)


def test_sweeps_and_repeats_in_recipes_are_counted(ws, dry_run):
    header = "# @package _global_\n"
    sweeper = "hydra: {mode: MULTIRUN, sweeper: {params: {vars.a: 'range(1000000000)'}}}"
    ws.write("conf/experiment/huge.yaml", header + sweeper)
    with pytest.raises(UsageError, match="1,000,000,000 runs"):
        dry_run("run", "experiment=huge")
    ws.write("conf/arm/own_a.yaml", header + "repeats: 1")
    ws.write("conf/arm/own_b.yaml", header + "repeats: 100")
    with pytest.raises(UsageError, match="10,100 runs"):
        dry_run("run", "-m vars.a=range(100) arm=glob(own_*)")


def test_the_limit_itself_and_a_wide_search_space_are_allowed(dry_run, capfd):
    assert dry_run("run", "-m repeats=9999,1") == 0
    assert capfd.readouterr().out.count("# repeats=") == 10_000
    assert dry_run("run", f"{STUDY} vars.a=range(1000000000)") == 0


def test_a_range_of_floats_has_the_values_that_hydra_gives_it(dry_run, capfd):
    assert dry_run("run", "-m vars.a=range(0,0.1,0.1)") == 0
    assert "# vars.a=0.1\n" in capfd.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_composing_of_a_large_sweep(ws, number):
    process = ws.start("run", OFFLINE, "-m", "vars.a=range(10000)", "--", "true")
    assert b"Checking 10,000 points" in process.stderr.readline()
    assert b"of 10,000 points are composed" in process.stderr.readline()
    process.send_signal(number)
    assert not ws.finish(process, 128 + number).stderr
    assert not ws.runs(sweeps=True)
