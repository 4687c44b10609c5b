"""Which devices a job gets on a machine where a card is in MIG mode."""

import json
from dataclasses import replace

import pytest

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu, Inventory
from mltrace.probes.scripts import cuda_order
from mltrace.probes.visible import select
from tests.helpers import OFFLINE

CARDS = (Gpu(0, "GPU-aa", "H100"), Gpu(1, "GPU-bb", "H100"))
SLICES = (Gpu(1, "MIG-s1", "3g.40gb"), Gpu(1, "MIG-s2", "1g.10gb"))
IDS = {SLICES[0]: (1, 0), SLICES[1]: (9, 0)}
MACHINE = Inventory(CARDS, SLICES, mig_cards=frozenset({1}), instance_ids=IDS)


@pytest.fixture(autouse=True)
def cuda(tmp_path, monkeypatch):
    """The script that asks CUDA. It fails unless a test gives it an answer."""
    script = tmp_path / "order.py"
    script.write_text("raise SystemExit(1)")
    monkeypatch.setattr(cuda_order, "__file__", str(script))
    return script


def chosen(variable, wanted=None, skip=0):
    env = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
    selection = select(MACHINE, env, wanted, skip)
    return [gpu.uuid for gpu in selection.gpus], selection.variable


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [
        (None, ["MIG-s1"]),
        ("1", ["MIG-s1"]),
        ("GPU-bb", ["MIG-s1"]),
        ("0", ["GPU-aa"]),
        ("MIG-GPU-bb/9/0", ["MIG-s2"]),
        ("MIG-GPU-b/1/0,MIG-s2", ["MIG-s1", "MIG-s2"]),
        ("MIG-GPU-bb/2/0", []),
        ("MIG-GPU-aa/1/0", []),
        ("", []),
    ],
)
def test_a_card_in_mig_mode_is_never_measured_whole(variable, uuids):
    assert chosen(variable) == (uuids, None)


def test_cuda_has_the_last_word(cuda):
    cuda.write_text("print('GPU-s2 GPU-s1')")
    assert chosen(None) == (["MIG-s2", "MIG-s1"], None)


def test_a_job_is_pinned_to_the_devices_that_are_measured():
    assert chosen(None, ["1"]) == (["MIG-s1"], "MIG-s1")
    assert chosen(None, ["0"]) == (["GPU-aa"], "GPU-aa")
    assert chosen(None, ["MIG-GPU-bb/9/0"]) == (["MIG-s2"], "MIG-GPU-bb/9/0")
    assert chosen("1", 1, skip=1) == (["MIG-s2"], "MIG-s2")
    assert chosen("MIG-s2", ["1"]) == (["MIG-s2"], "MIG-s2")
    with pytest.raises(UsageError, match="Choose from: MIG-s2"):
        chosen("MIG-s2", ["MIG-GPU-bb/1/0"])


def test_mig_without_a_slice_gives_no_gpu():
    selection = select(replace(MACHINE, cards=CARDS[1:], slices=()), {}, None)
    assert not selection.gpus
    assert "there is no slice" in selection.problem


def test_slices_are_measured_however_they_are_named(ws):
    ws.replay_gpus(mig=True)
    ws.mltrace("run", OFFLINE, "-m", "gpus=null,[MIG-GPU-0/2/0]", "--", "true")
    for run, name in zip(ws.runs(), ("MIG-0", "MIG-1"), strict=True):
        (gpu,) = json.loads(run.artifacts.snapshots.read_text())["gpus"]
        assert gpu["uuid"].startswith(name)
        assert "gpu/peak_memory_mib" in run.result().metrics
        assert not [key for key in run.result().metrics if "power" in key or "energy" in key]
