"""Does `why` name each planted slowdown first, and does a trace leave the job's pace as it was?

    python benchmarks/planted_slowdowns.py [REPEATS]

It needs a GPU. The arm `same` is the baseline again, and must get no cause.
"""

import json
import subprocess
import sys

from harness import MLTRACE, ROOT, folder

LOOP = ROOT / "benchmarks" / "planted.py"
REPEATS = int(sys.argv[1]) if sys.argv[1:] else 2
RUN = [*MLTRACE, "run", "tracking.uri=offline"]


def causes():
    cwd = folder()
    arms = "vars.slowdown=none,same,eager,item,loader,fp32,foreach"
    command = f'command=["{sys.executable}","{LOOP}","${{vars.slowdown}}",120]'
    subprocess.run([*RUN, "-m", "profiler=timeline", f"repeats={REPEATS}", arms, command], cwd=cwd)
    output = subprocess.check_output([*MLTRACE, "compare", "--json", "outputs"], cwd=cwd)
    baseline, *others = json.loads(output)["arms"]
    for arm in others:
        change_ms = 1000 * (arm["metrics"]["step_time_s"] - baseline["metrics"]["step_time_s"])
        parts_ms = [1000 * cause["delta_s"] for cause in arm["why"]]
        first = f"{parts_ms[0]:+.2f} ms {arm['why'][0]['what']}" if parts_ms else "no cause"
        print(f"{arm['name']}: {change_ms:+.2f} ms, parts {sum(parts_ms):+.2f} ms; {first}")


def pace_after_the_middle(slowdown, steps, is_traced):
    """Return by what share the loop's own clock is slower in its second half."""
    cwd = folder()
    trace = ["profiler=timeline", f"profiler.start={steps // 2}"] if is_traced else []
    command = [*RUN, *trace, "--", sys.executable, LOOP, slowdown, str(steps)]
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)
    pace = json.loads((cwd / "pace.json").read_text())
    return pace["after_s"] / pace["before_s"] - 1


def paces():
    for slowdown, steps, rounds in (("eager", 160, 1), ("host_bound", 500, 3)):
        changes = {True: [], False: []}
        for is_traced in (True, False) * rounds:
            changes[is_traced].append(f"{pace_after_the_middle(slowdown, steps, is_traced):+.2%}")
        print(f"{slowdown}: after a trace {changes[True]}, and without one {changes[False]}")


if __name__ == "__main__":
    causes()
    paces()
