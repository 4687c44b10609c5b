"""Search for the largest batch on a GPU, and check the answer without mltrace.

    python benchmarks/largest_batch.py [START]

The batch that was found must run for 100 steps, and the next one must run out of memory.
"""

import subprocess
import sys

from harness import MLTRACE, folder, runs

LOOP = """\
import sys, torch
batch, steps = map(int, sys.argv[1:])
layers = (torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(16))
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(steps):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(torch.randn(batch, 8192, 1024, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
"""

cwd = folder()
(cwd / "train.py").write_text(LOOP)
job = [sys.executable, "train.py"]
start = sys.argv[1] if sys.argv[1:] else 16
settings = ["tracking.uri=offline", "search.key=vars.bs", f"vars.bs={start}"]
command = [*MLTRACE, "run", *settings, "--", *job, "${vars.bs}", "100000"]
subprocess.run(command, cwd=cwd, stderr=subprocess.DEVNULL, check=True)
trials = {int(header["params"]["vars.bs"]): result["outcome"] for _, header, result in runs(cwd)}
print(f"{len(trials)} trials: {trials}")
largest = max(batch for batch, outcome in trials.items() if outcome == "ok")
for batch in (largest, largest + 1):
    done = subprocess.run([*job, str(batch), "100"], cwd=cwd, capture_output=True, text=True)
    ending = "runs out of memory" if "OutOfMemoryError" in done.stderr else "fails"
    print(f"On its own, batch {batch} {ending if done.returncode else 'runs'}.")
