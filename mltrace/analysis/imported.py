"""An imported run's Result: only the figures that its files can support."""

from collections.abc import Mapping
from pathlib import Path

from mltrace.analysis import bar_clock, outcome, resources, telemetry
from mltrace.analysis.telemetry import DeviceStats
from mltrace.analysis.training import Speed, Training
from mltrace.formats.lines import file_lines
from mltrace.record.journal import History
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir

# A CUDA context alone takes more than this.
_IDLE_MIB = 100


def _speed(run: RunDir, training: Training, started: float) -> Speed:
    counted = training.speed(started)
    metrics, notes = dict(counted.metrics), counted.notes + training.log.remarks
    if not metrics.get("steps"):
        return Speed(metrics=metrics, tags=counted.tags, notes=notes)
    # Without a bar that is known to count steps, one as long could be of anything.
    lines = file_lines(run.log) if training.log.trainer.bar_source else ()
    if pace := bar_clock.pace(lines, int(metrics["steps"])):
        metrics |= {"step_time_s": pace.step_time_s, "steady_s": pace.steady_s}
        if "samples_per_step" in metrics:
            metrics["samples_per_s"] = metrics["samples_per_step"] / pace.step_time_s
        notes.append(
            "step_time_s is read from the progress bar's clock, which shows whole seconds: it is "
            f"good to about {max(pace.error, 0.001):.1%}."
        )
    else:
        notes.append(
            "No step_time_s: the log has no progress bar that times a steady phase to "
            f"{bar_clock.MAX_ERROR:.0%}. The reported/ speeds include warm-up."
        )
    return Speed(metrics=metrics, tags=counted.tags, notes=notes)


def _in_use(gpus: Mapping[str, DeviceStats]) -> tuple[Mapping[str, DeviceStats], list[str]]:
    """A monitor samples all the machine's GPUs, and an idle one would lower the means."""

    def is_idle(gpu: DeviceStats) -> bool:
        util, memory = gpu.fields.get("util_pct"), gpu.fields.get("memory_mib")
        return bool(util and memory and not util.peak and memory.peak - memory.mean < _IDLE_MIB)

    idle = [name for name, gpu in gpus.items() if is_idle(gpu)]
    if len(idle) in (0, len(gpus)):
        return gpus, []
    used = {name: gpu for name, gpu in gpus.items() if name not in idle}
    return used, [f"The gpu/ figures leave out {', '.join(idle)}, which stayed idle."]


def summarise(run: RunDir, history: History, training: Training, parquet: Path) -> Result:
    """`training` has read the log. Log and samples share no clock, so no sample is steady."""
    told, started, ended = run.header.hints.imported, history.started, history.ended
    assert told and started and ended
    verdict, cause = outcome.judge_imported(run, told, training)
    speed = Speed()
    if run.header.kind in ("train", "run") and run.log.exists() and not run.header.hints.capture:
        speed = _speed(run, training, started.time)
    metrics = speed.metrics | training.log.reported | {"wall_s": ended.time - started.time}
    notes = history.notes + speed.notes
    if run.gpu_samples.exists():
        gpus, remarks = _in_use(telemetry.convert(run, parquet, started.time, []))
        metrics |= resources.summarise(gpus, started.gpu_memory_mib, True, None)[0]
        notes += remarks
    withheld = told.withheld
    if told.withheld_on_failure and verdict not in (Outcome.OK, Outcome.DIVERGED):
        withheld = withheld + told.withheld_on_failure
        notes.append(
            "When a job fails, its script leaves the GPU monitor running. So there are no means, "
            "energy or wall time, and the peaks may be those of later jobs."
        )
    metrics = {key: value for key, value in metrics.items() if not key.startswith(tuple(withheld))}
    return Result(verdict, ended.time, cause, None, metrics, speed.tags, notes)
