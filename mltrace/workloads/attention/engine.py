"""Check and time each shape of a grid. A shape that fails keeps its row, with the reason."""

import argparse
import importlib.util
import json
import random
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch

from . import backends, shapes, timing
from .problem import TOLERANCE, Problem
from .shapes import Call, Shape
from .tables import STATS, TableRow, Tables

_PRECISIONS = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32"}
# The options that take one integer, and those that take a list of integers.
_INTEGER_OPTIONS = (
    *("hidden_size", "q_heads", "kv_heads", "head_dim", "max_model_len", "page_size"),
    *("max_seq_len", "mixed_prefill_kv_length", "mixed_max_batch", "repeats", "cross_check"),
)
_LIST_OPTIONS = (
    *("tp", "prefill_lengths", "decode_batches", "decode_kv_lengths", "mixed_prefill_batches"),
    *("mixed_prefill_lengths", "mixed_decode_batches", "mixed_decode_kv_lengths"),
)
_PROGRESS_EVERY_S = 0.5


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--backend", choices=backends.NAMES, required=True)
    parser.add_argument("--dtype", choices=_PRECISIONS, required=True)
    parser.add_argument("--cache", choices=["cold", "warm"], required=True)
    for name in _INTEGER_OPTIONS:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in _LIST_OPTIONS:
        parser.add_argument(f"--{name}", type=int, nargs="*", required=True)
    return parser


class WrongOutputError(Exception):
    """A kernel ran, but its output is too far from the float32 reference."""


def _failure_status(error: Exception, warned: list[warnings.WarningMessage]) -> str:
    """Return the status column of a shape that failed: wrong, oom or unsupported, and why."""
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, WrongOutputError):
        return f"wrong: {text}"
    if isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in text:
        return f"oom: {text[:200]}"
    # SDPA gives its reasons as warnings. Skip their headings, which end in "because:", and the
    # warnings about the back ends that we turned off.
    reasons = (str(warning.message).partition(" (Triggered")[0] for warning in warned)
    reason = next((r for r in reasons if "because:" not in r and "disabled" not in r), "")
    return f"unsupported: {text} {reason}".strip()[:400]


class Engine:
    """Measures shapes with one back end. `example` is any call of the grid."""

    def __init__(self, args: argparse.Namespace, example: Call) -> None:
        self._device: str = args.device
        self._dtype: torch.dtype = getattr(torch, args.dtype)
        self.backend = backends.load(args.backend, args.page_size, example, self._dtype)
        self.ceilings = timing.ceilings(self._device, self._dtype)
        self._timer = timing.Timer(self._device, args.cache == "cold", args.repeats)

    def _measure(self, call: Call, cross_check: bool) -> TableRow:
        """Check a call's output, time it, and return its columns of the table."""
        problem = Problem(call, self._dtype, self._device)
        kernel = self.backend.prepare(problem)
        error = problem.error(kernel())
        # Written this way round, the test also rejects NaN.
        if not error <= TOLERANCE[self._dtype]:
            raise WrongOutputError(f"its {call.phase} differs from float32 by {error:.2%}")
        times = self._timer.times_ms(kernel)
        median = statistics.median(times)
        spread = (min(times), max(times), statistics.fmean(times), median, statistics.pstdev(times))
        gb_per_s = call.elements * self._dtype.itemsize / median / 1e6
        tflop_per_s = call.flops / median / 1e9
        derived = {
            "gb_per_s": gb_per_s,
            "tflop_per_s": tflop_per_s,
            "bandwidth_pct": 100 * gb_per_s / self.ceilings["gb_per_s"],
            "flops_pct": 100 * tflop_per_s / self.ceilings["tflop_per_s"],
            "error": error,
        }
        if cross_check:
            from triton.testing import do_bench

            derived["do_bench_median"] = do_bench(kernel, return_mode="median")
        stats = zip(STATS, (*spread, len(times)), strict=True)
        values = {f"time_stats.attn_{call.phase}.{stat}": value for stat, value in stats}
        values |= {f"attn_{call.phase}.{key}": value for key, value in derived.items()}
        return {key: f"{value:.6g}" for key, value in values.items()}

    def row(self, shape: Shape, cross_check: bool) -> TableRow:
        """Return the measured columns of a shape. If a call fails, return only the status."""
        row: TableRow = {"status": "ok"}
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                for call in shape.calls:
                    row |= self._measure(call, cross_check)
            except (RuntimeError, ValueError, WrongOutputError) as error:
                return {"status": _failure_status(error, warned)}
        return row


def _shared_columns(args: argparse.Namespace, backend: backends.Backend) -> TableRow:
    """Return the columns that are the same in every row."""
    return {
        "n_embd": args.hidden_size,
        "n_q_head": args.q_heads,
        "n_kv_head": args.kv_heads,
        "block_size": args.page_size,
        "max_model_len": args.max_model_len,
        "attention_backend": backend.label,
        "profiling_precision": _PRECISIONS[args.dtype],
        "model_arch": "generic",
        "quant_signature": "none",
        "measurement_type": "CUDA_EVENT" if args.device == "cuda" else "PERF_COUNTER",
        "model_architecture_profile": "generic",
        "head_dim": args.head_dim,
        "kv_layout": backend.kv_layout,
        "cache_policy": args.cache,
    }


def _shapes_to_cross_check(args: argparse.Namespace, grid: list[Shape]) -> list[Shape]:
    """Choose the shapes to time with Triton's do_bench as well, as a check of our own timer.

    do_bench always flushes the L2 cache, so it can be compared only with cold timings.
    """
    if args.device == "cuda" and args.cache == "cold" and importlib.util.find_spec("triton"):
        return random.Random(0).sample(grid, min(args.cross_check, len(grid)))
    return []


def main() -> None:
    args = argument_parser().parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} cannot use the GPU. Set python=, or gpus=0.")
    torch.set_grad_enabled(False)
    grid = shapes.grid(args)
    print(f"Loading {args.backend} on {args.device}; a first use may compile for minutes.")
    began = time.monotonic()
    engine = Engine(args, grid[0].calls[0])
    facts = {f"ceiling_{name}": value for name, value in engine.ceilings.items()}
    facts["setup_s"] = time.monotonic() - began
    (args.out / "engine.json").write_text(json.dumps(facts))
    tables = Tables(args.out, _shared_columns(args, engine.backend))
    checked = _shapes_to_cross_check(args, grid)
    began, shown_s = time.monotonic(), 0.0
    for done, shape in enumerate(grid, 1):
        row = engine.row(shape, shape in checked)
        tables.add(shape, row)
        if row["status"] != "ok":
            print(f"\r{shape}: {row['status']}")
            if args.device == "cuda":
                # After an illegal memory access this raises an error, which ends the run. CUDA
                # could not measure anything more.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        elapsed_s = time.monotonic() - began
        if elapsed_s - shown_s > _PROGRESS_EVERY_S or done == len(grid):
            print(f"\r{done} of {len(grid)} shapes in {elapsed_s:.0f} s", end="", flush=True)
            shown_s = elapsed_s
    print()
    (args.out / "engine.json").write_text(json.dumps(facts | {"grid_s": elapsed_s}))
