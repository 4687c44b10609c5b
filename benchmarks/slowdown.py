"""Step time of one training under mltrace and under bare torchrun, in interleaved pairs.

    python benchmarks/slowdown.py PAIRS [KEY=VALUE...]

The trainer times itself, so mltrace's own figures play no part.
"""

import re
import subprocess
import sys

import harness
import numpy as np
from scipy import stats


def step_time_s(command, cwd):
    with (cwd / "log").open("w") as log:
        subprocess.run(command, cwd=cwd, stdout=log, stderr=log, check=True)
    return float(re.search(r"Avg sec/step: (\S+)", (cwd / "log").read_text())[1])


def main():
    cwd = harness.folder()
    traced = [*harness.MLTRACE, "train", *sys.argv[2:]]
    bare = ["sh", "-c", subprocess.check_output([*traced, "dry_run=true"], cwd=cwd, text=True)]
    ratios = []
    for pair in range(int(sys.argv[1])):
        order = {"bare": bare, "traced": traced} if pair % 2 else {"traced": traced, "bare": bare}
        times = {name: step_time_s(command, cwd) for name, command in order.items()}
        ratios.append(np.log(times["traced"] / times["bare"]))
        print(times, flush=True)
    low, high = np.expm1(stats.ttest_1samp(ratios, 0).confidence_interval())
    print(f"slowdown {np.expm1(np.mean(ratios)):+.2%}, 95% interval {low:+.2%} to {high:+.2%}")


if __name__ == "__main__":
    main()
