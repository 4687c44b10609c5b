"""Compute the gpu/ and host/ metrics. A figure that any of the job's GPUs lacks is left out."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from mltrace.analysis.gpu.telemetry import DeviceStats, Stats
from mltrace.record.notes import doubt
from mltrace.record.samples import MIN_POWER_SAMPLES

# A mean stands for the whole run only if its field was read in this share of it.
_MIN_COVERAGE = 0.95
# The energy counter is read seldom, so it misses the end of a run that `until` or a kill has cut.
_MIN_COUNTER_COVERAGE = 0.999
_AVERAGED = ("memory_mib", "util_pct", "power_w")


def shows_the_job(gpu: DeviceStats) -> bool:
    return "job_processes" in gpu.fields and gpu.fields["job_processes"].peak > 0


def own_gpus(
    devices: Mapping[str, DeviceStats], assigned: bool
) -> tuple[dict[str, DeviceStats], list[str]]:
    """Return the job's GPUs, and a note if any were left out.

    Unless GPUs were `assigned` to it, a job has those on which its processes were seen.
    """
    gpus = {name: device for name, device in devices.items() if not name.endswith("host")}
    used = {name: gpu for name, gpu in gpus.items() if shows_the_job(gpu)}
    if assigned or not used or len(used) == len(gpus):
        return gpus, []
    return used, [f"The job used only {', '.join(used)}; the gpu/ figures leave out the others."]


def steady_means(gpus: Mapping[str, DeviceStats], field: str, min_samples: int) -> dict[str, float]:
    """Return each GPU's mean in the steady phase, or nothing if any GPU has too few samples."""
    means = {
        name: gpu.fields[field].steady_mean
        for name, gpu in gpus.items()
        if field in gpu.fields and gpu.fields[field].steady_count >= min_samples
    }
    return means if len(means) == len(gpus) else {}


def _is_covered(gpu: DeviceStats, name: str) -> bool:
    """Return whether a field was read in nearly all of the run.

    This goes by the count of samples and by their time, since the rate of sampling can change.
    """
    stats = gpu.fields[name]
    if gpu.samples - stats.count <= 1:
        return True
    read_s = stats.times.span_s - stats.times.paused_s
    whole_s = gpu.times.span_s - gpu.times.paused_s
    return stats.count >= _MIN_COVERAGE * gpu.samples and read_s >= _MIN_COVERAGE * whole_s


def _energy_j(gpu: DeviceStats) -> float | None:
    """Return the energy from the GPU's own counter, or else from its mean power."""
    seconds = gpu.times.span_s
    counter, power = gpu.fields.get("energy_j"), gpu.fields.get("power_w")
    least_s = _MIN_COUNTER_COVERAGE * seconds
    if counter and counter.times.span_s >= least_s and counter.last > counter.first:
        return counter.last - counter.first
    if not (power and gpu.times.is_unbroken and _is_covered(gpu, "power_w")):
        return None
    return power.mean * seconds if power.count >= MIN_POWER_SAMPLES else None


def _notes_on_sampling(gpus: Sequence[DeviceStats], has_energy: bool) -> list[str]:
    notes = []
    for name in _AVERAGED:
        having = [gpu for gpu in gpus if name in gpu.fields]
        gpu = next((gpu for gpu in having if not _is_covered(gpu, name)), None)
        if gpu:
            energy = " and no energy" if name == "power_w" and not has_energy else ""
            notes.append(
                f"A GPU's {name} was read in only {gpu.fields[name].count} of {gpu.samples} "
                f"samples, so it has no mean{energy}, and its peak may have been missed."
            )
        elif any(gpu.fields[name].is_weighted for gpu in having):
            notes.append("The samples are unevenly spaced, so the means are weighted by time.")
    broken = [gpu.times for gpu in gpus if gpu.times.span_s and not gpu.times.is_unbroken]
    energy = "" if has_energy else "there is no energy, and "
    if any(times.repeats for times in broken):
        notes.append(
            f"A GPU has several samples at one time, so {energy}its means may be of several GPUs. "
            "If they are of several machines, add a column `host`."
        )
    elif broken:
        notes.append(
            f"The samples' times pause or go back, so {energy}the means are of the samples only."
        )
    return list(map(doubt, dict.fromkeys(notes)))


