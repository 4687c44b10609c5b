"""Random loops that know their own work: `python generated_loops.py FIRST_SEED LAST_SEED`.

Each rank of a loop is a forked process, which writes its samples and tokens in each step to
SEED-RANK.json. A seed gives the same loop on all its ranks.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

STEPS = 12
WIDTH = 6
CHOICES = {
    "data": ["vectors", "images", "sequences", "time_first", "graphs", "ids", "masked", "pad_id"],
    "loader": [None, None, "plain", "plain", "stream", "sampler"],
    "passing": ["positional", "keywords", "dictionary", "list"],
    "model": ["one", "one", "two", "teacher", "recomputed", "siamese", "compiled"],
    "update": ["optimizer", "optimizer", "by_hand", None],
    "accumulation": [1, 1, 2, 3],
    "batch": [1, 2, 3, 5, 6, 8],
    "evaluates_first": [False, False, True],
    "ranks": [None] * 12 + ["ddp", "sampler", "tensor_parallel", "by_hand"],
}


def settings(seed):
    chooser = random.Random(seed)
    chosen = {name: chooser.choice(values) for name, values in CHOICES.items()}
    if chosen["update"] != "optimizer":
        chosen["accumulation"] = 1
    if chosen["ranks"] == "sampler":
        chosen["loader"] = "plain"
    return chosen


class Model(nn.Module):
    def __init__(self, data, is_recomputed=False):
        super().__init__()
        self.is_recomputed = is_recomputed
        self.first = {
            "images": nn.Conv2d(3, WIDTH, 1),
            "time_first": nn.GRU(WIDTH, WIDTH),
            "ids": nn.Embedding(50, WIDTH),
            "masked": nn.Embedding(50, WIDTH),
            "pad_id": nn.Embedding(50, WIDTH, padding_idx=0),
        }.get(data, nn.Linear(WIDTH, WIDTH))
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, attention_mask=None, edges=None):
        if isinstance(x, (dict, list)):
            x = x["x"] if isinstance(x, dict) else x[0]
        hidden = self.first(x)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        hidden = hidden.mean((2, 3)) if hidden.ndim == 4 else hidden
        if self.is_recomputed:
            return checkpoint(self.last, hidden, use_reentrant=False)
        return self.last(hidden)


def sample(data):
    length = random.randint(2, 9)
    shapes = {"vectors": (WIDTH,), "images": (3, 4, 4), "graphs": (length, WIDTH)}
    if data in ("masked", "pad_id", "ids"):
        return torch.randint(1, 50, (7 if data == "ids" else length,))
    return torch.randn(shapes.get(data, (7, WIDTH)))


def collate(data, samples):
    """Return the model's inputs, and the true samples and tokens."""
    if data == "graphs":
        inputs = {"x": torch.cat(samples), "edges": torch.zeros(2, 11, dtype=torch.long)}
    else:
        inputs = {"x": nn.utils.rnn.pad_sequence(samples, batch_first=data != "time_first")}
    if data == "masked":
        inputs["attention_mask"] = (inputs["x"] != 0).long()
    is_text = not samples[0].is_floating_point()
    return inputs, (len(samples), sum(map(len, samples)) if is_text else 0)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def batches_of(chosen, count, size):
    data, parts = chosen["data"], 2 if chosen["ranks"] == "sampler" else 1
    samples = [sample(data) for _ in range(count * size * parts)]
    groups = [range(start, start + size) for start in range(0, len(samples), size)]
    options = {"collate_fn": lambda some: collate(data, some)}
    if chosen["loader"] == "sampler":
        groups = [group[: random.randint(1, size)] for group in groups]
        return DataLoader(samples, batch_sampler=groups, **options)
    if chosen["loader"]:
        sampler = DistributedSampler(samples) if parts > 1 else None
        dataset = Stream(samples) if chosen["loader"] == "stream" else samples
        return DataLoader(dataset, size, sampler=sampler, **options)
    return (collate(data, [samples[index] for index in group]) for group in groups)


def call(model, inputs, passing):
    if passing == "positional":
        return model(inputs["x"], inputs.get("attention_mask"), inputs.get("edges"))
    if passing == "list":
        return model([inputs["x"]], **{k: value for k, value in inputs.items() if k != "x"})
    return model(inputs) if passing == "dictionary" else model(**inputs)


def run(seed, rank):
    chosen = settings(seed)
    random.seed(seed + (0 if chosen["ranks"] == "tensor_parallel" else rank))
    model = Model(chosen["data"], chosen["model"] == "recomputed" and bool(chosen["update"]))
    teacher, head, loss = Model(chosen["data"]), nn.Linear(WIDTH, 1), nn.MSELoss()
    if chosen["ranks"]:
        store = dist.FileStore(f"{seed}.store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if chosen["ranks"] == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if chosen["ranks"] == "tensor_parallel":
        init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    if chosen["model"] == "compiled":
        model = torch.compile(model, backend="eager", dynamic=True)
    optimizer = torch.optim.SGD(model.parameters(), 0) if chosen["update"] == "optimizer" else None
    if chosen["evaluates_first"] and chosen["update"]:
        with torch.no_grad():
            for inputs, _ in batches_of(chosen, 2 * STEPS, 4):
                call(model, inputs, chosen["passing"])
    done = []
    torch.set_grad_enabled(bool(chosen["update"]))
    for inputs, counts in batches_of(chosen, STEPS * chosen["accumulation"], chosen["batch"]):
        # This is slow enough for every step to be counted.
        time.sleep(0.003)
        output = call(model, inputs, chosen["passing"])
        if chosen["model"] == "two":
            output = head(output)
        elif chosen["model"] == "teacher" and chosen["update"]:
            with torch.no_grad():
                call(teacher, inputs, chosen["passing"])
        elif chosen["model"] == "siamese" and chosen["update"] and not counts[1]:
            output = output + call(model, inputs, chosen["passing"])
        if chosen["update"]:
            loss(output, torch.zeros_like(output)).backward()
        done.append(counts)
        if optimizer and len(done) % chosen["accumulation"] == 0:
            optimizer.step()
    Path(f"{seed}-{rank}.json").write_text(json.dumps({"pid": os.getpid(), "batches": done}))
    if chosen["ranks"]:
        dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], 0)  # The first optimizer imports much of torch.
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        ranks = range(2 if settings(seed)["ranks"] else 1)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run, args=(seed, rank)) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
