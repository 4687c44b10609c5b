"""Run many variants of one job under the check's pass, each in a fork, so torch is imported once.

python scenarios.py FOLDER NAME[+disturbed]...
"""

import copy
import gc
import itertools
import os
import sys
import types
from pathlib import Path

import numpy
import torch
import torch._dynamo
from torch import nn
from torch.nn import functional
from torch.utils import data

ROWS, BATCH = 96, 8


class Rows(data.Dataset):
    def __init__(self, count, is_cached):
        self.shifts, self.is_cached = {}, is_cached
        self.inputs, self.labels = torch.randn(count, 4, 8), torch.randint(3, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if index not in self.shifts or not self.is_cached:
            self.shifts[index] = numpy.random.rand()
        return self.inputs[index] + self.shifts[index], self.labels[index]


class Stream(data.IterableDataset):
    def __init__(self, rows, is_sharded):
        self.rows, self.is_sharded = rows, is_sharded

    def __iter__(self):
        worker = data.get_worker_info() if self.is_sharded else None
        own = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        return zip(self.rows.inputs[own], self.rows.labels[own], strict=True)


class Model(nn.Module):
    def __init__(self, has):
        super().__init__()
        self.has = has
        width = 600 if has("wide") else 16
        self.first, self.norm = nn.Linear(8, width), nn.LayerNorm(width)
        depth = 260 if has("deep") else 1
        self.branch = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.head = nn.Linear(width, 3)
        # Until this layer has moved, no other gets a gradient.
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        x, has = self.norm(self.first(x)), self.has
        if has("sdpa"):
            x = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * has("dropout"))
        else:
            x = functional.dropout((x @ x.mT / 4).softmax(-1), 0.1, self.training) @ x
        branch = self.branch(x.detach() if has("detached") else x)
        x = functional.dropout(x + branch, 0.1, self.training).mean(1)
        return self.head(x + torch.randn_like(x) if has("noisy") else x)


def make_loader(has):
    rows = Rows(ROWS, has("cached"))
    options = {"batch_size": BATCH * (1 + has("batch")) // (1 + has("split"))}
    options["num_workers"] = 2 * has("workers")
    if has("alike"):
        options["worker_init_fn"] = lambda _: numpy.random.seed(0)
    if has("stream"):
        return data.DataLoader(Stream(rows, has("sharded")), **options)
    return data.DataLoader(rows, shuffle=True, persistent_workers=has("workers"), **options)


def infer(model, loader, has):
    model.eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=has("bf16")):
        model.head.weight.normal_()
        if has("traced"):
            model = torch.jit.trace(model, torch.ones(BATCH, 4, 8), check_trace=False)
        for _ in range(2 * has("warm") + 10 * has("warmer")):
            model(torch.ones(BATCH, 4, 8))
        for inputs, _ in itertools.islice(loader, 3 if has("short") else None):
            model(inputs.flip(2) if has("flipped") else inputs)


def train(model, loader, has):
    rate = 0.0095 if has("lr") else 0.01
    optimizer = (
        None if has("hand") else torch.optim.AdamW(model.parameters(), rate, fused=has("fused"))
    )
    call = torch.compile(model, backend="aot_eager") if has("compiled") else model
    parts = 1 + has("split")
    average = copy.deepcopy(model)
    milestones = [1, 30, 50 if has("milestone") else 60]
    scheduler = optimizer and torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, 0.3)
    # As a ReLU that flips does, this spoils the gradient of one step.
    flips = iter([0, 0, 0.01 * has("flip")])
    model.norm.bias.register_hook(lambda gradient: gradient + next(flips, 0) * gradient.roll(1))
    for _ in range(3):
        if has("reseeded"):
            torch.manual_seed(1)
        for number, (inputs, labels) in enumerate(loader, 1):
            with torch.autocast("cpu", torch.bfloat16, enabled=has("bf16")):
                logits = call(inputs.to(model.head.weight.dtype)).float()
            loss = functional.cross_entropy(logits, labels)
            if has("lazy") and number == 4:
                loss = loss + 0.002 * model.norm.weight.sum()
            if has("functional"):
                model.head.bias.data -= torch.autograd.grad(loss, model.head.bias)[0]
                continue
            (loss if has("undivided") else loss / parts).backward()
            if number % parts:
                continue
            for parameter in model.parameters() if has("rescaled") else ():
                parameter.grad /= parts
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            if optimizer:
                optimizer.step()
            for parameter in () if optimizer else model.parameters():
                parameter.data -= 100 * rate * parameter.grad
            if not has("stale"):
                model.zero_grad()
            for kept, now in zip(average.parameters(), model.parameters(), strict=True):
                kept.data.lerp_(now.data, (0.01 if has("decay") else 0.001) * (not has("no_ema")))
            if has("short") and number == 4:
                return
        if scheduler and not has("unscheduled"):
            scheduler.step()
        model.train(not has("evaluated"))


def run(name):
    has = set(name.split("+")).__contains__
    torch.manual_seed(os.getpid() if has("unseeded") else 1)
    loader, model = make_loader(has), Model(has)
    model.to(torch.bfloat16 if has("cast") else torch.float32)
    model.first.requires_grad_(not has("frozen"))
    (infer if has("infer") else train)(model, loader, has)


def main():
    torch.set_num_threads(1)
    output = sys.modules["_mltrace_inside.check.output"]
    # mltrace would kill a process that waits.
    output.threading = types.SimpleNamespace(Event=lambda: os._exit(0))
    # The pass looks through all objects for models. Torch's own would take most of the test's time.
    gc.freeze()
    gc.unfreeze = lambda: None
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1], name)
        folder.mkdir()
        if not os.fork():
            is_disturbed, may_train = "disturbed" in name, "infer" not in name
            output.SETTINGS.update(folder=str(folder), disturbed=is_disturbed, may_train=may_train)
            run(name)
            return
        assert os.wait()[1] == 0, name


main()
