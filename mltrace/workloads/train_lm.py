"""Train a small byte-level transformer language model with DDP. Start it with torchrun."""

import argparse
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

# If torch imported this later, its default arguments would hold the process group for ever. gloo's
# threads would then outlive destroy_process_group, and now and then abort Python as it exits.
import torch.distributed.nn
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

# Each byte value is one token.
VOCABULARY_SIZE = 256
SDPA_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
PROGRESS_EVERY_S = 0.1
# The average step time at the end leaves out these first steps.
WARMUP_STEPS = 10


def argument_parser() -> argparse.ArgumentParser:
    def boolean(text: str) -> bool:
        if text.lower() not in ("0", "1", "false", "true"):
            raise argparse.ArgumentTypeError(f"'{text}' is not 0, 1, false or true")
        return text.lower() in ("1", "true")

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--batch_size", type=int, default=16, help="per process")
    parser.add_argument("--max_steps", type=int, default=100)
    parser.add_argument("--log_steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--torch_compile", type=boolean, default=False)
    parser.add_argument("--compile_mode", default="default")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--seq_len", type=int, default=64)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--num_workers", type=int, default=0)
    parser.add_argument("--gradient_checkpointing", type=boolean, default=False)
    parser.add_argument("--profiling", type=boolean, default=False)
    implementations = ["sdpa", "eager", *SDPA_BACKENDS]
    parser.add_argument("--attn_implementation", default="sdpa", choices=implementations)
    return parser


def load_text(path: Path | None) -> bytes:
    """Return the file's bytes. Without a file, return Python's built-in language reference."""
    if path:
        return path.read_bytes()
    from pydoc_data.topics import topics  # type: ignore[import-not-found,unused-ignore]

    return "\n".join(topics[name] for name in sorted(topics)).encode()


class Windows(Dataset[Tensor]):
    """Every window of seq_len + 1 bytes in the text: a sequence, and the byte that follows it."""

    def __init__(self, text: bytes, seq_len: int) -> None:
        if len(text) <= seq_len:
            sys.exit(f"The text has {len(text)} bytes; a sequence needs {seq_len + 1}.")
        self.data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.size = seq_len + 1

    def __len__(self) -> int:
        return len(self.data) - self.size + 1

    def __getitem__(self, start: int) -> Tensor:
        return self.data[start : start + self.size].long()


def random_batches(n_windows: int, batch_size: int, steps: int, seed: int) -> Iterator[list[int]]:
    """Yield the indices of each step's windows, drawn at random with replacement."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        yield torch.randint(n_windows, (batch_size,), generator=generator).tolist()


def eager_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention with plain matrix products, without a fused kernel."""
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1).to(value.dtype) @ value


