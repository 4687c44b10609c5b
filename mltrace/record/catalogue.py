"""Every metric that mltrace measures: its name, unit, better direction and aggregation."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Metric:
    """One figure for a whole run."""

    name: str
    unit: str
    better: Literal["higher", "lower"] | None
    meaning: str


@dataclass(frozen=True)
class Field:
    """One column of samples."""

    name: str
    unit: str
    # How samples merge into one point of an MLflow series. None stays in the Parquet file only.
    merge: Literal["max", "mean"] | None
    meaning: str


SUMMARY = (
    Metric("wall_s", "s", "lower", "From the command's start to its exit"),
    Metric("startup_s", "s", "lower", "Until the first training step begins"),
    Metric("warmup_s", "s", "lower", "From then to the steady phase, compilation included"),
    Metric("steady_s", "s", None, "Length of the steady phase, without pauses"),
    Metric("paused_s", "s", "lower", "Evaluations and one-off stalls left out of the steady phase"),
    Metric("steps", "steps", None, "The last training step seen"),
    Metric("step_time_s", "s", "lower", "Mean time of a step in the steady phase"),
    Metric("samples_per_step", "samples", None, "Over all processes, with accumulation"),
    Metric("samples_per_s", "1/s", "higher", "Samples a second in the steady phase"),
    Metric("gpu/peak_memory_mib", "MiB", "lower", "Most memory in use, on the fullest GPU"),
    Metric("gpu/peak_memory_pct", "%", "lower", "The largest share of any GPU's memory"),
    Metric("gpu/mean_memory_mib", "MiB", "lower", "Mean over the run and the GPUs"),
    Metric("gpu/mean_util_pct", "%", "higher", "Mean over the run and the GPUs"),
    Metric("gpu/peak_util_pct", "%", "higher", "Highest sample"),
    Metric("gpu/steady_util_pct", "%", "higher", "Mean over the steady phase and the GPUs"),
    Metric("gpu/mean_power_w", "W", "lower", "Mean of one GPU, over the run and the GPUs"),
    Metric("gpu/peak_power_w", "W", "lower", "Highest sample"),
    Metric("gpu/peak_temperature_c", "°C", "lower", "Highest sample"),
    Metric("gpu/energy_j", "J", "lower", "Whole run, all GPUs"),
    Metric("gpu/joules_per_sample", "J", "lower", "Steady phase, all GPUs"),
    Metric("gpu/throttled_pct", "%", "lower", "Share of samples slowed by power or heat"),
    Metric("gpu/ecc_errors", "errors", "lower", "Uncorrected memory errors during the run"),
    Metric("host/mean_cpu_pct", "%", None, "The job's processes together; 100 is one core"),
    Metric("host/peak_rss_mib", "MiB", "lower", "The job's processes together"),
)

GPU_FIELDS = (
    Field("memory_mib", "MiB", "max", "Memory in use, as `nvidia-smi` shows it"),
    Field("util_pct", "%", "mean", "Share of the time in which a kernel ran"),
    Field("memory_util_pct", "%", "mean", "Share of the time in which memory was accessed"),
    Field("power_w", "W", "mean", "Instant power where the driver has it, else a 1 s mean"),
    Field("sm_clock_mhz", "MHz", "mean", "SM clock"),
    Field("clock_reasons", "bits", None, "NVML's clock event reasons"),
    Field("throttled_pct", "%", "mean", "100 while slowed by power or heat, else 0"),
    Field("energy_j", "J", None, "The energy counter, from when the driver was loaded"),
    Field("temperature_c", "°C", "max", "Core temperature"),
    Field("memory_clock_mhz", "MHz", None, "Memory clock"),
    Field("processes", "count", None, "Compute processes on the GPU"),
    Field("job_processes", "count", None, "Those of them known to be the job's"),
    Field("ecc_corrected", "count", None, "Corrected memory errors since the driver was loaded"),
    Field("ecc_uncorrected", "count", None, "Uncorrected ones"),
    Field("sm_active_pct", "%", "mean", "SMs that were busy (Hopper and later)"),
    Field("sm_occupancy_pct", "%", "mean", "Resident warps (Hopper and later)"),
    Field("tensor_active_pct", "%", "mean", "Tensor core activity (Hopper and later)"),
    Field("dram_active_pct", "%", "mean", "Share of DRAM bandwidth (Hopper and later)"),
    Field("pcie_tx_mib_s", "MiB/s", "mean", "PCIe, from the GPU (Hopper and later)"),
    Field("pcie_rx_mib_s", "MiB/s", "mean", "PCIe, to the GPU (Hopper and later)"),
    Field("nvlink_tx_mib_s", "MiB/s", "mean", "NVLink, from the GPU (Hopper and later)"),
    Field("nvlink_rx_mib_s", "MiB/s", "mean", "NVLink, to the GPU (Hopper and later)"),
)

HOST_FIELDS = (
    Field("cpu_pct", "%", "mean", "CPU of the job's processes; 100 is one core"),
    Field("rss_mib", "MiB", "max", "Their resident memory; shared pages count for each process"),
    Field("processes", "count", None, "How many they are"),
)


def key_part(text: str) -> str:
    """A program's name for a value, spelt so that MLflow takes it in a metric key."""
    parts = (re.sub(r"[^\w.\-]+", "_", part, flags=re.ASCII) for part in text.split("/"))
    return "/".join(filter(None, (part.strip("._") for part in parts)))[:200].rstrip("/") or "value"
