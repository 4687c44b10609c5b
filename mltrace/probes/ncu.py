"""The ncu program: find it, ask what it can do, and have it export a report."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mltrace.formats.ncu.messages import read_messages
from mltrace.formats.text import FormatError

_TINY_KERNEL = Path(__file__).parent / "scripts" / "tiny_kernel.py"
_QUERY_S, _EXPORT_S = 120, 1800
_REMEDIES = {
    "ERR_NVGPUCTRPERM": "this user may not read GPU counters. Run as root (in a container, with "
    "--cap-add SYS_ADMIN), or load the driver with NVreg_RestrictProfilingToAdminUsers=0",
    "resource was unavailable": "another program holds the GPU's counters. Stop the other "
    "profiler, or run `dcgmi profile --pause`",
}


def find(path: str | None = None, search: str | None = None) -> str | None:
    """At `path`, or else on the search path or in the CUDA toolkit."""
    toolkits = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    candidates = [path] if path else ["ncu", *(f"{home}/bin/ncu" for home in toolkits)]
    found = next(filter(None, (shutil.which(name, path=search) for name in candidates)), None)
    return found and str(Path(found).absolute())


def _run(command: Sequence[str], env: Mapping[str, str], limit_s: float) -> tuple[int, str]:
    try:
        done = subprocess.run(
            command,
            # Numbers follow the locale.
            env={**env, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=limit_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, f"==ERROR== {error}"
    return done.returncode, done.stdout.decode(errors="replace")


@functools.cache
def _ask(ncu: str, option: str) -> str:
    return _run([ncu, option], os.environ, _QUERY_S)[1]


def version(ncu: str) -> str | None:
    found = re.search(r"Version (\d+\.\d+\.\d+)", _ask(ncu, "--version"))
    return found[1] if found else None


def options(ncu: str) -> dict[str, str]:
    """Each long option, with its paragraph of the help."""
    parts = re.split(r"^ {1,3}(?:-\w \[ )?(--[\w-]+)", _ask(ncu, "--help"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def identifiers(ncu: str, kind: str) -> list[str]:
    """Of its "sets" or "sections"."""
    return re.findall(r"^(?!Identifier)(\w+) ", _ask(ncu, f"--list-{kind}"), re.MULTILINE)


def counter_problem(ncu: str, env: Mapping[str, str]) -> str | None:
    """Why counters cannot be read on the first visible GPU, found by reading one."""
    probe = ["--clock-control", "none", "--metrics", "sm__cycles_elapsed.sum"]
    status, output = _run([ncu, *probe, sys.executable, "-I", str(_TINY_KERNEL)], env, _QUERY_S)
    errors = read_messages(output.splitlines()).errors
    for symptom, remedy in _REMEDIES.items():
        if symptom in output:
            return remedy
    if status or errors:
        reason = (errors or output.strip().splitlines() or [f"status {status}"])[0].rstrip(".")
        return f"a trial capture failed ({reason}). Check that ncu suits this driver and GPU"
    return None


def export(ncu: str, report: Path, page: str) -> str:
    """The "raw" or "details" page as CSV. Needs no GPU."""
    # Despite its manual, --csv alone scales units, and rounds 1420832 ns to 1.42 ms.
    command = [ncu, "--import", str(report), "--csv", "--print-units", "base", "--page", page]
    command += ["--print-details", "all"] if page == "details" else []
    # A simplified name depends on the report's other kernels.
    command += ["--rename-kernels", "off"] if "--rename-kernels" in options(ncu) else []
    status, output = _run(command, os.environ, _EXPORT_S)
    if status:
        reason = (read_messages(output.splitlines()).errors or [f"status {status}"])[0]
        raise FormatError(f"ncu cannot read the report, which may be truncated: {reason}")
    return output
