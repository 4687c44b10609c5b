"""Choose the kernels that take most of a step, and find them again in ncu's capture."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from mltrace.analysis.traces.profile import Profile, by_kernel
from mltrace.formats.ncu.launch import Launch
from mltrace.formats.trace import Trace

# ncu and the trace spell one kernel differently: in namespaces, casts, lambdas and the types of
# parameters. They agree on the long identifiers that follow the last "::".
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{7,}(?!\w|::)")
_KEYWORDS = {"anonymous", "namespace", "unsigned", "operator", "instance", "volatile"}


class TopKernel(NamedTuple):
    name: str
    # The operator and the grid with which it takes the most time.
    operator: str
    grid: list[int]
    # In one step.
    calls: float
    seconds: float
    # Its share of an untraced step. This is None if the job was too short to be timed.
    step_pct: float | None
    busy_pct: float


def choose(trace: Trace, profile: Profile, count: int) -> list[TopKernel]:
    """Return the longest kernels. Those that communicate would hang if ncu replayed them."""
    chosen = []
    for row in by_kernel(profile.compute_rows)[:count]:
        grids: Counter[tuple[int, ...]] = Counter()
        for work in trace.gpu_work:
            if work.name == row.kernel:
                grids[work.grid] += round(1000 * (work.end - work.start))
        [(grid, _)] = grids.most_common(1)
        operator = next(other.operator for other in profile.rows if other.kernel == row.kernel)
        step_pct = 100 * row.seconds / profile.step_s if profile.is_fitted else None
        busy_pct = 100 * row.seconds / profile.busy_s
        chosen.append(
            TopKernel(row.kernel, operator, list(grid), row.calls, row.seconds, step_pct, busy_pct)
        )
    return chosen


def _without_parameters(name: str) -> str:
    depth = 0
    for index in reversed(range(len(name)) if name.endswith(")") else ()):
        depth += {")": 1, "(": -1}.get(name[index], 0)
        if depth == 0:
            return name[:index]
    return name


def pattern(name: str) -> str:
    """Return a regular expression for ncu's name of a kernel. It may match a few others too."""
    name = _without_parameters(name)
    words = [word for word in _IDENTIFIER.findall(name) if word not in _KEYWORDS]
    return ".*".join(words or re.findall(r"\w+", name.partition("<")[0])[-1:])


def _tokens(name: str) -> list[str]:
    """Return the words and numbers of a kernel's name, without casts and with 1 for true."""
    plain = re.sub(r"\([\w: ]+\)(?=-?\d)|\w+::", "", _without_parameters(name))
    return [{"true": "1", "false": "0"}.get(w, w) for w in re.findall(r"\d+|\w+", plain)]


def launch_of(kernel: TopKernel, launches: Sequence[Launch]) -> Launch | None:
    """Return the captured launch that has the kernel's grid, and of those the closest name."""
    expression, tokens = re.compile(pattern(kernel.name)), _tokens(kernel.name)
    return max(
        (
            one
            for one in launches
            if list(one.grid or ()) == kernel.grid and expression.search(one.name)
        ),
        key=lambda launch: SequenceMatcher(None, tokens, _tokens(launch.name)).ratio(),
        default=None,
    )
