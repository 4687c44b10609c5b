"""An imported run's Result: only the figures that its files can support."""

from collections.abc import Mapping
from pathlib import Path

from mltrace.analysis import outcome
from mltrace.analysis.gpu import monitor_files, telemetry
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.analysis.training import bar_clock
from mltrace.analysis.training.progress import Speed, Training
from mltrace.formats.logs.attempts import FAILED_LATE
from mltrace.formats.logs.evidence import memory_in_use_mib
from mltrace.formats.logs.lines import file_lines
from mltrace.record.journal import History
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir

# A CUDA context alone takes more than this.
_IDLE_MIB = 100
# A sampled peak below this share of what the job is known to have held is not its peak.
_NEAR = 0.9
_OF_MEMORY = ["gpu/peak_memory", "gpu/mean_memory"]
_OF_WORK = ["gpu/peak_util", "gpu/mean_util", "gpu/peak_power", "gpu/mean_power", "gpu/energy"]


def _speed(run: RunDir, training: Training, started: float) -> Speed:
    counted = training.speed(started)
    metrics, notes = dict(counted.metrics), counted.notes + training.log.remarks
    if not metrics.get("steps"):
        return Speed(metrics=metrics, tags=counted.tags, notes=notes)
    # Without a bar that is known to count steps, one as long could be of anything.
    lines = file_lines(run.log) if training.log.bar_source else ()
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


def _contradicted(metrics: Mapping[str, float], oom: str | None) -> tuple[list[str], list[str]]:
    """The prefixes of figures by which the sampling missed what the log shows, and notes."""
    if not (oom or metrics.get("steps")):
        return [], []
    did = "ran out of GPU memory" if oom else "trained"
    peak_mib = metrics.get("gpu/peak_memory_mib")
    if peak_mib is not None and peak_mib < _IDLE_MIB:
        return ["gpu/"], [f"No gpu/ figures: the job {did}, but no sample shows it on a GPU."]
    prefixes, notes = [], []
    held_mib = memory_in_use_mib(oom) if oom else None
    if held_mib and peak_mib and peak_mib < _NEAR * held_mib:
        prefixes += _OF_MEMORY
        notes.append(
            f"No figures of GPU memory: the error says that {held_mib:,.0f} MiB were in use, and "
            "the samples missed that."
        )
    if metrics.get("gpu/peak_util_pct") == 0:
        prefixes += _OF_WORK
        notes.append(f"No utilization, power or energy: the job {did}, but no sample shows work.")
    return prefixes, notes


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
    notes += [FAILED_LATE] * training.log.attempts.failed_after_finishing
    withheld = list(told.withheld)
    if run.gpu_samples.exists():
        gpus, on_idle = _in_use(telemetry.convert(run, parquet, started.time, []))
        figures, on_figures = monitor_files.figures(gpus, started.gpu_memory_mib)
        metrics |= figures
        missed, on_missed = _contradicted(metrics, cause if verdict == Outcome.OOM else None)
        withheld += missed
        notes += on_missed if "gpu/" in withheld else on_idle + on_figures + on_missed
        # A job with a trace has its wall time from that, and the clock may have been changed.
        if "wall_s" not in withheld and not all(gpu.times.is_unbroken for gpu in gpus.values()):
            withheld.append("wall_s")
            notes.append("No wall_s: the trace's times do not run through.")
    finished = outcome.shows_end(training) and not training.log.failures.explain(None, "")
    ended_well = verdict == Outcome.OK or (verdict == Outcome.DIVERGED and finished)
    if told.withheld_on_failure and not ended_well:
        withheld += told.withheld_on_failure
        notes.append(
            "When a job fails, its script leaves the GPU monitor running. So there are no means, "
            "energy or wall time, and the peaks may be those of later jobs."
        )
    metrics = {key: value for key, value in metrics.items() if not key.startswith(tuple(withheld))}
    return Result(verdict, ended.time, cause, None, metrics, speed.tags, notes)
