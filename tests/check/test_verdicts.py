"""The check's pass in real torch loops, and the verdicts on what it records."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from mltrace.features.check import checks, distances, reading, verdict
from mltrace.features.check.precisions import BF16
from mltrace.runner.observer import SITE
from tests.helpers import PATIENCE_S, PYTHON

pytestmark = pytest.mark.e2e

# Each baseline, with its arms' verdicts and a part of their reasons.
CASES = {
    "base": {
        "bf16": ("same", "the gradients agree within"),
        "fused+sdpa+dropout+compiled": ("same", "across an epoch's end"),
        "split+workers": ("same", ""),
        "split+undivided+rescaled": ("same", ""),
        "split+undivided": ("different", "At step 1, the loss is 2.0"),
        "sdpa": ("different", "At step 1, the gradient"),
        "detached+bf16": ("different", "At step 2, the gradient"),
        "stale+bf16": ("different", "At step 2, the gradient"),
        "lr+bf16": ("different", "uses lr 0.0095 in place of 0.01"),
        "cast": ("different", "weights in bf16"),
        "frozen": ("different", "does not train first.weight"),
        "batch": ("different", "16 rows in place of 8"),
        "wide": ("different", "another model"),
        "reseeded": ("different", "epoch 2 repeats the order of epoch 1"),
        "cached": ("different", "epoch 2 has 0 new rows in place of 96"),
        "workers+alike": ("different", "workers draw the same numbers"),
        "flip": ("same", ""),
        "lazy": ("different", "At step 4, the gradient"),
        "milestone": ("different", "from 32 to 64 epochs later, lr averages"),
        "unscheduled": ("different", "In epoch 2, the update uses lr 0.01 in place of 0.003"),
        "decay": ("different", "average of the weights moves at 9."),
        "evaluated": ("different", "From epoch 2 on, only its model trains in eval mode"),
        "no_ema": ("unknown", "only one is seen to keep an average"),
        "noisy": ("unknown", "draw different random numbers"),
        "short": ("unknown", "it took 4 in place of 8"),
        "infer": ("unknown", "Only one of the two"),
    },
    "stream": {
        "stream+workers": ("different", "At step 2, the data differ: 100% of its rows are repeats"),
        "stream+workers+sharded": ("unknown", "It repeats no rows"),
    },
    "hand": {
        "hand+split": ("same", ""),
        "hand+lr": ("different", "At step 1, the update's size differs by 5.0%"),
    },
    "infer": {
        "infer+bf16+warm": ("same", "the outputs agree"),
        "infer+traced": ("same", ""),
        "infer+warmer": ("unknown", "It only warms up"),
        "infer+short": ("unknown", "it took 3 in place of 8"),
        "infer+batch": ("different", "16 rows in place of 8"),
        "infer+flipped": ("different", "At step 1, the data differ"),
    },
}
OTHERS = ["deep+short", "unseeded", "unseeded+again", "hand+functional"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    names = {*CASES, *(f"{base}+disturbed" for base in CASES), *OTHERS}
    names |= {arm for arms in CASES.values() for arm in arms}
    env = {**os.environ, "PYTHONPATH": str(SITE)}
    env["MLTRACE_OBSERVER_CHECK"] = json.dumps({"folder": str(folder)})
    command = [PYTHON, Path(__file__).with_name("scenarios.py"), folder, *names]
    subprocess.run(command, env=env, check=True, timeout=PATIENCE_S)
    found = {name: reading.read(folder / name) for name in names}
    for base in CASES:
        found[base] = distances.with_noise(found[base], found[base], found[f"{base}+disturbed"])
    return found


@pytest.mark.parametrize(("base", "arm"), [(base, arm) for base in CASES for arm in CASES[base]])
def test_verdict(recordings, base, arm):
    found, (expected, words) = verdict.judge(recordings[base], recordings[arm]), CASES[base][arm]
    assert (found.verdict, words in found.reason) == (expected, True), found.reason


def test_a_detached_branch_is_placed_in_the_layers_before_it(recordings):
    reason = verdict.judge(recordings["base"], recordings["detached+bf16"]).reason
    assert reason.endswith(("most in norm.bias.", "none after norm.bias."))


def test_a_difference_within_large_noise_is_unknown(recordings):
    base = recordings["base"]
    noisy = replace(base, noise={str(BF16): dict.fromkeys(base.noise[str(BF16)], 1.0)})
    found = verdict.judge(noisy, recordings["detached+bf16"])
    assert found.verdict == "unknown"
    assert "the losses agree" in found.reason


def test_the_noise_can_come_from_a_third_arm_and_without_any_there_is_no_verdict(recordings):
    pair = recordings["split+workers"], recordings["sdpa"]
    assert verdict.judge(*pair).verdict == "unknown"
    assert verdict.judge(*pair, [recordings["hand+split"], recordings["base"]]).is_different


def test_replicas_that_read_the_same_rows_differ_although_their_gradients_agree(recordings):
    base = recordings["base"]
    steps = [replace(s, data=replace(s.data, rows=2 * s.data.rows)) for s in base.steps]
    twice = replace(base, steps=steps, ranks=2)
    assert "50% of its rows are repeats" in verdict.judge(base, twice).reason
    assert verdict.judge(base, replace(twice, is_sharded=True)).verdict == "same"


def test_equal_outputs_do_not_vouch_for_a_training_whose_updates_are_not_seen(recordings):
    found = verdict.judge(recordings["hand+functional"], recordings["hand+functional"])
    assert (found.verdict, "torch.autograd.grad" in found.reason) == ("unknown", True)


def test_a_job_that_seeds_itself_at_random_cannot_be_checked(recordings):
    base, again = recordings["unseeded"], recordings["unseeded+again"]
    found = verdict.judge(replace(base, unrepeatable=verdict.unrepeatable(base, again)), again)
    assert (found.verdict, "Fix its seeds" in found.reason) == ("unknown", True)


def test_a_recording_stays_small_and_a_damaged_one_gives_no_verdict(recordings, tmp_path):
    for name in ("base", "wide", "deep+short"):
        recordings[name].write(tmp_path / name)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes["wide"] < 1.1 * sizes["base"]
    assert sizes["deep+short"] < 500_000
    deep = checks.read(tmp_path / "deep+short")
    assert verdict.judge(deep, recordings["deep+short"]).verdict == "same"
    (tmp_path / "cut").write_bytes((tmp_path / "deep+short").read_bytes()[:999])
    assert verdict.judge(deep, checks.read(tmp_path / "cut")).verdict == "unknown"