class Block(nn.Module):
    """A pre-norm transformer block: attention and then an MLP, each with a residual."""

    def __init__(self, width: int, heads: int, eager: bool) -> None:
        super().__init__()
        self.heads, self.eager = heads, eager
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out_proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Query, key and value each have the shape [batch, heads, tokens, head size].
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.eager:
            attended = eager_attention(query, key, value)
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out_proj(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class LanguageModel(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        eager = args.attn_implementation == "eager"
        self.checkpointing = args.gradient_checkpointing
        self.embedding = nn.Embedding(VOCABULARY_SIZE, args.width)
        self.positions = nn.Parameter(0.02 * torch.randn(args.seq_len, args.width))
        blocks = [Block(args.width, args.heads, eager) for _ in range(args.layers)]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Sequential(nn.LayerNorm(args.width), nn.Linear(args.width, VOCABULARY_SIZE))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean loss of predicting each byte from those before it."""
        x = self.embedding(windows[:, :-1]) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        logits = self.head(x).float()
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Profile:
    """Times the parts of a step. It waits for the GPU after each, which slows the step a little."""

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.enabled, self.device = enabled, device
        # Each part's times in milliseconds. `line` reports `recent`, and moves it into `earlier`.
        self.recent: dict[str, list[float]] = {}
        self.earlier: dict[str, list[float]] = {}

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.enabled:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.recent.setdefault(name, []).append(1000 * (time.perf_counter() - start))

    def line(self, step: int) -> str:
        """Return a log line with each part's mean time since the previous line."""
        recent, self.recent = self.recent, {}
        for name, times in recent.items():
            self.earlier.setdefault(name, []).extend(times)
        means = (f"{name}={sum(times) / len(times):.3f}ms" for name, times in recent.items())
        return f"[profile] step={step} {' '.join(means)}"

    def summary(self) -> str:
        """Return the closing lines, with each part's median time over the whole run."""
        medians = (f"  {k}: {sorted(v)[len(v) // 2]:.3f} ms" for k, v in self.earlier.items())
        return "\n".join(["[PROFILING REPORT] median of each part of a step", *medians])


def train(args: argparse.Namespace, device: torch.device) -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    on_gpu = device.type == "cuda"

    def report(text: str, end: str = "\n") -> None:
        if rank == 0:
            # mltrace timestamps output as it arrives. One write gives the whole line one timestamp.
            sys.stdout.write(text + end)
            sys.stdout.flush()

    torch.manual_seed(args.seed)
    windows = Windows(load_text(args.text), args.seq_len)
    sampler = random_batches(len(windows), args.batch_size, args.max_steps, args.seed + rank)
    loader = DataLoader(
        windows, batch_sampler=sampler, num_workers=args.num_workers, pin_memory=on_gpu
    )
    model = LanguageModel(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=on_gpu)
    ddp_model = DistributedDataParallel(model, device_ids=[device.index] if on_gpu else None)
    if args.torch_compile:
        ddp_model.compile(mode=args.compile_mode)
    size = sum(parameter.numel() for parameter in model.parameters())
    report(f"{size:,} parameters, {len(windows.data):,} bytes of text, {processes} x {device.type}")

    profile = Profile(args.profiling, device)
    batches = iter(loader)
    losses = []
    progress_shown_at = warmed_up_at = 0.0
    report("[train] step=0", end="\r")
    for step in range(1, args.max_steps + 1):
        with profile.part("data"):
            batch = next(batches).to(device, non_blocking=True)
        with profile.part("forward"), torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = ddp_model(batch)
        with profile.part("backward"):
            loss.backward()
        with profile.part("optimizer"):
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        # item() waits for the GPU, so a step is reported when it is done, not when it is queued.
        losses.append(loss.item())
        if step == WARMUP_STEPS:
            warmed_up_at = time.perf_counter()
        if step % args.log_steps == 0 or step == args.max_steps:
            # all_reduce sums over the ranks, so each rank divides by their number first.
            mean = torch.tensor(sum(losses) / len(losses) / processes, device=device)
            dist.all_reduce(mean)
            report(f"[train] step={step} loss={mean.item():.6f} grad_norm={grad_norm.item():.4f}")
            losses = []
            if args.profiling:
                report(profile.line(step))
        elif time.monotonic() - progress_shown_at >= PROGRESS_EVERY_S:
            progress_shown_at = time.monotonic()
            report(f"[train] step={step}", end="\r")
    if args.max_steps > WARMUP_STEPS:
        step_time_s = (time.perf_counter() - warmed_up_at) / (args.max_steps - WARMUP_STEPS)
        report(f"Avg sec/step: {step_time_s:.6f} after step {WARMUP_STEPS}")
    if args.profiling:
        report(profile.summary())


def main() -> None:
    parser = argument_parser()
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"--width {args.width} is not a multiple of --heads {args.heads}")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        # With a model this small, threads mostly wait for each other, and stall if a core is busy.
        torch.set_num_threads(1)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    backend = SDPA_BACKENDS.get(args.attn_implementation)
    with nullcontext() if backend is None else sdpa_kernel(backend):
        train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
