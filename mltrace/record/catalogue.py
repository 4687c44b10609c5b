"""Every metric that mltrace measures: its name, unit, better direction and aggregation."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal


@dataclass(frozen=True)
class Metric:
    """One number that describes a whole run."""

    name: str
    unit: str
    better: Literal["higher", "lower"] | None
    meaning: str


@dataclass(frozen=True)
class Field:
    """One column of the GPU samples or of the host samples."""

    name: str
    unit: str
    # How several samples are merged into one point of an MLflow series. A field with None has no
    # series, and is only in the Parquet file.
    merge: Literal["max", "mean"] | None
    meaning: str


@dataclass(frozen=True)
class Counter(Metric):
    """A metric of the kernel that Nsight Compute (ncu) captured."""

    # The unit as ncu writes it.
    ncu_unit: str = "%"

    @property
    def sources(self) -> tuple[str, ...]:
        """Return the names under which ncu may report the metric, the most exact first."""
        return _NCU_NAMES[self.name]


SUMMARY = (
    Metric("wall_s", "s", "lower", "From the command's start to its exit"),
    Metric("startup_s", "s", "lower", "Until the first step begins, or the server is ready"),
    Metric("warmup_s", "s", "lower", "From then to the steady phase, compilation included"),
    Metric("steady_s", "s", None, "Length of the steady phase, without pauses"),
    Metric("paused_s", "s", "lower", "Time left out of the steady phase, such as evaluations"),
    Metric("steps", "steps", None, "The last training step seen, counted through the epochs"),
    Metric("step_time_s", "s", "lower", "Mean time of a step in the steady phase"),
    Metric("step_time_error_pct", "%", "lower", "Its 95% margin, from the noise within the run"),
    Metric("step_time_with_pauses_s", "s", "lower", "Mean step with the pauses that recur"),
    Metric("tokens_per_step", "tokens", None, "Without padding, over all processes"),
    Metric("tokens_per_s", "1/s", "higher", "Tokens a second; for generation, the new ones"),
    Metric("tokens_with_pauses_per_s", "1/s", "higher", "The same with the pauses that recur"),
    Metric("padding_pct", "%", "lower", "Of the positions in the model's input"),
    Metric("samples_per_step", "samples", None, "Over all processes, with accumulation"),
    Metric("samples_per_s", "1/s", "higher", "Samples a second in the steady phase"),
    Metric("samples_with_pauses_per_s", "1/s", "higher", "The same with the pauses that recur"),
    Metric("garbage_collection_pct", "%", "lower", "Of a step, spent in Python's collector"),
    Metric("input_wait_pct", "%", "lower", "Of a step, spent waiting for data"),
    Metric("paused/evaluation_s", "s", "lower", "The part of paused_s spent on evaluations"),
    Metric("paused/checkpoint_s", "s", "lower", "The part of paused_s spent saving checkpoints"),
    Metric("paused/compilation_s", "s", "lower", "The part of paused_s spent compiling again"),
    Metric("paused/trace_s", "s", "lower", "The part of paused_s that tracing cost"),
    Metric(
        "torch/peak_allocated_mib", "MiB", "lower", "Most memory in tensors, on the fullest rank"
    ),
    Metric("torch/peak_reserved_mib", "MiB", "lower", "Most memory that the allocator held"),
    Metric("torch/compile_s", "s", "lower", "Time in torch.compile, on the slowest rank"),
    Metric("torch/recompilations", "count", "lower", "How often a function was compiled again"),
    Metric("torch/graph_breaks", "count", "lower", "Distinct places at which a graph breaks"),
    Metric("torch/cuda_graph_skips", "count", "lower", "Compiled graphs left without a CUDA graph"),
    Metric("torch/compiler_cache_hits", "count", "higher", "Graphs loaded from Inductor's cache"),
    Metric("torch/compiler_cache_misses", "count", "lower", "Graphs that were not in that cache"),
    Metric("client_s", "s", "lower", "How long the client ran: a serve job's steady phase"),
    Metric("gpu/peak_memory_mib", "MiB", "lower", "Most memory in use, on the fullest GPU"),
    Metric("gpu/peak_memory_pct", "%", "lower", "The largest share of any GPU's memory"),
    Metric("gpu/mean_memory_mib", "MiB", "lower", "Mean over the run and the GPUs"),
    Metric("gpu/mean_util_pct", "%", "higher", "Mean over the run and the GPUs"),
    Metric("gpu/peak_util_pct", "%", "higher", "Highest sample"),
    Metric("gpu/steady_util_pct", "%", "higher", "Mean over the steady phase and the GPUs"),
    Metric("gpu/steady_sm_clock_mhz", "MHz", "higher", "Mean over the steady phase and the GPUs"),
    Metric("gpu/mean_power_w", "W", "lower", "Mean of one GPU, over the run and the GPUs"),
    Metric("gpu/peak_power_w", "W", "lower", "Highest sample"),
    Metric("gpu/peak_temperature_c", "°C", "lower", "Highest sample"),
    Metric("gpu/energy_j", "J", "lower", "Whole run, all GPUs"),
    Metric("gpu/joules_per_sample", "J", "lower", "Steady phase, all GPUs"),
    Metric("gpu/throttled_pct", "%", "lower", "Share of samples slowed by power or heat"),
    Metric("gpu/ecc_errors", "errors", "lower", "Uncorrected memory errors during the run"),
    Metric("host/mean_cpu_pct", "%", None, "The job's processes together; 100 is one core"),
    Metric("host/peak_rss_mib", "MiB", "lower", "The peak of `rss_mib`, which workers inflate"),
)

# From a trace. The step/ times are of an untraced step, and add up to step_time_s. The timeline/
# metrics are totals over a trace, for which no untraced step is known.
TRACED = (
    Metric("step/compute_s", "s", "lower", "The union of the kernels that do not communicate"),
    Metric("step/communication_s", "s", "lower", "Communication that compute does not overlap"),
    Metric("step/copy_s", "s", "lower", "Memcpy and memset that neither of those overlaps"),
    Metric("step/idle_s", "s", "lower", "The rest of the step"),
    Metric("step/launches", "count", "lower", "Kernel launches; a CUDA graph is one"),
    Metric("step/syncs", "count", "lower", "Waits of the host for the GPU"),
    Metric("step/operators_s", "s", "lower", "Without a GPU: the operators' own time"),
    Metric("step/data_wait_s", "s", "lower", "Without a GPU: the wait for a DataLoader"),
    Metric("step/other_s", "s", "lower", "Without a GPU: the rest of the step, such as Python"),
    Metric("step/forward_s", "s", "lower", "The busy time of the forward pass"),
    Metric("step/backward_s", "s", "lower", "The busy time of the backward pass"),
    Metric("step/optimizer_s", "s", "lower", "The busy time of the optimizer, with clipping"),
    Metric("step/flops", "FLOP", None, "Of one GPU's matmuls, convolutions and attention"),
    Metric("tflops_per_s", "TFLOP/s", "higher", "step/flops over step_time_s"),
    Metric("mfu_pct", "%", "higher", "That rate, of the card's dense peak for the types used"),
    Metric("timeline/span_s", "s", "lower", "From the GPU's first work to its last"),
    Metric("timeline/compute_s", "s", "lower", "As step/compute_s"),
    Metric("timeline/communication_s", "s", "lower", "As step/communication_s"),
    Metric("timeline/copy_s", "s", "lower", "As step/copy_s"),
    Metric("timeline/idle_s", "s", "lower", "The rest of the span, which the profiler inflates"),
    Metric("timeline/syncs", "count", "lower", "Waits of the host, with the profiler's own"),
)

# From the stages of a serve job. The capacity is that of the fastest stage that met the targets.
LOAD = (
    Metric("load/stages", "count", None, "Stages that were completed"),
    Metric("capacity/requests_per_s", "1/s", "higher", "Requests answered a second"),
    Metric("capacity/goodput_per_s", "1/s", "higher", "Those of them that kept every limit"),
    Metric("capacity/tokens_per_s", "tokens/s", "higher", "Output tokens a second"),
    Metric("capacity/joules_per_token", "J", "lower", "The GPUs' energy for each output token"),
    Metric("capacity/gpus", "count", None, "GPUs that worked in the stage"),
    Metric("capacity/requests_per_s_per_gpu", "1/s", "higher", "For each of those GPUs"),
    Metric("capacity/tokens_per_s_per_gpu", "tokens/s", "higher", "For each of those GPUs"),
    Metric("capacity/concurrency", "requests", "higher", "The stage's load, if a concurrency"),
    Metric("capacity/rate", "1/s", "higher", "The stage's load, if an arrival rate"),
    Metric("capacity/ttft_ms", "ms", "lower", "Time to first token, at slo.percentile"),
    Metric("capacity/itl_ms", "ms", "lower", "Inter-token latency, at slo.percentile"),
    Metric("capacity/latency_ms", "ms", "lower", "Total latency, at slo.percentile"),
)

# On the run of a search: the value that it found. With several arms, /ARM follows the name.
SEARCH_VALUE = "search/value"

# Metrics from an inference server's log. In a run they are series, whose step counts the log's
# lines. `mltrace inspect` reports one value of each for the whole log.
SERVER = (
    Metric("server/gen_throughput", "tokens/s", "higher", "Since the decode line before"),
    Metric("server/running_requests", "requests", None, "In the decode batch"),
    Metric("server/queued_requests", "requests", "lower", "Waiting, at a decode line"),
    Metric("server/token_usage", "share", None, "Of the KV cache, from 0 to 1"),
    Metric("server/accept_length", "tokens", "higher", "Accepted for each speculative step"),
    Metric("server/input_throughput", "tokens/s", "higher", "Since the prefill line before"),
    Metric("server/new_tokens", "tokens", None, "Computed in a prefill batch"),
    Metric("server/cached_tokens", "tokens", None, "Taken from the cache in a prefill batch"),
    Metric("server/decode_lines", "lines", None, "Decode lines in the log"),
    Metric("server/prefill_lines", "lines", None, "Prefill lines in the log"),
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
    Field("other_cpu_pct", "%", None, "Of the job's cores, taken by neither the job nor mltrace"),
    Field("idle_cpu_pct", "%", None, "Of the job's cores, idle"),
)

KERNEL = (
    Counter("kernel/duration_ns", "ns", "lower", "Duration", ncu_unit="ns"),
    Counter("kernel/compute_pct", "%", "higher", "The busiest SM unit, of its peak"),
    Counter("kernel/memory_pct", "%", "higher", "The busiest memory unit, of its peak"),
    Counter("kernel/dram_pct", "%", "higher", "DRAM bandwidth, of its peak"),
    Counter("kernel/tensor_pct", "%", "higher", "Cycles with the tensor pipe active"),
    Counter("kernel/l1_hit_pct", "%", "higher", "L1 hit rate"),
    Counter("kernel/l2_hit_pct", "%", "higher", "L2 hit rate"),
    Counter("kernel/occupancy_pct", "%", "higher", "Achieved occupancy"),
    Counter("kernel/max_occupancy_pct", "%", "higher", "Theoretical occupancy"),
    Counter("kernel/registers", "per thread", None, "Registers", ncu_unit="register/thread"),
    Counter("kernel/blocks", "blocks", None, "The grid's size", ncu_unit=""),
    Counter("kernel/sm_clock_hz", "Hz", None, "SM clock during the capture", ncu_unit="hz"),
)
_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
# For each counter: its names in ncu's raw output, then the labels that versions of ncu give it.
_NCU_NAMES = {
    "kernel/duration_ns": ("gpu__time_duration.sum", "Duration"),
    "kernel/compute_pct": (
        f"sm__throughput.{_OF_PEAK}",
        "Compute (SM) Throughput",
        "Compute (SM) [%]",
        "SM [%]",
    ),
    "kernel/memory_pct": (
        f"gpu__compute_memory_throughput.{_OF_PEAK}",
        "Memory Throughput",
        "Memory [%]",
    ),
    "kernel/dram_pct": (
        f"gpu__dram_throughput.{_OF_PEAK}",
        f"dram__throughput.{_OF_PEAK}",
        "DRAM Throughput",
        "SOL DRAM",
        "SOL FB",
    ),
    "kernel/tensor_pct": (
        f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",
        "SM: Pipe Tensor Cycles Active",
    ),
    "kernel/l1_hit_pct": ("l1tex__t_sector_hit_rate.pct", "L1/TEX Hit Rate", "L1 Hit Rate"),
    "kernel/l2_hit_pct": ("lts__t_sector_hit_rate.pct", "L2 Hit Rate"),
    "kernel/occupancy_pct": (
        "sm__warps_active.avg.pct_of_peak_sustained_active",
        "Achieved Occupancy",
    ),
    "kernel/max_occupancy_pct": ("sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"),
    "kernel/registers": ("launch__registers_per_thread", "Registers Per Thread"),
    "kernel/blocks": ("launch__grid_size", "Grid Size"),
    "kernel/sm_clock_hz": ("gpc__cycles_elapsed.avg.per_second", "SM Frequency"),
}
# A stall reason follows this prefix. The metric is the number of cycles for which a warp stalls
# for that reason, per instruction issued.
STALL_PREFIX = "kernel/stall/"

# What sentences call the metrics that arms are often compared by.
_WORDS = {
    "tokens_per_s": "tokens per second",
    "samples_per_s": "samples per second",
    "step_time_s": "step time",
    "tokens_with_pauses_per_s": "tokens per second with pauses",
    "samples_with_pauses_per_s": "samples per second with pauses",
    "step_time_with_pauses_s": "step time with pauses",
    "wall_s": "wall time",
    "startup_s": "start-up time",
    "warmup_s": "warm-up time",
    "client_s": "client time",
    "tflops_per_s": "TFLOP per second",
    "mfu_pct": "MFU",
    "train/loss": "training loss",
    "gpu/peak_memory_mib": "peak GPU memory",
    "gpu/energy_j": "energy",
    "gpu/joules_per_sample": "energy per sample",
    "host/peak_rss_mib": "summed resident memory",
    "torch/peak_allocated_mib": "peak tensor memory",
    "torch/compile_s": "compile time",
    "timeline/span_s": "traced time",
    "kernel/duration_ns": "kernel time",
    "attention/geomean_us": "attention time",
    "capacity/requests_per_s": "capacity",
    "capacity/tokens_per_s": "tokens per second at capacity",
    "capacity/joules_per_token": "energy per token",
    "client/median_latency_ms": "median latency",
    "client/median_ttft_ms": "median time to first token",
    "reported/output_throughput": "output tokens per second",
    "reported/request_throughput": "requests per second",
}
_RATE = re.compile(r"throughput|_per_s(ec|econd)?(_|$)")
_TIME = re.compile(r"_[num]?s(/|$)|runtime$|duration$|sec_per_step$")


def in_words(name: str) -> str:
    """Return what a sentence calls a metric. A rare one, or the user's own, keeps its key."""
    return _WORDS.get(name, name)


def is_speed(name: str, better: str | None) -> bool:
    """Return whether a better value of a metric means "faster": it is a rate or a time."""
    return better == ("higher" if _RATE.search(name) else "lower" if _TIME.search(name) else "")


def better_direction(name: str) -> str | None:
    """Return whether a "higher" or a "lower" value is better, or None if that is not known.

    For a metric that is not in the catalogue, the direction is guessed from its name.
    """
    for metric in (*SUMMARY, *TRACED, *LOAD, *SERVER, *KERNEL):
        if metric.name == name:
            return metric.better
    if re.search(r"throughput|_per_s(ec|econd)?$|accuracy|roofline", name):
        return "higher"
    return "lower" if re.search(r"_[num]?s$|loss$|runtime$|duration$|sec_per_step$", name) else None


@lru_cache(maxsize=1024)
def key_part(text: str) -> str:
    """Respell a program's name for a value, so that MLflow accepts it in a metric key."""
    safe = re.sub(r"[^\w.\-/]+", "_", text, flags=re.ASCII)
    parts = [part.strip("._") for part in safe.split("/")]
    key = "/".join(part for part in parts if part)
    return key[:200].rstrip("/") or "value"
