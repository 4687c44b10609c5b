import pytest

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu, Inventory
from mltrace.probes.scripts import cuda_order
from mltrace.probes.visible import select

CARDS = tuple(Gpu(n, f"GPU-{uuid}", "H100") for n, uuid in enumerate(["aa10", "aa20", "b3", "c4"]))
MACHINE = Inventory(CARDS, (Gpu(3, "MIG-d5", "1g.10gb"),))


def chosen(variable, wanted=None, machine=MACHINE):
    env = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
    selection = select(machine, env, wanted)
    return [gpu.uuid.removeprefix("GPU-") for gpu in selection.gpus], selection.variable


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [
        (None, ["aa10", "aa20", "b3", "c4"]),
        ("3, 1", ["c4", "aa20"]),
        ("GPU-b,GPU-aa1", ["b3", "aa10"]),
        ("MIG-d5", ["MIG-d5"]),
        ("2,9,1", ["b3"]),
        ("GPU-aa", []),
        ("1,1", []),
        ("-1", []),
        ("", []),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(variable, uuids):
    assert chosen(variable) == (uuids, None)


def test_a_count_takes_the_first_visible_and_ids_are_the_machines():
    assert chosen("3,1,0", 2) == (["c4", "aa20"], "3,1")
    assert chosen("3,1,0", ["0", "GPU-c"]) == (["aa10", "c4"], "0,GPU-c")
    assert chosen(None, 0) == ([], "")


@pytest.mark.parametrize(
    ("wanted", "message"),
    [(3, "2 are visible"), (["0"], "Choose from: 2, 3"), (["2", "GPU-b3"], "twice")],
)
def test_gpus_outside_the_allocation_are_refused(wanted, message):
    with pytest.raises(UsageError, match=message):
        chosen("2,3", wanted)


def test_mixed_cards_are_numbered_as_cuda_says(tmp_path, monkeypatch):
    mixed = Inventory((Gpu(0, "GPU-slow", "T4"), Gpu(1, "GPU-fast", "H100")))
    answer = tmp_path / "order.py"
    monkeypatch.setattr(cuda_order, "__file__", str(answer))
    answer.write_text("print('GPU-fast GPU-slow')")
    assert chosen("0", machine=mixed) == (["fast"], None)
    answer.write_text("raise SystemExit(1)")
    with pytest.raises(UsageError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        chosen("0", machine=mixed)
