"""Run mltrace's processes as forks of a server that has already imported their libraries.

Most of a short run's time goes into importing Hydra, NumPy, matplotlib and MLflow. A fork runs the
same code in a process of its own, with the caller's folder, environment and standard streams. But
it is not the caller's child, and imports nothing. To test either, use `Workspace.start`. Even then
the finalize and sync processes are forks, unless `Workspace.forks_helpers` is false.
"""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from mltrace.record.files import write_text

_HERE = Path(__file__).parent
_CLIENT = str(_HERE / "client.py")
# Python reads these only as it starts, so a fork cannot be given other values.
_START_UP_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ")


def install_start_up():
    """Have each new interpreter run start_up.py, by a .pth file that is idle outside the tests."""
    source = (_HERE / "start_up.py").read_text()
    line = f"import os; 'PRELOADED_CLIENT' in os.environ and exec({source!r}, {{}})\n"
    hook = Path(sysconfig.get_path("purelib"), "_mltrace_tests.pth")
    if not hook.exists() or hook.read_text() != line:
        write_text(hook, line)
    os.environ["PRELOADED_CLIENT"] = _CLIENT


def _start_up_variables(env):
    return {name: value for name, value in env.items() if name.startswith(_START_UP_VARIABLES)}


_SERVER_VARIABLES = _start_up_variables(os.environ)
_SERVER_VARIABLES.pop("PYTHONPATH", None)


def can_run(cwd, env):
    """Return whether a fork would behave as `python -m mltrace` does in this folder."""
    variables = _start_up_variables(env)
    if variables.get("PYTHONPATH") == str(_HERE.parent / "standins" / "nvml"):
        del variables["PYTHONPATH"]
    return variables == _SERVER_VARIABLES and not (cwd / "mltrace").exists()


@functools.cache
def server_address():
    """Start this test worker's server. It ends when its standard input closes."""
    folder = tempfile.mkdtemp(prefix="mltrace-tests-")
    atexit.register(shutil.rmtree, folder)
    address = f"{folder}/socket"
    env = {k: v for k, v in os.environ.items() if not k.startswith(_START_UP_VARIABLES)}
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.preloaded.server", str(listener.fileno())],
            cwd=_HERE.parents[1],
            env=env | _SERVER_VARIABLES | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    return address


def command(module):
    """Return the command to use in place of `python -m MODULE`."""
    return [sys.executable, "-I", "-S", _CLIENT, server_address(), module]
