"""Plant out-of-memory errors on a GPU, and print how mltrace explains each.

    python benchmarks/planted_ooms.py

The last job does not run out, but is told when it would.
"""

import subprocess
import sys
from contextlib import contextmanager, nullcontext

from harness import MLTRACE, folder, runs

LOOP = """\
import sys, torch
batch, kept_mib, steps = map(int, sys.argv[1:])
layers = (torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.GELU()) for _ in range(16))
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())
history = []
for step in range(steps):
    inputs = torch.randn(1024 if step < 2 else batch, 4096, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(torch.empty(kept_mib << 20, dtype=torch.uint8, device="cuda"))
"""
NEIGHBOUR = """
import sys, torch
held = torch.empty(int(0.85 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def neighbour():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as process:
        process.stdout.readline()
        yield


CASES = {
    "too large a batch": (nullcontext, [], "400000 0 5"),
    "tensors kept in a list": (nullcontext, ["memory_lines=true"], "1024 1024 200"),
    "another process": (neighbour, [], "65536 0 5"),
    "slow growth": (nullcontext, [], "1024 64 150"),
}

for name, (surroundings, settings, arguments) in CASES.items():
    cwd = folder()
    (cwd / "train.py").write_text(LOOP)
    command = [*MLTRACE, "run", "tracking.uri=offline", *settings, "--", sys.executable, "train.py"]
    with surroundings():
        subprocess.run([*command, *arguments.split()], cwd=cwd, capture_output=True)
    ((run, _, result),) = runs(cwd)
    print(f"== {name}: {result['outcome']}: {result['cause']}", *result["notes"], sep="\n")
    print(*(text for tag, text in result["tags"].items() if tag.endswith("grows")))
    print(*(path.read_text() for path in run.glob("artifacts/postmortem/*.txt")))
