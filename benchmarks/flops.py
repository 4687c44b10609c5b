"""The FLOPs, the placed time and the later pace of six traced jobs, against their own figures.

    python benchmarks/flops.py [JOB...]

It needs a GPU, and torchvision, timm, transformers and peft. Each job times itself twice before its
trace and once after it, and then counts one eager step with torch's FlopCounterMode. The jobs
import their libraries at once, and use the GPU in turn.
"""

import fcntl
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import MLTRACE, folder, runs

JOBS = ("gpt2", "compiled", "resnet", "vit", "lora", "inference")
# In a shorter stretch, the GPU's clock has not yet settled under its power limit.
WARM_UP, TIMED, AROUND_TRACE = 8, 120, 14


def model_and_inputs(name):
    """Return a model on the CPU, and its keyword arguments. An image model gets one tensor."""
    import torch

    if name in ("resnet", "vit"):
        import timm
        import torchvision

        if name == "vit":
            return timm.create_model("vit_base_patch16_224"), torch.randn(64, 3, 224, 224)
        return torchvision.models.resnet50(), torch.randn(128, 3, 224, 224)
    import transformers as hf

    ids = torch.randint(30000, (16, 512))
    if name == "inference":
        return hf.BertModel(hf.BertConfig()).eval(), {"input_ids": ids.repeat(4, 1)}
    if name == "lora":
        import peft

        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
        base = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=4, **sizes)).bfloat16()
        model = peft.get_peft_model(
            base, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
        )
    else:
        model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
        model.loss_type = "ForCausalLM"
    return model.train(), {"input_ids": ids, "labels": ids}


def job(name, lock_path):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model, inputs = model_and_inputs(name)
    lock = Path(lock_path).open("w")  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)
    model.cuda()
    is_image, trains = torch.is_tensor(inputs), model.training
    inputs = inputs.cuda() if is_image else {key: each.cuda() for key, each in inputs.items()}
    labels = torch.zeros(len(inputs), dtype=torch.long, device="cuda")
    if trains:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(run):
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(trains):
            output = (
                torch.nn.functional.cross_entropy(run(inputs), labels)
                if is_image
                else run(**inputs)
            )
        if trains:
            (output if is_image else output.loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    timed_model = torch.compile(model) if name == "compiled" else model
    paces = []
    for steps in (WARM_UP, TIMED, TIMED, AROUND_TRACE, TIMED):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step(timed_model)
        torch.cuda.synchronize()
        paces.append((time.perf_counter() - start) / steps)
    with FlopCounterMode(display=False) as counter:
        step(model)
    print("OWN", counter.get_total_flops(), paces[1], paces[2], paces[4], flush=True)
    lock.close()


def measure(name, lock_path):
    cwd = folder()
    settings = [
        "tracking.uri=offline",
        "profiler=timeline",
        f"profiler.start={WARM_UP + 2 * TIMED + 3}",
    ]
    command = [*MLTRACE, "run", *settings, "--", sys.executable, __file__, "--job", name, lock_path]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    printed = done.stdout + done.stderr
    own, metrics = re.search(r"OWN (.*)", printed), runs(cwd)[0][2]["metrics"]
    if not (own and "step/flops" in metrics):
        print(f"{name}: no result\n{printed}", flush=True)
        return
    counted, first_s, before_s, after_s = map(float, own[1].split())
    shares = ", ".join(map(" ".join, re.findall(r"(\S+%) of the busy time (\w+ \w+ \w+)", printed)))
    print(
        f"{name}: {counted / 1e12:.4f} TFLOP, {metrics['step/flops'] / counted - 1:+.3%};",
        f"{shares}; MFU {metrics.get('mfu_pct')};",
        f"{1000 * before_s:.2f} ms, {after_s / before_s - 1:+.2%} after the trace,",
        f"{before_s / first_s - 1:+.2%} between two stretches before it",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(*sys.argv[2:])
    else:
        names, lock = sys.argv[1:] or JOBS, folder() / "lock"
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(lambda name: measure(name, lock), names))
