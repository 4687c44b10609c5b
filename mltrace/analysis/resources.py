"""The gpu/ and host/ summary metrics. A figure that any of the job's GPUs lacks is absent."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from mltrace.analysis.telemetry import DeviceStats, Stats

# Fewer samples of power than this say little about a run's energy.
_MIN_POWER_SAMPLES = 10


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


def _energy_j(gpu: DeviceStats) -> float | None:
    seconds = gpu.last_time - gpu.first_time
    if not math.isfinite(seconds):
        return None  # The samples have no times.
    counter, power = gpu.fields.get("energy_j"), gpu.fields.get("power_w")
    # The counter is read once a second, and may have failed part of the way.
    spanned = gpu.energy_span[1] - gpu.energy_span[0] >= seconds - 1.5
    if counter and spanned and counter.last > counter.first:
        return counter.last - counter.first
    if power and power.count >= _MIN_POWER_SAMPLES:
        return power.mean * seconds
    return None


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

    metrics: dict[str, float] = {}
    for name in ("memory_mib", "util_pct", "power_w"):
        if stats := of_all(name):
            metrics[f"gpu/peak_{name}"] = max(s.peak for s in stats)
            metrics[f"gpu/mean_{name}"] = fmean(s.mean for s in stats)
    sizes = [size for name in gpus if (size := capacities_mib.get(name))]
    if (stats := of_all("memory_mib")) and len(sizes) == len(stats):
        shares = (s.peak / size for s, size in zip(stats, sizes, strict=True))
        metrics["gpu/peak_memory_pct"] = 100 * max(shares)
    if means := _steady_means(of_all("util_pct")):
        metrics["gpu/steady_util_pct"] = fmean(means)
    if samples_per_s and (means := _steady_means(of_all("power_w"))):
        metrics["gpu/joules_per_sample"] = sum(means) / samples_per_s
    energies = [energy for gpu in gpus.values() if (energy := _energy_j(gpu)) is not None]
    if energies and len(energies) == len(gpus):
        metrics["gpu/energy_j"] = sum(energies)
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
