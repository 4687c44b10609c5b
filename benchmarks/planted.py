"""A training loop with one planted slowdown, for planted_slowdowns.py.

    python benchmarks/planted.py SLOWDOWN [STEPS]

It writes its own synchronised step time, before and after the middle of the run, to pace.json.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).resolve().parents[1] / "mltrace" / "workloads"))
from train_lm import LanguageModel, argument_parser

SLOWDOWN = sys.argv[1]
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = "--layers 6 --width 768 --heads 12 --seq_len 512" if DEVICE == "cuda" else ""
ARGS = argument_parser().parse_args(SIZE.split())
ARGS.attn_implementation = "eager" if SLOWDOWN == "eager" else "sdpa"
BATCH = 4 if SLOWDOWN == "host_bound" else 32


def collate(rows):
    if SLOWDOWN == "loader":
        time.sleep(0.03)
    return torch.stack(rows)


torch.manual_seed(0)
model = LanguageModel(ARGS).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=SLOWDOWN != "foreach")
tokens = torch.randint(256, (1024, ARGS.seq_len + 1))
sampler = torch.randint(len(tokens), (STEPS * BATCH,)).tolist()
loader = DataLoader(tokens, BATCH, sampler=sampler, collate_fn=collate, pin_memory=DEVICE == "cuda")
# The two stretches that are timed. A trace that starts in the middle of the run lies between them.
MARKS = (STEPS // 10, STEPS // 2 - 5, STEPS // 2 + 15, STEPS)
times = []
for step, batch in enumerate(loader, 1):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda" and SLOWDOWN != "fp32"):
        loss = model(batch.to(DEVICE, non_blocking=True))
    loss.backward()
    if SLOWDOWN == "item":
        norms = [parameter.grad.norm().item() for parameter in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    if step in MARKS:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
before_s, after_s = ((times[n + 1] - times[n]) / (MARKS[n + 1] - MARKS[n]) for n in (0, 2))
Path("pace.json").write_text(json.dumps({"before_s": before_s, "after_s": after_s}))
