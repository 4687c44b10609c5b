"""What the observer does to a Python process before, or without, `import torch`."""

import ast
import json
import os
import shutil
import subprocess

import pytest

from mltrace.formats.observer_files import ProcessReader, read_scalars
from tests.helpers import PYTHON, ROOT

SITE = ROOT / "mltrace" / "inside" / "site"
STATE = """
import sys
ours = ("sitecustomize", "faulthandler", "_mltrace_inside")
print(sorted(name for name in sys.modules if not name.startswith(ours)), sys.path)
"""


def python(folder, code, observe=True, site=SITE):
    variables = {"PYTHONPATH": str(folder)}
    if observe:
        variables = {"PYTHONPATH": f"{site}:{folder}", "MLTRACE_OBSERVER_DIR": str(folder)}
    options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    done = subprocess.run([PYTHON, "-c", code], check=True, **options)
    return done.stdout + done.stderr


def test_a_process_without_torch_gets_no_new_module_path_or_file(tmp_path):
    assert python(tmp_path, STATE) == python(tmp_path, STATE, observe=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("own", ["print('mine')", "import missing_module", "1 / 0"])
def test_the_users_own_sitecustomize_runs_as_before(tmp_path, own):
    (tmp_path / "sitecustomize.py").write_text(own)
    output = python(tmp_path, "print('job')")
    assert output == python(tmp_path, "print('job')", observe=False)
    assert output != "job\n"


def test_the_users_own_sitecustomize_is_the_one_that_the_job_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 3")
    assert python(tmp_path, "import sitecustomize; print(sitecustomize.VALUE)") == "3\n"


def test_a_torch_that_the_observer_does_not_understand_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("VALUE = 3")
    # Libraries look for torch like this, without importing it.
    code = "import importlib.util as u; u.find_spec('torch'); import torch; print(torch.VALUE)"
    assert python(tmp_path, code) == "3\n"
    (records,) = tmp_path.glob("*.jsonl")
    first = json.loads(records.read_text().splitlines()[0])
    assert (first["type"], first["part"]) == ("fault", "hooks:torch")


def test_a_torch_before_2_3_gets_no_hooks(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.2.2+cu121'")
    assert python(tmp_path, "import torch") == ""
    (process,) = ProcessReader(tmp_path).read()
    assert "2.2.2" in process.faults["hooks:torch"]


def test_a_new_library_needs_one_row(tmp_path):
    copy = shutil.copytree(SITE.parent, tmp_path / "inside")
    table = copy / "libraries.py"
    row = '"toy.logger": ("logged_metrics", {"log_batch": "scalars.mlflow_metric"}),'
    table.write_text(table.read_text().replace("WRAPPED = {", "WRAPPED = {" + row))
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "logger.py").write_text("def log_batch(key, value, step): pass")
    code = "from toy.logger import log_batch; log_batch(key='loss', value=0.5, step=3)"
    python(tmp_path, code, site=copy / "site")
    (records,) = tmp_path.glob("*.jsonl")
    assert [(one.step, one.values) for one in read_scalars(records)] == [(3, {"loss": 0.5})]


@pytest.mark.e2e
def test_a_renamed_function_of_torch_turns_off_only_its_own_hook(tmp_path):
    # The observer starts late here, so that it finds torch already changed.
    code = f"""if True:
        import os, sys, torch
        del torch.amp.GradScaler.step, torch.cuda._lazy_call
        os.environ["MLTRACE_OBSERVER_DIR"] = {str(tmp_path)!r}
        sys.path.insert(0, {str(SITE)!r})
        sys.modules.pop("sitecustomize", None)
        import sitecustomize
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(40, 4), 8)):
            if step == 2:
                torch.save(model.state_dict(), "model.pt")
            optimizer.step()
    """
    python(tmp_path, code, observe=False)
    (process,) = ProcessReader(tmp_path).read()
    assert set(process.faults) == {"torch.amp.GradScaler.step", "out_of_memory"}
    assert (process.steps, process.is_countable) == (5, True)
    assert sum(span.samples for span in process.spans) == 40
    assert [span.step for span in process.spans if "checkpoint" in span.pauses] == [3]


def test_an_old_python_runs_as_without_the_observer(tmp_path):
    source = (SITE / "sitecustomize.py").read_text()
    # Python 2.7 has neither annotations nor f-strings.
    newer = (ast.FunctionDef, ast.AnnAssign, ast.JoinedStr)
    assert not any(isinstance(node, newer) for node in ast.walk(ast.parse(source)))
    as_old = f"""if True:
        import sys
        sys.version_info = (3, 6, 15)
        sys.path.insert(0, {str(SITE)!r})
        import sitecustomize
        print([name for name in sys.modules if "mltrace" in name], {str(SITE)!r} in sys.path)
    """
    assert python(tmp_path, as_old, observe=False) == "[] False\n"
