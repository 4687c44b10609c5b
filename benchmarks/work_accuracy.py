"""The observer's step time and counts beside a synchronised clock and a direct count. Needs a GPU.

python benchmarks/work_accuracy.py EXAMPLES NANOGPT DATA [JOB...]

EXAMPLES and NANOGPT are checkouts of pytorch/examples and nanoGPT. DATA has data/MNIST, imagenet/,
wikitext/ and nanoGPT's data/bytes. The jobs start together, and are then timed one after the other.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness

HERE = harness.ROOT / "benchmarks"
LM = "--model Transformer --emsize 512 --nhid 2048 --nlayers 6 --nhead 8 --batch_size 64 --bptt 64"
GPT = "--n_layer=4 --batch_size=16 --gradient_accumulation_steps=2 --eval_iters=2"
# Each job has its command, the function after which work_probe.py takes a step, and what it counts.
JOBS = {
    "nanoGPT": (f"{{gpt}}/train.py --dataset={{data}}/data/bytes {GPT}", "optimizer", "32768"),
    "mnist": ("{examples}/mnist/main.py", "optimizer", "labels"),
    "dcgan": (
        "{examples}/dcgan/main.py --dataset mnist --dataroot {data}/data --accel",
        "optimizer",
        "labels",
    ),
    "word_language_model": (
        f"{{examples}}/word_language_model/main.py --accel --data {{data}}/wikitext {LM}",
        "torch:Tensor.backward",
        "ids",
    ),
    "imagenet-evaluate": (
        "{examples}/imagenet/main.py -a resnet50 -b 64 -e --gpu 0 images",
        "torch.nn.functional:cross_entropy",
        "labels",
    ),
    "padded": ("{loops} padded", "optimizer", "ids-unpadded"),
    "packed": ("{loops} packed", "optimizer", "ids-unpadded"),
    "generate": ("{loops} generate", "transformers:GPT2LMHeadModel.generate", "own"),
    "embed": ("{loops} embed", "transformers:BertModel.forward", "ids-unpadded"),
    "pipeline": ("{loops} pipeline", "diffusers:DDIMPipeline.__call__", "own"),
    "denoise-compiled": ("{loops} denoise", "diffusers:DDIMScheduler.step", "16"),
    "classify-compiled": ("{loops} classify", "torch:Tensor.argmax", "own"),
}


# The loaders and the saves of these jobs make their pace uneven, so they are timed for longer.
LONGER = ("dcgan", "imagenet-evaluate", "packed")


def measure(name, places, lock):
    command, step, count = JOBS[name]
    folder = harness.folder() / "job"
    (folder / "images").mkdir(parents=True)
    for link, target in {"../data": "data", "images/train": "imagenet/train"}.items():
        (folder / link).symlink_to(places["data"] / target)
    (folder / "images/val").symlink_to("train")
    (folder / "configurator.py").symlink_to(places["gpt"] / "configurator.py")
    job = [
        sys.executable,
        HERE / "work_probe.py",
        lock,
        step,
        count,
        "14" if name in LONGER else "4",
    ]
    job += command.format(**places).split()
    done = subprocess.run(
        [*harness.MLTRACE, "run", "tracking.uri=offline", "--", *job],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    if not (folder / "clock.json").exists():
        (lock / f"{name}.ready").touch()
        print(f"{name} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}", flush=True)
        return
    own = json.loads((folder / "clock.json").read_text())
    ((run, _, result),) = harness.runs(folder)
    metrics, kind = result["metrics"], result["tags"].get("mltrace.step_time_from")
    unit = "tokens" if "tokens_per_step" in metrics else "samples"
    step_s, count = (metrics.get(key, 0) for key in ("step_time_s", f"{unit}_per_step"))
    print(
        f"{name}: {1000 * own['step_time_s']:.3f} ms, by the {kind} "
        f"{step_s / own['step_time_s'] - 1:+.2%}; {own['count']:,.1f} {unit} "
        f"{count / own['count'] - 1:+.2%}; {run}",
        *result["notes"],
        flush=True,
    )


def main():
    examples, gpt, data = (Path(path).resolve() for path in sys.argv[1:4])
    places = {"examples": examples, "gpt": gpt, "data": data, "loops": HERE / "work_loops.py"}
    names, lock = sys.argv[4:] or JOBS, harness.folder()
    (lock / "jobs").write_text(str(len(names)))
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: measure(name, places, lock), names))


if __name__ == "__main__":
    main()
