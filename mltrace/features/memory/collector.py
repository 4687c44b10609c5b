"""The collectors of memory: why a GPU or the host ran out of it, and whether its use grows."""

import json
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.part import Part
from mltrace.features.memory import gpu, growth
from mltrace.finalize.collector import Collector
from mltrace.finalize.evidence import Evidence
from mltrace.formats.observer import OutOfMemory, Process
from mltrace.record import tag_names
from mltrace.record.causes import Cause, CauseKind
from mltrace.record.files import replacing, write_text
from mltrace.record.model import Outcome
from mltrace.record.rundir import RunDir
from mltrace.record.samples import read_samples
from mltrace.report.layout import columns

_SHOWN_SAMPLES = 10


def _others_bytes(run: RunDir, uuid: str) -> float:
    """Return the memory that was in use on the GPU once the job had ended, if others were on it.

    The driver may free the job's own memory a little later, so the memory alone does not tell.
    """
    path = run.artifacts.snapshots
    snapshots = json.loads(path.read_bytes()) if path.exists() else {}
    moments = (snapshots.get(key, []) for key in ("gpus", "before", "after"))
    for device, before, after in zip(*moments, strict=False):
        is_meant = device["uuid"].endswith(uuid) if uuid else len(snapshots["gpus"]) == 1
        if is_meant:
            mib = after.get("memory_mib", 0)
            if not after.get("processes"):
                mib = min(mib, before.get("memory_mib", 0))
            return float(mib * 2**20)
    return 0.0


def _table(sizes: dict[str, int], total: int) -> str:
    return "\n".join(f"{gpu.gib(n):>10} {n / total:6.1%}  {name}" for name, n in sizes.items())


def _gpu_text(error: OutOfMemory, headline: str, found: gpu.Explanation) -> str:
    table = f"The GPU's {gpu.gib(error.total)}:\n{_table(found.parts, error.total)}"
    lines = "To see which lines allocated the tensors, run again with memory_lines=true."
    if error.lines:
        lines = f"The lines that allocated most of it:\n{_table(error.lines, error.total)}"
    viewer = "To see every block, open memory_snapshot.pickle at https://pytorch.org/memory_viz."
    opening = f"{headline} It asked for {gpu.gib(error.requested)}."
    return "\n\n".join([opening, table, lines, viewer]) + "\n"


def _explain_gpu(evidence: Evidence, process: Process, error: OutOfMemory, cause: Cause) -> Part:
    run, redactor, folder = evidence.run, evidence.redactor, evidence.artifacts.postmortem
    others = _others_bytes(run, error.uuid)
    found = gpu.explain(error, process.has_optimizer, others, growth.growth_of(process, "gpu_mib"))
    has_ranks = error.rank or any(p.identity.world_size > 1 for p in evidence.processes)
    rank = f"rank {error.rank}: " if has_ranks else ""
    headline = f"{rank}CUDA out of memory {found.moment}."
    write_text(folder / "memory.txt", redactor.text(_gpu_text(error, headline, found)))
    snapshot = run.observer / Path(error.snapshot).name
    if snapshot.exists():
        with replacing(folder / "memory_snapshot.pickle") as scratch:
            scratch.write_bytes(redactor.keeping_length(snapshot.read_bytes()))
    if evidence.result.outcome != Outcome.OOM:
        return Part()
    detail = f"{found.reason[0].upper()}{found.reason[1:]}. {found.remedy}"
    cause = replace(cause, text=headline, detail=detail, rank=error.rank if has_ranks else None)
    return Part(cause=cause)


def gpu_out_of_memory(evidence: Evidence) -> Part:
    """Explain the first error that no step followed. The job has dealt with any earlier one."""
    cause = evidence.result.cause
    if not (cause and CauseKind.GPU_OOM in (cause.kind, cause.earlier)):
        return Part()
    errors = [(p.out_of_memory, p) for p in evidence.processes if p.out_of_memory]
    fatal = [(error, process) for error, process in errors if process.steps <= error.steps]
    if not fatal:
        return Part()
    error, process = min(fatal, key=lambda pair: pair[0].time)
    return _explain_gpu(evidence, process, error, cause)


