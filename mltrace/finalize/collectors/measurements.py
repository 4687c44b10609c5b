"""The collectors of what every job leaves: its log, and the samples of its GPUs and its host."""

import math

import pyarrow.compute
import pyarrow.parquet

from mltrace.analysis import outcome
from mltrace.analysis.gpu import diagnosis, resources, telemetry
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.analysis.part import Part, without
from mltrace.finalize.evidence import Evidence, uses_running_server
from mltrace.record import tag_names
from mltrace.record.files import replacing
from mltrace.record.model import Outcome


def exit_status(evidence: Evidence) -> Part:
    """Note where an exit status of 0 and the log disagree."""
    return Part(notes=outcome.notes_on_status(evidence.history.ended, evidence.training))


def totals(evidence: Evidence) -> Part:
    """Collect the figures that the job itself reported, and its wall time."""
    metrics = dict(evidence.training.log.reported)
    if ended := evidence.history.ended:
        metrics["wall_s"] = min(ended.time, evidence.measured_until) - evidence.started.time
    return Part(metrics)


def convert_samples(evidence: Evidence) -> dict[str, DeviceStats]:
    """Write the samples as Parquet, and return each device's statistics.

    Both come from one pass, which holds only one block of samples in memory at a time.
    """
    devices: dict[str, DeviceStats] = {}
    last_time = evidence.measured_until
    with (
        replacing(evidence.artifacts.telemetry) as scratch,
        pyarrow.parquet.ParquetWriter(scratch, telemetry.SCHEMA, compression="zstd") as writer,
    ):
        for path in evidence.run.sample_files():
            for table in telemetry.read_blocks(path, evidence.started.time):
                writer.write_table(table)
                if math.isfinite(last_time):
                    table = table.filter(pyarrow.compute.field("time") <= last_time)
                telemetry.add_block(devices, table, evidence.steady)
    return devices


def samples(evidence: Evidence) -> Part:
    """Collect the gpu/ and host/ metrics, and the findings that rest on them."""
    header, earlier = evidence.run.header, evidence.result.metrics
    devices = convert_samples(evidence)
    gpus, notes = resources.own_gpus(devices, header.hints.gpus_assigned)
    capacities_mib = evidence.started.gpu_memory_mib
    metrics, gpu_notes = resources.gpu_metrics(gpus, capacities_mib, earlier.get("samples_per_s"))
    metrics |= resources.host_metrics(devices)
    distorted = tag_names.TIMED_UNDER in header.tags
    findings = diagnosis.diagnose(gpus, earlier | metrics, distorted)
    findings |= diagnosis.busy_host(devices.get("host"))
    if evidence.result.outcome == Outcome.OOM:
        # The cause gives the remedy, and this finding's advice may contradict it.
        findings.pop("memory", None)
    if uses_running_server(header):
        # The other process, on the GPU and on the host, is the server.
        findings = without(findings, "shared", "busy_host")
    tags = {tag_names.FINDING_PREFIX + name: text for name, text in findings.items()}
    return Part(metrics, tags, notes + gpu_notes)


def distortion(evidence: Evidence) -> Part:
    """Tag a run whose profiler distorts timings, so that comparisons warn about it."""
    profiler = evidence.run.header.tags.get(tag_names.TIMED_UNDER)
    return Part(tags={tag_names.TIMED_UNDER: profiler}) if profiler else Part()