def _field_of_all(gpus: Sequence[DeviceStats], name: str) -> list[Stats]:
    """Return a field's statistics for every GPU, or nothing if any GPU lacks the field."""
    stats = [gpu.fields[name] for gpu in gpus if name in gpu.fields]
    return stats if len(stats) == len(gpus) else []


def _field_metrics(gpus: Sequence[DeviceStats], samples_per_s: float | None) -> dict[str, float]:
    """Return the gpu/ metrics that come from a single field."""
    metrics = {}
    steady = {}
    for name in _AVERAGED:
        stats = _field_of_all(gpus, name)
        if stats:
            metrics[f"gpu/peak_{name}"] = max(s.peak for s in stats)
        if stats and all(_is_covered(gpu, name) for gpu in gpus):
            metrics[f"gpu/mean_{name}"] = fmean(s.mean for s in stats)
            if all(s.steady_count for s in stats):
                steady[name] = [s.steady_mean for s in stats]
    if "util_pct" in steady:
        metrics["gpu/steady_util_pct"] = fmean(steady["util_pct"])
    if "power_w" in steady and samples_per_s:
        metrics["gpu/joules_per_sample"] = sum(steady["power_w"]) / samples_per_s
    clocks = _field_of_all(gpus, "sm_clock_mhz")
    if clocks and all(s.steady_count for s in clocks):
        metrics["gpu/steady_sm_clock_mhz"] = fmean(s.steady_mean for s in clocks)
    if stats := _field_of_all(gpus, "temperature_c"):
        metrics["gpu/peak_temperature_c"] = max(s.peak for s in stats)
    if stats := _field_of_all(gpus, "throttled_pct"):
        metrics["gpu/throttled_pct"] = fmean(s.mean for s in stats)
    if stats := _field_of_all(gpus, "ecc_uncorrected"):
        metrics["gpu/ecc_errors"] = sum(s.last - s.first for s in stats)
    return metrics


def gpu_metrics(
    by_name: Mapping[str, DeviceStats],
    capacities_mib: Mapping[str, float | None],
    samples_per_s: float | None = None,
) -> tuple[dict[str, float], list[str]]:
    """Return the gpu/ metrics of the job's GPUs, and notes on them."""
    gpus = list(by_name.values())
    metrics = _field_metrics(gpus, samples_per_s)
    memory = _field_of_all(gpus, "memory_mib")
    sizes = [capacities_mib.get(name) or 0 for name in by_name]
    if memory and all(sizes):
        shares = (stats.peak / size for stats, size in zip(memory, sizes, strict=True))
        metrics["gpu/peak_memory_pct"] = 100 * max(shares)
    energies = [energy for energy in map(_energy_j, gpus) if energy is not None]
    if energies and len(energies) == len(gpus):
        metrics["gpu/energy_j"] = sum(energies)
    return metrics, _notes_on_sampling(gpus, "gpu/energy_j" in metrics)


def host_metrics(devices: Mapping[str, DeviceStats]) -> dict[str, float]:
    """Return the host/ metrics, which are of the job's processes on node 0."""
    metrics = {}
    host = devices["host"].fields if "host" in devices else {}
    if "cpu_pct" in host:
        metrics["host/mean_cpu_pct"] = host["cpu_pct"].mean
        # The first sample is of a process that has barely started, so alone it is not a peak.
        if "rss_mib" in host and host["rss_mib"].count > 1:
            metrics["host/peak_rss_mib"] = host["rss_mib"].peak
    return metrics
