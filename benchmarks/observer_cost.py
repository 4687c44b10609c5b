"""What the observer costs, each beside the same work without it.

python benchmarks/observer_cost.py [start] [step] [million] [slowdown] [losses]
"""

import json
import os
import subprocess
import sys
import time
from statistics import fmean, median

import harness
from scipy import stats

# The optimizer does nothing and the loader is in memory, so that the observer's share shows.
EMPTY_STEPS = """
import itertools, resource, sys, time, torch
class Nothing(torch.optim.Optimizer):
    def step(self): pass
device = "cuda" if torch.cuda.is_available() else "cpu"
optimizer = Nothing([torch.zeros(1, device=device)], {})
rounds, steps, use_loader = map(int, sys.argv[1:])
batch = [torch.zeros(4, 8), torch.zeros(4)]
loader = torch.utils.data.DataLoader(range(4 * steps), 4, collate_fn=lambda _: batch)
seconds, peaks = [], []
for _ in range(rounds):
    start = time.perf_counter()
    for _ in loader if use_loader else range(steps): optimizer.step()
    seconds.append((time.perf_counter() - start) / steps)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(min(seconds), peaks[0], peaks[-1])
"""
# A model that does nothing, with layers that do nothing. Its arguments are the case and the layers.
EMPTY_MODEL = """
import sys, time, torch
class Nothing(torch.optim.Optimizer):
    def step(self): pass
class Model(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, 2)
        self.layers = tuple(Model(0) for _ in range(layers))
    def forward(self, input_ids, attention_mask=None):
        for layer in self.layers: layer(input_ids)
device = "cuda" if torch.cuda.is_available() else "cpu"
case, model, steps = sys.argv[1], Model(int(sys.argv[2])).to(device), 16_000
rows = [torch.ones(4, 8, dtype=torch.long, device=device) for _ in range(steps)]
loss = torch.zeros((), requires_grad=True)
optimizer = Nothing([loss], {}) if case != "inference" else None
batches = torch.utils.data.DataLoader(range(steps), 1, collate_fn=lambda n: rows[n[0]])
def infer():
    for ids in rows: model(ids)
def train():
    for ids in batches:
        model(input_ids=ids, attention_mask=ids) if case == "masked" else model(ids)
        loss.backward()
        optimizer.step()
seconds = []
for _ in range(5):
    start = time.perf_counter()
    train() if optimizer else infer()
    seconds.append((time.perf_counter() - start) / steps)
print(min(seconds))
"""
CASES = {
    "A model's call as the step": ("inference", 0),
    "The same with 100 inner calls": ("inference", 100),
    "A batch, a model's call, a backward pass and a step": ("plain", 0),
    "The same with a mask to count": ("masked", 0),
}


def environment(observe):
    if not observe:
        return os.environ
    path = [str(harness.ROOT / "mltrace" / "inside" / "site"), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    return os.environ | changes | {"MLTRACE_OBSERVER_DIR": str(harness.folder())}


def python(observe, *arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment(observe), cwd=cwd, text=True)


def loop(observe, style):
    folder = harness.folder()
    python(observe, harness.ROOT / "benchmarks" / "loops.py", style, 200, cwd=folder)
    return json.loads((folder / "clock.json").read_text())


def start():
    seconds = {False: [], True: []}
    for observe in (False, True) * 100:
        began = time.perf_counter()
        python(observe, "-c", "import json")
        seconds[observe].append(time.perf_counter() - began)
    off, on = (1000 * median(seconds[observe]) for observe in (False, True))
    print(f"A process without torch: {on:.2f} ms against {off:.2f} ms, {on - off:+.2f} ms")


def step():
    for use_loader, what in enumerate(("A step", "A step and a batch")):
        outputs = (python(observe, "-c", EMPTY_STEPS, 10, 40_000, use_loader) for observe in (0, 1))
        off, on = (1e6 * float(output.split()[0]) for output in outputs)
        print(f"{what}: {on:.1f} us against {off:.1f} us, {on - off:+.1f} us")
    for what, case in CASES.items():
        off, on = (1e6 * float(python(observe, "-c", EMPTY_MODEL, *case)) for observe in (0, 1))
        print(f"{what}: {on:.1f} us against {off:.1f} us, {on - off:+.1f} us", flush=True)


def million():
    folder = harness.folder()
    job = [sys.executable, "-c", EMPTY_STEPS, "10", "100000", "1"]
    harness.quietly([*harness.MLTRACE, "run", "tracking.uri=offline", "--", *job], folder).wait()
    ((run, _, result),) = harness.runs(folder)
    finalize_s = (run / "result.json").stat().st_mtime - result["ended"]
    _, first_mib, last_mib = map(float, (run / "artifacts" / "job.log").read_text().split()[-3:])
    records_kib = sum(path.stat().st_size for path in run.glob("raw/observer/*")) / 1024
    print(
        f"{result['metrics']['steps']:,.0f} steps: the job held {first_mib:.1f} MiB after a tenth "
        f"and {last_mib:.1f} MiB at the end; {records_kib:.0f} KiB of records; "
        f"finalized in {finalize_s:.1f} s"
    )


def slowdown(pairs=5):
    changes = []
    for pair in range(pairs):
        own = {}
        for observe in (False, True) if pair % 2 else (True, False):
            own[observe] = loop(observe, "silent")
        changes.append(own[True]["step_time_s"] / own[False]["step_time_s"] - 1)
    low, high = stats.ttest_1samp(changes, 0).confidence_interval()
    print(f"Slowdown: {fmean(changes):+.2%}; 95% interval {low:+.2%} to {high:+.2%}")


def losses():
    off, on = (loop(observe, "strict")["loss"] for observe in (False, True))
    print(f"The last loss: {on.hex()} against {off.hex()}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, step, million, slowdown, losses)}
    for name in sys.argv[1:] or parts:
        parts[name]()
