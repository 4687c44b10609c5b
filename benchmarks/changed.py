"""A training with one harmless change or one fault, for checking.py.

    python benchmarks/changed.py --model MODEL --change CHANGE

It uses a GPU if there is one, and then larger models.
"""

import argparse
import contextlib
import os
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--change", default="none")
parser.add_argument("--steps", type=int, default=40)
ARGS = parser.parse_args()
CHANGE = ARGS.change
if CHANGE.startswith("ddp") and "RANK" not in os.environ:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    os.execv(sys.executable, [sys.executable, *launcher, "--nproc_per_node=2", *sys.argv])

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils import data  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LENGTH = (256, 128) if DEVICE == "cuda" else (32, 16)
BATCH, VOCABULARY, CLASSES, HEADS = 32, 200, 10, 4


def branch(layers, x):
    if CHANGE == "checkpointing":
        return checkpoint(layers, x, use_reentrant=False)
    return layers(x)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.is_detached = CHANGE == "detached_branch" and number == 1
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *layers, nn.Dropout(0.1))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mask = None if CHANGE == "dropped_mask" else mask
        if CHANGE in ("sdpa", "sdpa_without_dropout"):
            rate = 0.1 * (CHANGE == "sdpa")
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout_p=rate)
        else:
            scores = q @ k.mT / (1 if CHANGE == "unscaled_scores" else q.shape[-1] ** 0.5)
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            mixed = functional.dropout(scores.softmax(-1), 0.1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + (self.mlp(x.detach()) if self.is_detached else branch(self.mlp, x))


class Transformer(nn.Module):
    """A GPT, or an encoder that classifies padded rows."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(map(Block, range(2)))
        self.head = nn.Linear(WIDTH, VOCABULARY if ARGS.model == "gpt" else CLASSES)

    def forward(self, ids):
        x = self.tokens(ids) + self.places.weight
        causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=ids.device).tril()
        for block in self.blocks:
            x = block(x, causal if ARGS.model == "gpt" else (ids != 0)[:, None, None])
        return self.head(x if ARGS.model == "gpt" else x[:, 0])


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        norms = [nn.BatchNorm2d(channels) for _ in range(2)]
        self.layers = nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1])

    def forward(self, x):
        return (x + branch(self.layers, x)).relu()


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.head(self.lstm(self.tokens(ids))[0])


def resnet():
    channels = WIDTH // 4
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(nn.Conv2d(3, channels, 3), Residual(channels), Residual(channels), *pool)


def cnn():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Linear(32 * 6 * 6, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES)
    return nn.Sequential(*layers, nn.Dropout(0.25), nn.Flatten(), *head)


def mlp():
    hidden = nn.Linear(3 * 16 * 16, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(WIDTH, CLASSES))


class Images(data.Dataset):
    """Noisy copies of one pattern for each class, flipped at random."""

    def __init__(self, count):
        self.labels = torch.randint(CLASSES, (count,))
        patterns = torch.randn(CLASSES, 3, 16, 16) + torch.randn(CLASSES, 3, 1, 1)
        self.images = 0.3 * patterns[self.labels] + torch.randn(count, 3, 16, 16)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        flips = torch.rand(()) < 0.5
        return self.images[index].flip(2) if flips else self.images[index], self.labels[index]


class Stream(data.IterableDataset):
    def __init__(self, images):
        self.images = images

    def __iter__(self):
        return zip(self.images.images, self.images.labels, strict=True)


def texts(count):
    """Return rows in which each token follows from the one before it, with their labels."""
    ids = torch.randint(1, 4, (count, LENGTH + 1)).cumsum(1) + torch.randint(99, (count, 1))
    ids = ids % (VOCABULARY - 1) + 1
    if ARGS.model != "encoder":
        labels = ids[:, :-1] if CHANGE == "unshifted_labels" else ids[:, 1:]
        return data.TensorDataset(ids[:, :-1], labels)
    is_token = torch.arange(LENGTH) < torch.randint(4, LENGTH, (count, 1))
    return data.TensorDataset(ids[:, :-1] * is_token, ids[:, 1] % CLASSES)


def make_loader(rank, ranks, parts):
    options = {"batch_size": BATCH // ranks // parts}
    options["num_workers"] = 2 * (CHANGE in ("workers", "repeated_stream"))
    if ARGS.model == "mlp":
        return data.DataLoader(Stream(Images(2048)), **options)
    dataset = Images(20 * BATCH) if ARGS.model in ("resnet", "cnn") else texts(20 * BATCH)
    if CHANGE == "ddp_without_sampler":
        rank, ranks = 0, 1
    return data.DataLoader(
        dataset, sampler=data.DistributedSampler(dataset, ranks, rank), **options
    )


def make_optimizer(model):
    options = {"fused": True} if CHANGE == "fused_optimizer" else {"foreach": False}
    scale = 0.95 if CHANGE == "lr_5_percent_off" else 1
    if ARGS.model in ("resnet", "mlp"):
        return torch.optim.SGD(model.parameters(), 0.02 * scale, momentum=0.9, **options)
    decay = 0 if CHANGE == "no_weight_decay" else 0.1
    return torch.optim.AdamW(model.parameters(), 1e-3 * scale, weight_decay=decay, **options)


def main():
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    parts = 2 if CHANGE in ("accumulation", "undivided_loss") else 1
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = CHANGE == "tf32"
    loader = make_loader(rank, ranks, parts)
    makers = {"gpt": Transformer, "encoder": Transformer, "lstm": Lstm}
    model = (makers | {"resnet": resnet, "cnn": cnn, "mlp": mlp})[ARGS.model]().to(DEVICE)
    if CHANGE == "channels_last":
        model.to(memory_format=torch.channels_last)
    if CHANGE == "bf16_weights":
        model.bfloat16()
    if CHANGE == "eval_mode":
        model.eval()
    optimizer = make_optimizer(model)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    if CHANGE == "compile":
        model = torch.compile(model)
    low = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(CHANGE)
    scaler = torch.amp.GradScaler(DEVICE, enabled=CHANGE == "fp16")

    def batches():
        for epoch in range(1000):
            if CHANGE != "no_set_epoch" and hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            yield from loader

    stream = batches()
    for step in range(1, ARGS.steps + 1):
        total = 0
        for _ in range(parts):
            inputs, labels = (each.to(DEVICE) for each in next(stream))
            if CHANGE == "bf16_weights" and inputs.is_floating_point():
                inputs = inputs.bfloat16()
            with model.no_sync() if CHANGE == "ddp_without_sync" else contextlib.nullcontext():
                with torch.autocast(DEVICE, low, enabled=bool(low)):
                    logits = model(inputs).float().flatten(0, -2)
                smoothing = 0.1 * (CHANGE == "label_smoothing")
                loss = functional.cross_entropy(logits, labels.flatten(), label_smoothing=smoothing)
                scaler.scale(loss if CHANGE == "undivided_loss" else loss / parts).backward()
            total += loss.detach() / parts
        if ARGS.model in ("gpt", "lstm") and CHANGE != "no_clipping":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.02)
        scaler.step(optimizer)
        scaler.update()
        if CHANGE != "no_zero_grad":
            optimizer.zero_grad()
        if ranks > 1:
            torch.distributed.all_reduce(total)
        peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
        if not rank:
            print(f"step {step} loss {float(total) / ranks:.8f} peak_bytes {peak}")


main()