def _host_state(run: RunDir) -> dict[str, float]:
    return json.loads(run.host_memory.read_bytes()) if run.host_memory.exists() else {}


def _resident_mib(evidence: Evidence) -> list[tuple[float, float]]:
    """Return the seconds and the job's resident memory of each sample, up to the highest."""
    samples = [
        (sample.time - evidence.started.time, sample.values["rss_mib"])
        for sample in read_samples(evidence.run.host_samples)
        if "rss_mib" in sample.values
    ]
    highest = max(range(len(samples)), key=lambda index: samples[index][1], default=0)
    return samples[: highest + 1]


def host_out_of_memory(evidence: Evidence) -> Part:
    """Explain a SIGKILL, if the kernel killed a process of this cgroup while the job ran."""
    state, cause = _host_state(evidence.run), evidence.result.cause
    # Another node has explained its own failure.
    if evidence.result.outcome != Outcome.FAILED or cause is None or cause.node:
        return Part()
    if not (cause.kind in (CauseKind.KILLED, CauseKind.HOST_OOM) and state.get("kills")):
        return Part()
    figures = f"{state['available_mib']:,.0f} MiB were available"
    samples = _resident_mib(evidence)
    if len(samples) > 1:
        (_, first_mib), (last_s, last_mib) = samples[0], samples[-1]
        figures += f", and the sum of the processes' resident memory grew from {first_mib:,.0f}"
        figures += f" to {last_mib:,.0f} MiB in {last_s:,.0f} s"
    # The samples are thinned from the end, so that the highest is shown.
    stride = len(samples) // _SHOWN_SAMPLES + 1
    rows = [[f"{seconds:,.0f}", f"{mib:,.0f}"] for seconds, mib in reversed(samples[::-stride])]
    table = columns(["seconds", "resident MiB"], rows, left=0)
    text = f"{cause}\n\nThe memory of the job's processes before that:\n\n{table}\n"
    write_text(evidence.artifacts.postmortem / "host_memory.txt", evidence.redactor.text(text))
    headline = "out of host memory: the kernel killed a process."
    detail = f"{figures}. Use fewer DataLoader workers, load less at once, or ask for more memory."
    return Part(cause=replace(cause, kind=CauseKind.HOST_OOM, text=headline, detail=detail))


def growing(evidence: Evidence) -> Part:
    """Report memory that grows from step to step."""
    processes, metrics = evidence.processes, evidence.result.metrics
    left: dict[str, float | None] = {"gpu_mib": None, "host_mib": None}
    if metrics.get("gpu/peak_memory_pct") and "torch/peak_reserved_mib" in metrics:
        # What the allocator has reserved beyond its peak is there for it to use too.
        spare_mib = metrics["torch/peak_reserved_mib"] - metrics["torch/peak_allocated_mib"]
        free_mib = metrics["gpu/peak_memory_mib"] * (100 / metrics["gpu/peak_memory_pct"] - 1)
        left["gpu_mib"] = free_mib + spare_mib
    state = _host_state(evidence.run)
    if state:
        used_mib = sum(p.memory[max(p.memory)]["host_mib"] for p in processes if p.memory)
        left["host_mib"] = state["available_mib"] - used_mib
    has_run_out = evidence.result.outcome == Outcome.OOM or state.get("kills")
    tags = {}
    for key, left_mib in left.items():
        text = growth.finding(processes, key, None if has_run_out else left_mib)
        if text:
            tags[f"{tag_names.FINDING_PREFIX}{key.removesuffix('_mib')}_memory_grows"] = text
    return Part(tags=tags)


COLLECTORS = [
    Collector("explaining the GPU's memory", gpu_out_of_memory),
    Collector("explaining the host's memory", host_out_of_memory),
    Collector("looking for growing memory", growing),
]
