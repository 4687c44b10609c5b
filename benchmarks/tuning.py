"""Does `mltrace tune` make five ordinary jobs as fast as the speed-ups that a person chose?

    python benchmarks/tuning.py EXAMPLES [--only JOB,...] [--budget SECONDS] [--keep FOLDER]

EXAMPLES is a checkout of github.com/pytorch/examples. It needs a GPU, torchvision and transformers.
The images are generated, and the text is the checkout's own.
"""

import argparse
import json
import struct
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, geometric_mean, median

import numpy as np
from harness import MLTRACE, ROOT, folder, runs
from PIL import Image

# Each job's command, the best set that was found for it by hand, and the steps that time that set.
JOBS = {
    "gpt2": (
        "{root}/benchmarks/finetune_gpt2.py ../text/train.txt",
        "bf16,fused_optimizer,compile",
        150,
    ),
    "imagenet": (
        "{examples}/imagenet/main.py -a resnet50 -b 128 ../images --gpu 0",
        "workers,bf16,channels_last,cudnn_benchmark,fused_optimizer",
        120,
    ),
    "mnist": ("{examples}/mnist/main.py", "workers", 900),
    "words": (
        "{examples}/word_language_model/main.py --data ../text --accel --model Transformer "
        "--use-optimizer --lr 0.001 --emsize 512 --nhid 2048 --nlayers 6 --nhead 8 "
        "--batch_size 64 --bptt 64",
        "tf32,fused_optimizer",
        300,
    ),
    "dcgan": (
        "{examples}/dcgan/main.py --dataset mnist --dataroot ../data --accel",
        "workers,fused_optimizer",
        400,
    ),
}


def make_data(place, examples):
    random = np.random.default_rng(0)
    digits = place / "data/MNIST/raw"
    digits.mkdir(parents=True)
    for split, count in (("train", 60_000), ("t10k", 10_000)):
        pixels = struct.pack(">4i", 2051, count, 28, 28) + random.bytes(count * 28 * 28)
        labels = struct.pack(">2i", 2049, count) + random.integers(10, size=count, dtype="u1").data
        (digits / f"{split}-images-idx3-ubyte").write_bytes(pixels)
        (digits / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    (place / "text").mkdir()
    text = (examples / "word_language_model/data/wikitext-2/test.txt").read_text()
    for split, part in (("train", text * 8), ("valid", text[:100_000]), ("test", text[:100_000])):
        (place / f"text/{split}.txt").write_text(part)
    for split, count in (("train", 4000), ("val", 50)):
        for label in range(10):
            images = place / f"images/{split}/{label}"
            images.mkdir(parents=True)
            small = Image.fromarray(random.integers(255, size=(40, 50, 3), dtype="u1"))
            small.resize((400, 320)).save(images / "0.jpg", quality=90)
            for number in range(1, count):
                (images / f"{number}.jpg").hardlink_to(images / "0.jpg")


def step_s(cwd, name):
    found = [result["metrics"] for _, header, result in runs(cwd) if header["name"] == name]
    return fmean([each["step_time_s"] for each in found if "step_time_s" in each] or [np.nan])


def measure(name, place, args):
    """Return the job's speed-up by `tune` and by hand, and the seconds that `tune` took."""
    words, by_hand, steps = JOBS[name]
    job = [word.format(root=ROOT, examples=args.examples) for word in words.split()]
    job, cwd = ["tracking.uri=offline", "--", sys.executable, *job], place / name
    cwd.mkdir()
    began = time.monotonic()
    tune = [*MLTRACE, "tune", "--json", f"tune.budget_s={args.budget}", *job]
    answer = json.loads(subprocess.run(tune, cwd=cwd, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.monotonic() - began
    peer = [*MLTRACE, "run", "name=by_hand", f"until={steps}", f"speedups=[{by_hand}]", *job]
    subprocess.run(peer, cwd=cwd, stdout=subprocess.DEVNULL, check=False)
    baseline_s = step_s(cwd, "baseline" if answer["speedups"] else "survey")
    hand = baseline_s / step_s(cwd, "by_hand")
    unverified = f", unverified {each['speedup']:.2f}" if (each := answer["unverified"]) else ""
    print(
        f"{name}: {answer['speedup']:.2f} times with {answer['speedups']}{unverified}, "
        f"in {seconds:.0f} s; by hand {hand:.2f}",
        flush=True,
    )
    return answer["speedup"], hand, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default=",".join(JOBS))
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--keep", type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    place = args.keep or folder()
    make_data(place, args.examples)
    results = [measure(name, place, args) for name in args.only.split(",")]
    tuned, by_hand, seconds = zip(*results, strict=True)
    print(
        f"The geometric mean is {geometric_mean(tuned):.2f}, and by hand "
        f"{geometric_mean(by_hand):.2f}. The median tuning took {median(seconds):.0f} s."
    )


if __name__ == "__main__":
    main()
