"""The gpu/ and host/ summary metrics. A figure that any of the job's GPUs lacks is absent."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from mltrace.analysis.gpu.telemetry import DeviceStats, Stats

# Fewer samples of power than this say little about a run's energy.
MIN_POWER_SAMPLES = 10
# A mean stands for the whole run only if its field was read in this share of it.
_MIN_COVERAGE = 0.95
_AVERAGED = ("memory_mib", "util_pct", "power_w")


def own_gpus(
    devices: Mapping[str, DeviceStats], assigned: bool
) -> tuple[dict[str, DeviceStats], list[str]]:
    """A job that was free to choose has the GPUs on which its processes were seen."""
    gpus = {name: device for name, device in devices.items() if not name.endswith("host")}
    used = {
        name: gpu
        for name, gpu in gpus.items()
        if "job_processes" in gpu.fields and gpu.fields["job_processes"].peak > 0
    }
    if assigned or not used or len(used) == len(gpus):
        return gpus, []
    return used, [f"The job used only {', '.join(used)}; the gpu/ figures leave out the others."]


def _is_covered(gpu: DeviceStats, name: str) -> bool:
    """By the count of samples and by their time, since the rate of sampling can change."""
    stats = gpu.fields[name]
    if gpu.samples - stats.count <= 1:
        return True
    read_s, whole_s = (times.span_s - times.paused_s for times in (stats.times, gpu.times))
    return stats.count >= _MIN_COVERAGE * gpu.samples and read_s >= _MIN_COVERAGE * whole_s


def _energy_j(gpu: DeviceStats) -> float | None:
    seconds = gpu.times.span_s
    counter, power = gpu.fields.get("energy_j"), gpu.fields.get("power_w")
    # The counter is read once a second, and may have failed part of the way.
    if counter and counter.times.span_s >= seconds - 1.5 and counter.last > counter.first:
        return counter.last - counter.first
    if not (power and gpu.times.is_unbroken and _is_covered(gpu, "power_w")):
        return None
    return power.mean * seconds if power.count >= MIN_POWER_SAMPLES else None


def _notes_on_sampling(gpus: Sequence[DeviceStats], has_energy: bool) -> list[str]:
    notes = []
    for name in _AVERAGED:
        having = [gpu for gpu in gpus if name in gpu.fields]
        if gpu := next((gpu for gpu in having if not _is_covered(gpu, name)), None):
            energy = " and no energy" * (name == "power_w" and not has_energy)
            notes.append(
                f"A GPU's {name} was read in only {gpu.fields[name].count} of {gpu.samples} "
                f"samples, so it has no mean{energy}, and its peak may have been missed."
            )
        elif any(gpu.fields[name].is_weighted for gpu in having):
            notes.append("The samples are unevenly spaced, so the means are weighted by time.")
    broken = [gpu.times for gpu in gpus if gpu.times.span_s and not gpu.times.is_unbroken]
    energy = "there is no energy, and " * (not has_energy)
    if any(times.repeats for times in broken):
        notes.append(
            f"A GPU has several samples at one time, so {energy}its means may be of several GPUs. "
            "If they are of several machines, add a column `host`."
        )
    elif broken:
        notes.append(
            f"The samples' times pause or go back, so {energy}the means are of the samples only."
        )
    return list(dict.fromkeys(notes))


def _steady_means(stats: Sequence[Stats]) -> list[float]:
    if not all(s.steady_count for s in stats):
        return []
    return [s.steady_total / s.steady_count for s in stats]


def summarise(
    devices: Mapping[str, DeviceStats],
    capacities_mib: Mapping[str, float | None],
    assigned: bool,
    samples_per_s: float | None,
) -> tuple[dict[str, float], list[str]]:
    """The metrics, and notes on them."""
    gpus, notes = own_gpus(devices, assigned)

    def of_all(name: str) -> list[Stats]:
        stats = [gpu.fields[name] for gpu in gpus.values() if name in gpu.fields]
        return stats if len(stats) == len(gpus) else []

    def throughout(name: str) -> list[Stats]:
        stats = of_all(name)
        return stats if stats and all(_is_covered(gpu, name) for gpu in gpus.values()) else []

    metrics: dict[str, float] = {}
    for name in _AVERAGED:
        if stats := of_all(name):
            metrics[f"gpu/peak_{name}"] = max(s.peak for s in stats)
        if stats := throughout(name):
            metrics[f"gpu/mean_{name}"] = fmean(s.mean for s in stats)
    sizes = [size for name in gpus if (size := capacities_mib.get(name))]
    if (stats := of_all("memory_mib")) and len(sizes) == len(stats):
        shares = (s.peak / size for s, size in zip(stats, sizes, strict=True))
        metrics["gpu/peak_memory_pct"] = 100 * max(shares)
    if means := _steady_means(throughout("util_pct")):
        metrics["gpu/steady_util_pct"] = fmean(means)
    if samples_per_s and (means := _steady_means(throughout("power_w"))):
        metrics["gpu/joules_per_sample"] = sum(means) / samples_per_s
    energies = [energy for gpu in gpus.values() if (energy := _energy_j(gpu)) is not None]
    if energies and len(energies) == len(gpus):
        metrics["gpu/energy_j"] = sum(energies)
    notes += _notes_on_sampling(list(gpus.values()), "gpu/energy_j" in metrics)
    if stats := of_all("temperature_c"):
        metrics["gpu/peak_temperature_c"] = max(s.peak for s in stats)
    if stats := of_all("throttled_pct"):
        metrics["gpu/throttled_pct"] = fmean(s.mean for s in stats)
    if stats := of_all("ecc_uncorrected"):
        metrics["gpu/ecc_errors"] = sum(s.last - s.first for s in stats)

    host = devices["host"].fields if "host" in devices else {}
    if "cpu_pct" in host:
        metrics["host/mean_cpu_pct"] = host["cpu_pct"].mean
        # The first sample is of a process that has barely started; alone, it is no peak.
        if "rss_mib" in host and host["rss_mib"].count > 1:
            metrics["host/peak_rss_mib"] = host["rss_mib"].peak
    return metrics, notes
