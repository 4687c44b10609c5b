"""The observer's step time beside each loop's own synchronised clock. This needs a GPU.

python benchmarks/observer_accuracy.py [STYLE...]
"""

import json
import subprocess
import sys

import harness

STEPS = {"silent": 400, "eager": 200, "accumulation": 130, "scaler": 400, "reduce-overhead": 1000}
STEPS |= {"graph": 1000, "lightning": 150, "trainer": 300}


def main():
    for style in sys.argv[1:] or STEPS:
        folder = harness.folder()
        job = [sys.executable, harness.ROOT / "benchmarks" / "loops.py", style, str(STEPS[style])]
        command = [*harness.MLTRACE, "run", "tracking.uri=offline", "--", *job]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            print(f"{style} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
            continue
        own = json.loads((folder / "clock.json").read_text())
        ((_, _, result),) = harness.runs(folder)
        metrics = result["metrics"]
        if "step_time_s" not in metrics:
            print(f"{style} has no step time:", *result["notes"])
            continue
        error = metrics["step_time_s"] / own["step_time_s"] - 1
        source = result["tags"]["mltrace.step_time_from"]
        print(f"{style}: {1000 * own['step_time_s']:.3f} ms; by the {source} {error:+.3%}")
        shown = ("steps", "samples_per_step", "input_wait", "torch/", "paused")
        print("  ", {k: round(v, 2) for k, v in metrics.items() if k.startswith(shown)})
        print("  ", own, *result["notes"], flush=True)


if __name__ == "__main__":
    main()
