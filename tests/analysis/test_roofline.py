"""Attention rates that no device can reach."""

import pytest

from mltrace.comparison.compare import compare
from mltrace.features.attention.collector import examine
from mltrace.features.importing import inspection
from mltrace.record.model import Attention
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from tests.helpers import made_run

HEADER = (
    "time_stats.attn_decode.median,attn_decode.bandwidth_pct,attn_decode.flops_pct,"
    "num_tensor_parallel_workers,batch_size,kv_cache_size,is_prefill\n"
)


def profile(folder, bandwidth_pct, flops_pct):
    run = RunDir(folder)
    run.make_out()
    rows = f"0.1,40,5,4,1,128,False\n0.2,{bandwidth_pct},{flops_pct},8,2,128,False\n"
    (run.out / "attention.csv").write_text(HEADER + rows)
    run.attention_engine.write_text('{"ceiling_gb_per_s": 30, "grid_s": 1}')
    return run, examine(run, Attention("builtin", ".", None), Redactor())


@pytest.mark.parametrize(("bandwidth_pct", "flops_pct"), [(500, 5), (40, 500)])
def test_one_impossible_call_withholds_the_whole_roofline(tmp_path, bandwidth_pct, flops_pct):
    run, part = profile(tmp_path, bandwidth_pct, flops_pct)
    for found in (part, inspection.summarise(run.out / "attention.csv")):
        (note,) = found.notes
        assert note.is_doubt
        assert "1 of 2 calls beat the roofline, and tp=8 decode batch=2 kv=128 reaches 500%" in note
        assert ("timing.cache=cold" in note) == (bandwidth_pct == 500)
        assert not [key for key in found.metrics if "roofline" in key or "ceiling" in key]
        assert found.metrics["attention/decode/tp4/geomean_us"] == pytest.approx(100)
    assert [path.name for path in run.artifacts.attention.glob("*.png")] == ["decode.png"]
    runs = [made_run("busy", {"wall_s": 1}, tags=part.tags), made_run("idle", {"wall_s": 2})]
    assert "its times may be wrong: busy" in compare([runs], 0.02).warnings[-1]


def test_a_call_slightly_above_a_measured_ceiling_is_possible(tmp_path):
    run, part = profile(tmp_path, 104, 5)
    assert not part.notes
    assert part.metrics["attention/median_roofline_pct"] == 72
    assert part.metrics["attention/ceiling_gb_per_s"] == 30
    assert (run.artifacts.attention / "roofline.png").exists()
