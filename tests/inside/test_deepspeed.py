"""DeepSpeed's steps count once, and its launcher stays on the job's GPUs."""

import json
import os
import subprocess

import pytest

from mltrace.formats.observer_files import ProcessReader
from mltrace.inside.deepspeed import chosen_gpus
from mltrace.runner.observer import SITE
from tests.helpers import PYTHON

# DeepSpeed compiles for minutes at its first start. This calls an optimizer as its ZeRO does.
ENGINE = """
    import torch
    class DeepSpeedEngine(torch.nn.Module):
        device = torch.device("cpu")
        def _configure_optimizer(self):
            self.inner = torch.optim.SGD([torch.zeros(1)])
            self.inner.step()
        def _take_model_step(self):
            for group in range(2):
                self.inner.step()
"""
LAUNCHER = """
    from types import SimpleNamespace
    EXPORT_ENVS = ["PYTHON"]
    def parse_args():
        return SimpleNamespace(hostfile="no", num_gpus=1, num_nodes=-1, include="", exclude="")
"""
JOB = """
import json, os
from deepspeed.launcher import runner
from deepspeed.runtime.engine import DeepSpeedEngine
engine = DeepSpeedEngine()
engine._configure_optimizer()
for step in range(60):
    engine._take_model_step()
flags = runner.parse_args()
print(json.dumps([flags.num_gpus, os.environ["CUDA_VISIBLE_DEVICES"], runner.EXPORT_ENVS]))
"""


@pytest.mark.e2e
def test_the_engine_and_the_launcher(ws):
    ws.write("deepspeed/runtime/engine.py", ENGINE)
    ws.write("deepspeed/launcher/runner.py", LAUNCHER)
    variables = {"PYTHONPATH": str(SITE), "MLTRACE_OBSERVER_DIR": str(ws.path)}
    variables |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", "MLTRACE_OBSERVER_GPUS"), "4,5")
    variables["MLTRACE_OBSERVER_SCRATCH"] = str(ws.path)
    output = subprocess.check_output([PYTHON, "-c", JOB], cwd=ws.path, env=os.environ | variables)
    count, visible, exported = json.loads(output)
    assert (count, visible) == (-1, "4")
    settings = {name.removeprefix("MLTRACE_OBSERVER_") for name in exported}
    assert settings & {"DIR", "SCRATCH", "GPUS"} == {"DIR", "SCRATCH"}
    (process,) = ProcessReader(ws.path).read()
    assert (process.steps, process.is_countable, process.faults) == (60, True, {})


@pytest.mark.parametrize(
    ("count", "include", "exclude", "chosen"),
    [
        (-1, "", "", "456"),
        (2, "", "", "45"),
        (4, "", "", None),
        (-1, "localhost", "", "456"),
        (-1, "localhost:0,2", "", "46"),
        (-1, "localhost:5", "", "5"),
        (-1, "localhost:3", "", None),
        (-1, "", "localhost:0", "56"),
    ],
)
def test_the_launchers_flags_choose_among_the_given_gpus(count, include, exclude, chosen):
    assert chosen_gpus(list("456"), count, include, exclude) == (chosen and list(chosen))
