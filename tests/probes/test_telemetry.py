"""Whole runs on a replayed H100."""

import json

import numpy as np
import pyarrow.parquet
import pytest

from mltrace.analysis.gpu.resources import gpu_metrics
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.record.catalogue import GPU_FIELDS
from tests.helpers import FIXTURES, OFFLINE, PYTHON, assert_landed, journal_points

FRAMES = json.loads((FIXTURES / "h100_nvml.json").read_text())["frames"]
PEAK_MIB = 41843
NOT_SUPPORTED, GPU_IS_LOST = 3, 15


def sleep(ws, seconds, *settings):
    done = ws.mltrace("run", OFFLINE, *settings, "--", "sleep", seconds)
    return done, ws.runs()[-1].result().metrics


def test_eight_gpus_land_with_every_field(ws, store):
    ws.replay_gpus(gpus=8)
    done = ws.mltrace("run", "--", "sleep", 5)
    metrics = assert_landed(store, ws.run).data.metrics
    assert metrics["gpu/peak_memory_mib"] == PEAK_MIB + 7000
    assert metrics["gpu/peak_memory_pct"] == pytest.approx(100 * (PEAK_MIB + 7000) / 81559)
    assert "48,843" in done.stdout
    recorded_j = (FRAMES[-1]["energy"] - FRAMES[0]["energy"]) / 1000
    assert metrics["gpu/energy_j"] == pytest.approx(8 * recorded_j, rel=0.1)
    assert metrics["gpu/peak_util_pct"] == 100
    assert 0 < metrics["gpu/throttled_pct"] < 100
    series = journal_points(ws.run)
    for gpu in range(8):
        assert all(f"system/gpu{gpu}/{field.name}" in series for field in GPU_FIELDS if field.merge)
        assert max(v for _, v in series[f"system/gpu{gpu}/memory_mib"]) == PEAK_MIB + 1000 * gpu

    frame = pyarrow.parquet.read_table(ws.run.artifacts.telemetry).to_pandas()
    assert set(frame.device) == {"host", *(f"gpu{n}" for n in range(8))}
    counts = frame[frame.device == "gpu0"].count()
    assert counts["memory_mib"] > 4 * counts["energy_j"] > 0
    snapshots = json.loads(ws.run.artifacts.snapshots.read_text())
    assert len(snapshots["before"]) == len(snapshots["after"]) == 8
    assert snapshots["after"][0]["energy_j"] == FRAMES[-1]["energy"] / 1000


def test_only_the_jobs_gpus_in_the_jobs_order(ws):
    ws.replay_gpus(gpus=8)
    ws.env["CUDA_VISIBLE_DEVICES"] = "5,GPU-2,7"
    ws.run_python("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", "gpus=2")
    assert ws.run.log.read_text() == "5,GPU-2\n"
    series = journal_points(ws.run)
    memory = {key: points[0][1] % 40960 for key, points in series.items() if "memory_mib" in key}
    assert memory == {"system/gpu0/memory_mib": 5883, "system/gpu1/memory_mib": 2883}


def test_a_command_free_to_choose_is_charged_only_for_the_gpus_it_used(ws):
    ws.replay_gpus(gpus=4, job_on=[1])
    done, metrics = sleep(ws, 1.2)
    assert metrics["gpu/peak_memory_mib"] % 40960 == 1883
    assert "used only gpu1" in done.stderr


def test_an_unsupported_field_loses_only_itself(ws):
    errors = dict.fromkeys(["utilization", "energy", "instant_power", "gpm_support"], NOT_SUPPORTED)
    ws.replay_gpus(errors=errors | {"temperature": GPU_IS_LOST})
    _, metrics = sleep(ws, 2)
    fields = {key.removeprefix("system/gpu0/") for key in journal_points(ws.run) if "gpu0" in key}
    assert fields == {"memory_mib", "power_w", "sm_clock_mhz", "throttled_pct"}
    assert not [key for key in metrics if "util" in key or "temperature" in key]
    integrated_j = metrics["gpu/mean_power_w"] * metrics["wall_s"]
    assert metrics["gpu/energy_j"] == pytest.approx(integrated_j, rel=0.2)
    assert "no util_pct, memory_util_pct, energy_j" in ws.mltrace("doctor").stdout


@pytest.mark.parametrize(("seconds", "joules"), [(10, 1001), (10.5, 1050), (11.4, 1140)])
def test_the_counter_gives_the_energy_only_if_it_was_read_at_the_end(seconds, joules):
    times, gpu = np.arange(round(10 * seconds) + 1) / 10, DeviceStats()
    counter = np.where(times % 10 == 0, 100.1 * times, np.nan)
    gpu.add(times, {"power_w": np.full_like(times, 100), "energy_j": counter})
    assert gpu_metrics({"gpu0": gpu}, {})[0]["gpu/energy_j"] == pytest.approx(joules)


def test_the_first_samples_have_the_counter_as_they_are_too_few_to_integrate(ws):
    ws.replay_gpus()
    sleep(ws, 2.5, "telemetry.hz=1")
    frame = pyarrow.parquet.read_table(ws.run.artifacts.telemetry).to_pandas()
    assert frame[frame.device == "gpu0"].energy_j.head(2).notna().tolist() == [True, True]


def test_a_mig_slice_is_not_charged_its_cards_power(ws):
    ws.replay_gpus(mig=True)
    _, metrics = sleep(ws, 0.3, "gpus=[MIG-1]")
    assert "gpu/peak_memory_mib" in metrics
    assert not [key for key in metrics if "energy" in key or "power" in key or "util" in key]


def test_no_driver_is_one_line_and_no_gpu_metrics(ws):
    ws.replay_gpus(errors={"driver": 9})
    done = ws.mltrace("run", OFFLINE, "-m", "env.X=1,2", "--", "true")
    assert done.stderr.count("No GPU metrics: no working NVIDIA driver") == 1
    assert not [key for run in ws.runs() for key in run.result().metrics if "gpu" in key]


def test_a_fault_in_sampling_never_ends_the_job(ws):
    ws.replay_gpus(errors={"clocks": "crash"})
    done, metrics = sleep(ws, 1)
    assert "A fault in sampling the GPUs (ZeroDivisionError: clocks)" in done.stderr
    assert metrics["wall_s"] >= 1


def test_the_next_point_waits_for_memory_to_be_released(ws):
    ws.replay_gpus(held_while=str(ws.path / "held"))
    job = "import time; print(time.time()); open('held', 'w').write(str(time.time() + 4))"
    ws.run_python(job, "repeats=2")
    first, second = (float(run.log.read_text()) for run in ws.runs())
    assert second >= first + 4


def test_cpu_and_memory_are_the_whole_trees(ws):
    child = "import time; x = b'x' * (200 << 20)\nwhile time.process_time() < 2.2: pass"
    ws.run_python(f"import subprocess; subprocess.run([{PYTHON!r}, '-c', {child!r}])")
    metrics = ws.run.result().metrics
    assert 200 < metrics["host/peak_rss_mib"] < 300
    assert metrics["host/mean_cpu_pct"] / 100 * metrics["wall_s"] == pytest.approx(2.2, rel=0.4)
