"""Ordinary training loops, each timed by its own synchronised clock, for observer_accuracy.py.

    python benchmarks/loops.py STYLE [STEPS]

A loop prints nothing while it trains. It writes its step time and its last loss to clock.json.
The style `strict` is deterministic, and fails if anything waits for the GPU after the warm-up.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

sys.path.append(str(Path(__file__).resolve().parents[1] / "mltrace" / "workloads"))
from train_lm import LanguageModel, argument_parser

STYLE = sys.argv[1]
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 400
WARMUP_STEPS = 30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = "--layers 6 --width 768 --heads 12 --seq_len 512" if DEVICE == "cuda" else ""
ARGS = argument_parser().parse_args(SIZE.split())
ARGS.attn_implementation = "eager" if STYLE == "eager" else "sdpa"
ARGS.layers = 2 if STYLE in ("reduce-overhead", "graph") else ARGS.layers
BATCH = 32

if STYLE == "strict":
    # Without this, two runs on a GPU differ in the last digits of their losses.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model = LanguageModel(ARGS).to(DEVICE)
accumulation = 4 if STYLE == "accumulation" else 1
tokens = torch.randint(256, (1024, ARGS.seq_len + 1))
sampler = torch.randint(len(tokens), (STEPS * BATCH * accumulation,)).tolist()
loader = DataLoader(TensorDataset(tokens), BATCH, sampler=sampler, pin_memory=DEVICE == "cuda")
times = {}


def finished(step):
    if step in (WARMUP_STEPS, STEPS):
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode(0)
            torch.cuda.synchronize()
        if DEVICE == "cuda" and STYLE == "strict" and step == WARMUP_STEPS:
            torch.cuda.set_sync_debug_mode("error")
        times[step] = time.perf_counter()


def make_optimizer(**options):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=DEVICE == "cuda", **options)


def plain():
    forward = torch.compile(model, mode=STYLE) if STYLE == "reduce-overhead" else model
    optimizer = make_optimizer()
    scaler = torch.amp.GradScaler(DEVICE, enabled=STYLE == "scaler")
    precision = torch.float16 if STYLE == "scaler" else torch.bfloat16
    for number, (batch,) in enumerate(loader, 1):
        with torch.autocast(DEVICE, precision, enabled=DEVICE == "cuda"):
            loss = forward(batch.to(DEVICE, non_blocking=True))
        scaler.scale(loss).backward()
        if number % accumulation == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            finished(number // accumulation)
    return loss


def graph():
    """The whole step, with its optimizer, is replayed from one CUDA graph."""
    optimizer, batch = make_optimizer(capturable=True), tokens[:BATCH].to(DEVICE)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    whole_step = torch.cuda.CUDAGraph()
    with torch.cuda.graph(whole_step):
        loss = step()
    for number in range(4, STEPS + 1):
        whole_step.replay()
        finished(number)
    return loss


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            self.loss = self.model(batch[0])
            self.log("train_loss", self.loss)
            return self.loss

        def on_train_batch_end(self, *_):
            finished(self.global_step)

        def configure_optimizers(self):
            return make_optimizer()

    module = Module()
    Trainer(max_steps=STEPS).fit(module, loader)
    return module.loss


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, windows):
            return {"loss": self.model(windows)}

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            finished(state.global_step)

    options = {"per_device_train_batch_size": BATCH, "bf16": DEVICE == "cuda", "report_to": []}
    arguments = TrainingArguments("trainer", max_steps=STEPS, **options)
    rows = [{"windows": tokens[index]} for index in sampler]
    result = Trainer(Wrapped(), arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return torch.tensor(result.training_loss)


last_loss = {"graph": graph, "lightning": lightning, "trainer": trainer}.get(STYLE, plain)()
step_time_s = (times[STEPS] - times[WARMUP_STEPS]) / (STEPS - WARMUP_STEPS)
figures = {"step_time_s": step_time_s, "loss": last_loss.item()}
if DEVICE == "cuda":
    figures["peak_allocated_mib"] = torch.cuda.max_memory_allocated() / 2**20
Path("clock.json").write_text(json.dumps(figures))
