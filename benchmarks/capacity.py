"""How right the capacity is, on a server whose slots and service time are known.

    python benchmarks/capacity.py [truth] [refusals] [streams] [aiperf]

`aiperf` needs that program on PATH, and downloads GPT-2's tokenizer.
"""

import json
import os
import subprocess
import sys

from harness import MLTRACE, ROOT, folder, runs

SERVER = f"{sys.executable} {ROOT}/tests/standins/slot_server.py --port ${{ports.http}}"


def serve(*settings, server=SERVER, prefix=()):
    """Return the metrics and the stages of one run."""
    cwd = folder()
    shared = [f"server.command={server}", "ports.http=24400", "tracking.uri=offline", "gpus=0"]
    command = [*prefix, *MLTRACE, "serve", *shared, "load.warmup_s=1", *settings]
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)
    ((run, _, result),) = runs(cwd)
    return result["metrics"], json.loads((run / "artifacts/load/stages.json").read_text())["stages"]


def search(slots, *settings):
    """Each request holds a slot for 100 ms of prefill and 40 gaps of 10 ms."""
    sizes = (f"args.slots={slots}", "args.prefill_ms=100", "load.output_tokens=41")
    metrics, stages = serve(*sizes, "load.seconds=3", *settings)
    found, true = metrics["capacity/requests_per_s"], slots / 0.5
    print(f"{slots} slots, {' '.join(settings)}: {found:.2f} requests/s against {true:g}", end="")
    print(
        f" ({found / true - 1:+.1%}), at concurrency {metrics['capacity/concurrency']:g},", end=""
    )
    print(f" in {len(stages)} stages")


def truth():
    for slots in (6, 24):
        search(slots, "slo.ttft_ms=200")


def refusals():
    search(12, "slo.ttft_ms=200", "args.queue=0")


def streams():
    """mltrace and its client share the first core, and the server has the last."""
    first, *_, last = sorted(os.sched_getaffinity(0))
    sizes = ("args.slots=256", "args.prefill_ms=100", "args.token_ms=20", "load.output_tokens=96")
    settings = (*sizes, "load.concurrency=[256]", "load.seconds=12", "load.warmup_s=3")
    pinned = {"server": f"taskset -c {last} {SERVER}", "prefix": ("taskset", "-c", str(first))}
    figures = serve(*settings, **pinned)[1][0]["figures"]
    true = {"tokens_per_s": 256 * 96 / 2, "median_ttft_ms": 100, "median_itl_ms": 20}
    for key, value in (true | {"median_latency_ms": 2000}).items():
        print(f"256 streams, {key}: {figures[key]:,.1f} against {value:,.0f}")
    print({key: round(figures[key], 1) for key in ("client_cpu_pct", "client_lag_ms", "failed")})


def aiperf():
    sizes = ("args.slots=8", "args.prefill_ms=100", "load.output_tokens=41")
    settings = (*sizes, "load.concurrency=[4,16]", "load.seconds=8")
    _, ours = serve(*settings)
    _, theirs = serve(*settings, "load.generator=aiperf", "load.tokenizer=openai-community/gpt2")
    for own, other in zip(ours, theirs, strict=True):
        for key in ("requests_per_s", "median_latency_ms", "median_ttft_ms", "median_itl_ms"):
            a, b = own["figures"][key], other["figures"][key]
            print(f"concurrency {own['load']}, {key}: {a:.2f}, aiperf {b:.2f} ({a / b - 1:+.1%})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (truth, refusals, streams, aiperf)}
    for name in sys.argv[1:] or parts:
        parts[name]()
