"""Does `check=true` tell 20 harmless changes from 20 faults, and better than the losses do?

    python benchmarks/checking.py [--jobs N] [--keep FOLDER] [MODEL...]

N of its nine sweeps run at once. TF32 changes nothing without a GPU.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from harness import MLTRACE, ROOT, folder, runs

# Each sweep's model, its harmless changes and its faults. Compiling takes longest, so it is first.
SWEEPS = [
    ("gpt", "compile", ""),
    ("mlp", "compile bf16", "repeated_stream"),
    ("cnn", "ddp workers", "no_set_epoch"),
    ("lstm", "tf32 accumulation fused_optimizer", "no_zero_grad lr_5_percent_off no_clipping"),
    ("encoder", "bf16 sdpa checkpointing", "dropped_mask detached_branch sdpa_without_dropout"),
    ("resnet", "bf16 channels_last fused_optimizer", "no_zero_grad eval_mode lr_5_percent_off"),
    ("gpt", "tf32 bf16 sdpa", "dropped_mask undivided_loss unshifted_labels"),
    ("mlp", "tf32 accumulation", "undivided_loss bf16_weights label_smoothing"),
    ("cnn", "fp16", "ddp_without_sampler bf16_weights no_weight_decay"),
]
# What a fixed tolerance on the losses could be applied to. The best of these is the peer.
LOSS_GAPS = {
    "the first loss": lambda a, b: abs(b[0] / a[0] - 1),
    "the worst of 10 losses": lambda a, b: max(abs(b[n] / a[n] - 1) for n in range(10)),
    "the worst loss": lambda a, b: max(abs(y / x - 1) for x, y in zip(a, b, strict=True)),
    "the mean of the last 20": lambda a, b: abs(fmean(b[-20:]) / fmean(a[-20:]) - 1),
}


def steps_in(log):
    """Return the loss and the peak of GPU memory at each step."""
    found = re.findall(r"^step \d+ loss (\S+) peak_bytes (\d+)", log.read_text(), re.MULTILINE)
    return [(float(loss), int(peak)) for loss, peak in found]


def sweep(number, args):
    model, harmless, faults = SWEEPS[number][0], *map(str.split, SWEEPS[number][1:])
    cwd = args.keep / str(number) if args.keep else folder()
    cwd.mkdir(parents=True, exist_ok=True)
    keys = [f"args.model={model}", f"args.change={','.join(['none', *harmless, *faults])}"]
    job = ["--", args.python, ROOT / "benchmarks" / "changed.py"]
    command = [*MLTRACE, "run", "-m", "check=true", "tracking.uri=offline", *args.set, *keys, *job]
    subprocess.run(command, cwd=cwd, capture_output=True)
    output = subprocess.check_output([*MLTRACE, "compare", "--json", "latest"], cwd=cwd)
    checks = {arm["name"]: arm.get("check") for arm in json.loads(output)["arms"]}
    results, baseline = [], None
    for run, header, _ in runs(cwd):
        timed = steps_in(run / "raw" / "job.log")
        passes = [steps_in(log) for log in run.glob("raw/check/*/raw/job.log")]
        losses, change = [loss for loss, _ in timed], header["params"]["args.change"]
        baseline = baseline or losses
        if change != "none":
            check = checks[header["name"]]
            print(f"{model} {change}: {check['verdict']}. {check['reason']}", flush=True)
            gaps = {name: gap(baseline, losses) for name, gap in LOSS_GAPS.items()}
            result = {"is_fault": change in faults, "verdict": check["verdict"], "gaps": gaps}
            # The step in which a pass is stopped prints nothing.
            cost = {"starts": len(passes), "steps": len(passes[0]) + 1}
            results.append(result | cost | {"memory": passes[0][-1][1] / (timed[-1][1] or 1)})
    return results


def fewest_errors(results, name):
    """Return the errors of the tolerance that is best in hindsight, and that tolerance."""
    gaps = [(r["gaps"][name], r["is_fault"]) for r in results]
    gaps = [(math.inf if math.isnan(gap) else gap, is_fault) for gap, is_fault in gaps]
    return min(
        (sum((gap > limit) != is_fault for gap, is_fault in gaps), limit) for limit, _ in gaps
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", help="by default all")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    parser.add_argument("--python", default=sys.executable, help="the job's interpreter")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    numbers = [n for n, (model, _, _) in enumerate(SWEEPS) if model in (args.models or [model])]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = [r for rs in pool.map(lambda n: sweep(n, args), numbers) for r in rs]
    for is_fault, label in ((False, "harmless changes"), (True, "faults")):
        verdicts = [r["verdict"] for r in results if r["is_fault"] == is_fault]
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("same", "different", "unknown"))
        print(f"{len(verdicts)} {label}: {counts}")
    errors = sum(r["verdict"] != ("different" if r["is_fault"] else "same") for r in results)
    print(f"errors of the check, with each unknown as one: {errors}")
    for name in LOSS_GAPS:
        print(
            "errors of the best tolerance on {}: {} (at {:.2g})".format(
                name, *fewest_errors(results, name)
            )
        )
    starts, steps, memory = (max(r[key] for r in results) for key in ("starts", "steps", "memory"))
    more = f", and {memory - 1:+.1%} GPU memory" if memory else ""
    print(f"an arm's check took at most {starts} start, {steps} steps{more}")


if __name__ == "__main__":
    main()
