"""How long after stall_s the evidence of a hang is complete, in a job of three gloo ranks.

python benchmarks/planted_hangs.py [FAULT...]

Put py-spy on PATH to include it.
"""

import json
import sys

import harness

STALL_S = 3
SCRIPT = harness.ROOT / "tests" / "hangs" / "hanging.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]

for fault in sys.argv[1:] or ["stall", "skip", "worker", "sigstop", "gil"]:
    folder = harness.folder()
    settings = ["tracking.uri=offline", "gpus=0", f"stall_s={STALL_S}", "stop.grace_s=1"]
    command = [*harness.MLTRACE, "run", *settings, "--", *TORCHRUN, SCRIPT, fault]
    harness.quietly(command, folder).wait()
    ((run, _, result),) = harness.runs(folder)
    path = run / "raw" / "stacks" / "hung.0.json"
    snapshot = json.loads(path.read_text())
    limit_reached = snapshot["time"] - snapshot["idle_s"] + STALL_S
    print(f"{fault:8} {path.stat().st_mtime - limit_reached:.1f} s  {result['cause']}")
