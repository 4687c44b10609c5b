"""The collector of a serve job's stages: their figures, their requests, and the capacity."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from mltrace.analysis.gpu import resources, telemetry
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.analysis.part import Interval, Part
from mltrace.features.serving.load import capacity
from mltrace.features.serving.load.files import LoadFiles
from mltrace.features.serving.load.stage import Stage, Targets, measure, server_figures
from mltrace.features.serving.results import Record, read_records
from mltrace.finalize.evidence import Evidence
from mltrace.record import tag_names
from mltrace.record.files import replacing, write_json
from mltrace.record.model import Outcome
from mltrace.record.samples import MIN_POWER_SAMPLES

_UNKNOWN_GPUS = "The stages have no GPU figures, as the server's GPUs are not known. Set gpus."
_INVALID = "The stages have no figures, as their times cannot be trusted. Run the job again."
_IDLE_GPUS = "A stage has no GPU figures, as the GPUs that were watched did no work in it."
_SHARED_GPU = "The stages have no joules per token, as another process used the server's GPU."


def _records(path: Path) -> list[Record]:
    return read_records(path.read_text())[0] if path.exists() else []


def _complete_stages(files: LoadFiles) -> list[Stage]:
    return [Stage(**json.loads(path.read_bytes())) for path in files.complete_stages()]


def steady_windows(evidence: Evidence) -> Part:
    """Make the stages' measured times the steady phase. Between them the server is idle."""
    stages = _complete_stages(LoadFiles(evidence.run.out))
    return Part(steady=[Interval(stage.begin, stage.end, 1) for stage in stages])


def _was_idle(gpu: DeviceStats) -> bool:
    util = gpu.fields.get("util_pct")
    return bool(util and util.steady_count and util.steady_mean == 0)


def _gpu_figures(evidence: Evidence, stage: Stage) -> tuple[dict[str, float], list[str]]:
    """Return the use and the energy of the GPUs that worked in a stage, and notes on them."""
    devices: dict[str, DeviceStats] = {}
    for table in telemetry.read_blocks(evidence.run.gpu_samples, evidence.started.time):
        telemetry.add_block(devices, table, [Interval(stage.begin, stage.end, 1)])
    assigned = evidence.run.header.hints.gpus_assigned
    own, _ = resources.own_gpus(devices, assigned)
    if len(own) > 1 and not (assigned or any(map(resources.shows_the_job, own.values()))):
        return {}, [_UNKNOWN_GPUS]
    # In a sweep over the tensor-parallel size, a server uses only some of the GPUs that it has.
    gpus = {name: gpu for name, gpu in own.items() if not _was_idle(gpu)}
    if own and not gpus:
        return {}, [_IDLE_GPUS]
    figures: dict[str, float] = {}
    util_pct = resources.steady_means(gpus, "util_pct", 1).values()
    if util_pct:
        figures |= {"gpus": len(gpus), "gpu_util_pct": fmean(util_pct)}
    power_w = resources.steady_means(gpus, "power_w", MIN_POWER_SAMPLES).values()
    if power_w:
        figures["power_w"] = sum(power_w)
        if f"{tag_names.FINDING_PREFIX}shared" in evidence.result.tags:
            return figures, [_SHARED_GPU]
        if stage.figures.get("tokens_per_s"):
            figures["joules_per_token"] = sum(power_w) / stage.figures["tokens_per_s"]
    return figures, []


def collect(evidence: Evidence) -> Part:
    """Measure each complete stage, and keep the record of its requests."""
    files, redactor = LoadFiles(evidence.run.out), evidence.redactor
    if not files.complete_stages():
        return Part()
    if evidence.result.outcome == Outcome.INVALID:
        return Part(notes=[_INVALID])
    settings = json.loads(files.settings.read_bytes())
    targets, readings = Targets(**settings["targets"]), _records(files.server_metrics)
    stages, notes = [], []
    with replacing(evidence.artifacts.requests) as scratch, scratch.open("w") as kept:
        for stage in _complete_stages(files):
            requests = _records(files.requests(stage.number))
            for request in requests:
                if "error" in request:
                    # A server may repeat the API key that it refused.
                    request["error"] = redactor.text(request["error"])
                labels = {"stage": stage.number, stage.kind: stage.load}
                labels["warmup"] = not stage.is_measured(request)
                print(json.dumps(request | labels), file=kept)
            stage = measure(stage, requests, targets)
            gpu_figures, gpu_notes = _gpu_figures(evidence, stage)
            figures = stage.figures | server_figures(stage, readings) | gpu_figures
            stages.append(replace(stage, figures=figures))
            notes += gpu_notes
    test = capacity.LoadTest(targets, sorted(stages, key=lambda stage: stage.load))
    write_json(evidence.artifacts.stages, asdict(test))
    findings = capacity.findings(test, settings["output_tokens"])
    curves = [
        (f"by_stage/{key}", step, float(value))
        for step, stage in enumerate(test.stages)
        for key, value in ({stage.kind: stage.load} | stage.figures).items()
    ]
    return Part(
        {capacity.STAGE_COUNT: len(stages), **capacity.metrics(test)},
        {tag_names.FINDING_PREFIX + name: text for name, text in findings.items()},
        list(dict.fromkeys(notes)),
        curves=curves,
    )
