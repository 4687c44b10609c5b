"""`speedups` and `mltrace tune` in real jobs."""

import json
import re
from pathlib import Path

import pytest

from mltrace.probes import nvml
from tests.helpers import OFFLINE, PYTHON

# Loading takes as long as the rest of a step, so that even one worker helps.
SLOW_JOB = """
    import os, time, torch

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.rand(3, 4, 4)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 4, 1)

        def forward(self, images):
            # A view like this one fails with channels_last.
            features = self.conv(images).view(len(images), -1)
            if torch.is_autocast_enabled("cpu"):
                return features[:, :16]
            time.sleep(0.04)
            return features

    torch.set_num_threads(1)
    model = Net()
    for images in torch.utils.data.DataLoader(Images(), batch_size=2):
        model(images).square().mean().backward()
        for weights in model.parameters():
            weights.data -= 0.1 * weights.grad
        model.zero_grad()
        open("last.pt", "w").write(os.environ["WANDB_MODE"])
"""


def test_tune_finds_the_slow_loader_and_rejects_a_crash_and_another_training(ws):
    ws.env.pop("WANDB_MODE", None)
    ws.write("job.py", SLOW_JOB)
    checkpoint = ws.write("last.pt", "the user's own")
    keys = [OFFLINE, "gpus=0", "until=32", "speedups=[workers,channels_last,bf16,tf32]"]
    keys.append("tune.budget_s=3600")
    process = ws.fork("tune", "--json", *keys, "--", PYTHON, "job.py")
    answer = json.loads(process.communicate(timeout=600)[0])
    assert (process.returncode, answer["speedups"]) == (0, ["workers"])
    assert 1 < answer["interval"][0] < answer["speedup"] < answer["interval"][1]
    (edit,) = answer["edits"]
    assert (edit["line"], edit["edit"][:32]) == ("job.py:27", "Give the DataLoader num_workers=")
    rejected = answer["rejected"]
    assert "view size is not compatible" in rejected["channels_last"]
    assert rejected["bf16"].startswith("it changes the results: At step 1")
    assert rejected["tf32"] == "no effect, as the model is not on a GPU"
    assert checkpoint.read_text() == "the user's own"
    arms = json.loads(ws.mltrace("compare", "--json", "latest").stdout)["arms"]
    checks = {arm["name"]: arm["check"]["verdict"] for arm in arms if arm.get("check")}
    assert (checks.pop("speedups=[workers]"), set(checks.values())) == ("same", {"different"})

    runs = len(ws.runs())
    again = ws.mltrace("tune", "--json", "resume=true", *keys, "--", PYTHON, "job.py")
    assert json.loads(again.stdout) == answer
    assert len(ws.runs()) == runs


SAVING_JOB = """
    import copy, io, os, torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    def saved(value):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()

    assert [int(n) for n in torch.utils.data.DataLoader(Stream())] == [0, 1, 2, 3]
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.Flatten())
    optimizer = torch.optim.AdamW(model.parameters())
    own = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    types = []
    model[0].register_forward_hook(lambda _, inputs, output: types.append(output.dtype))
    for step in range(4):
        output = model(torch.rand(2, 3, 4, 4))
        output.sum().backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
    assert "aten::_fused_adamw_" in [event.name for event in profile.events()]
    assert (types, output.dtype) == ([torch.bfloat16] * 4, torch.float32)
    model[0]._forward_hooks.clear()

    states = own[0], model.state_dict()
    layouts = [{key: (v.dtype, v.stride()) for key, v in state.items()} for state in states]
    assert layouts[0] == layouts[1]
    assert optimizer.state_dict()["param_groups"] == own[1]["param_groups"]
    assert b"mltrace" not in saved(model)

    class WithLoss(torch.nn.Linear):
        def forward(self, rows):
            output = super().forward(rows)
            return {"loss": output.sum(), "logits": output.expand(1 << 26, 1), "small": output}

    result = WithLoss(1, 1)(torch.ones(1, 1))
    assert [each.dtype for each in result.values()] == [torch.float, torch.bfloat16, torch.float]

    from _mltrace_inside.torch_internals import without_reading_masks

    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(2, 1, 2), 1)
    for layers, uses_cudnn in (([encoder], False), ([model], True)):
        with without_reading_masks(torch, layers):
            assert torch.backends.cuda.cudnn_sdp_enabled() == uses_cudnn
        assert torch.backends.cuda.cudnn_sdp_enabled()
"""


def test_speedups_keep_checkpoints_and_streams_as_they_are(ws):
    setting = "speedups=[workers,bf16,channels_last,fused_optimizer,gc,cuda_graphs]"
    said = ws.run_python(SAVING_JOB, "gpus=0", setting).stderr
    assert ws.run.result().tags["mltrace.speedups"] == "[bf16,channels_last,fused_optimizer,gc]"
    assert "workers had no effect: the data set is a stream" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run speedups=[fp8] -- true", "'fp8' is unknown. Choose from tf32, bf16"),
        ("run speedups=gc observe=false -- true", "Remove observe=false"),
        ("tune", "There is no command to tune"),
        ("tune tune.budget_s=0 -- true", "tune.budget_s"),
        ("tune -m args.n=1,2 -- true", "one value for each key"),
        ("tune compare.metric=wall_s -- true", "Tune compares speeds"),
    ],
)
def test_bad_settings_are_refused(command, words, message):
    assert message in command(*words.split(), status=2)


@pytest.mark.skipif(not nvml.inventory().cards, reason="CUDA graphs need a GPU")
def test_cuda_graphs_train_the_same_or_step_aside(ws):
    del ws.env["CUDA_VISIBLE_DEVICES"]
    job = Path(__file__).with_name("graphed_models.py")
    printed = ws.mltrace("run", OFFLINE, "speedups=[cuda_graphs]", "--", PYTHON, job).stdout
    results = json.loads(re.search("results: (.*)", printed)[1])
    assert {name for name, each in results.items() if not each["error"] < 1e-5} == set()
    assert {name for name, each in results.items() if each["held_mib"] >= 4096} == set()
    eager = {name for name, each in results.items() if each["replays"] < 30}
    assert eager == {"waiting", "drawing", "refused", "refused_backward"}
