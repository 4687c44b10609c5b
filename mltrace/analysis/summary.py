"""A run's Result, from its evidence."""

import math
from dataclasses import replace
from pathlib import Path

from mltrace.analysis import outcome
from mltrace.analysis.gpu import diagnosis, resources, telemetry
from mltrace.analysis.training.intervals import Interval
from mltrace.analysis.training.phases import TOO_SHORT, Phases
from mltrace.analysis.training.progress import Speed, Training
from mltrace.record import tag_names
from mltrace.record.journal import History, Phase
from mltrace.record.model import Outcome, Result
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor

_MAX_CAUSE = 300
_NO_STEPS = (
    "The job exited with status 0, but its log shows no training step, so it may not have trained. "
    "Read the log. If it did train, describe its lines with patterns.NAME=REGEX."
)


def _one_line(text: str) -> str:
    line = "".join(c for c in " ".join(text.split()) if c.isprintable())
    return line if len(line) <= _MAX_CAUSE else line[: _MAX_CAUSE - 3] + "..."


def presentable(result: Result, redactor: Redactor) -> Result:
    """Without secrets or values that are not finite, and with a cause of one line."""
    return replace(
        result,
        # Redact first: a secret cut in two would not be recognised.
        cause=result.cause and _one_line(redactor.tree(result.cause)),
        metrics={k: float(v) for k, v in result.metrics.items() if math.isfinite(v)},
        notes=[redactor.text(note) for note in result.notes],
    )


def _of_server(history: History, started: float) -> Speed:
    """A server's steady phase is the time in which its client ran."""
    ready, begin, end = map(
        history.phases.get, (Phase.READY, Phase.CLIENT_STARTED, Phase.CLIENT_ENDED)
    )
    metrics = {"startup_s": ready - started} if ready else {}
    if not (begin and end):
        return Speed(metrics=metrics)
    return Speed(Phases(steady=[Interval(begin, end, 1)]), metrics | {"client_s": end - begin})


def _on_steps(training: Training, speed: Speed, verdict: Outcome) -> list[str]:
    """Advice on log formats or on the number of steps does not help a job that has failed."""
    if verdict == Outcome.OK or verdict == Outcome.DIVERGED or "step_time_s" in speed.metrics:
        return training.log.notes + speed.notes
    if not training.shows_a_step:
        return training.log.remarks
    stopped = "No step_time_s: the job ended before it had shown a steady pace."
    notes = [stopped if note.startswith(TOO_SHORT) else note for note in speed.notes]
    return training.log.remarks + notes


def summarise(run: RunDir, history: History, training: Training, parquet: Path) -> Result:
    """`training` has read the log. Writes the telemetry to `parquet` in the same pass."""
    started, ended = history.started, history.ended
    verdict, cause = outcome.judge(run, ended, training)
    result = Result(
        verdict,
        ended.time if ended else run.last_sign_of_life(),
        cause,
        ended.exit_code if ended else None,
        notes=history.notes,
    )
    if started is None:
        return result
    notes = history.notes + outcome.notes_on_status(ended, training)
    speed, metrics, findings = Speed(), {}, {}
    # A fault in one part of the analysis must not cost the run its other figures.
    try:
        if run.header.kind == "serve":
            speed = _of_server(history, started.time)
        elif run.header.kind != "attention":
            speed = training.speed(started.time)
            # A job under ncu is often no training, and its steps are of no interest.
            if not run.header.hints.capture:
                notes += _on_steps(training, speed, verdict)
        metrics = speed.metrics | training.log.reported
    except Exception as error:
        notes.append(f"mltrace failed in timing the steps ({error!r}). Please report this.")
    try:
        devices = telemetry.convert(run, parquet, started.time, speed.phases.steady)
        figures, remarks = resources.summarise(
            devices,
            started.gpu_memory_mib,
            run.header.hints.gpus_assigned,
            metrics.get("samples_per_s"),
        )
        metrics, notes = metrics | figures, notes + remarks
        gpus, _ = resources.own_gpus(devices, run.header.hints.gpus_assigned)
        findings = diagnosis.diagnose(gpus, metrics, run.header.hints.capture is not None)
    except OSError:
        raise
    except Exception as error:
        notes.append(f"mltrace could not read its samples ({error!r}). They are in {run.raw}.")
    if run.header.kind == "train" and verdict == Outcome.OK and not training.shows_a_step:
        findings["no_steps"] = _NO_STEPS
    if ended:
        metrics["wall_s"] = ended.time - started.time
    tags = speed.tags | {tag_names.FINDING_PREFIX + name: text for name, text in findings.items()}
    return replace(result, metrics=metrics, tags=tags, notes=notes)
