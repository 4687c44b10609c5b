"""Plan how a server is profiled, with what sglang and vLLM need for POST /start_profile."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.features.serving.replica import TRACES, Profiling, Service
from mltrace.record.rundir import OUT
from mltrace.runner.plan import Plan

_TRACES = f"{OUT}/{TRACES}"
_VLLM_FLAG = re.compile(r"--profiler[-_]config")


def service_of(plan: Plan) -> Service | None:
    """Return None unless the plan's command is a server."""
    return plan.drive if isinstance(plan.drive, Service) else None


def _runs(package: str, argv: Sequence[str]) -> bool:
    """Return whether the command runs the package's program, or one of its modules."""
    programs = [Path(word).name for word in argv if not word.startswith("-")]
    modules = [word for flag, word in pairwise(argv) if flag == "-m"]
    runs_program = package in programs and "serve" in programs
    return runs_program or any(module.startswith(f"{package}.") for module in modules)


def _with_request(plan: Plan, body: dict[str, object], **how: bool) -> Plan:
    assert isinstance(plan.drive, Service)
    return replace(plan, drive=replace(plan.drive, profiling=Profiling(json.dumps(body), **how)))


def for_trace(plan: Plan, steps: int, shapes: bool) -> Plan:
    """Return the plan of a server that traces some steps. The default request is sglang's."""
    argv = plan.command.argv
    # Python stacks make a trace several times as large, and often invalid.
    if not _runs("vllm", argv):
        body = {"output_dir": _TRACES, "num_steps": steps}
        body |= {"with_stack": False, "record_shapes": shapes}
        # sglang's diffusion server lets the request turn these two on, but not off.
        env = {"SGLANG_PROFILE_WITH_STACK": "0", "SGLANG_PROFILE_RECORD_SHAPES": str(int(shapes))}
        command = replace(plan.command, env={**plan.command.env, **env})
        return _with_request(replace(plan, command=command), body, shapes=shapes)
    if any(map(_VLLM_FLAG.match, argv)):
        raise UsageError(
            "profiler=timeline sets vLLM's --profiler-config itself. Remove that flag."
        )
    settings = {
        "profiler": "torch",
        "torch_profiler_dir": _TRACES,
        "torch_profiler_with_stack": False,
        "torch_profiler_record_shapes": shapes,
        "ignore_frontend": True,
        "max_iterations": steps,
    }
    command = replace(plan.command, argv=(*argv, "--profiler-config", json.dumps(settings)))
    return _with_request(replace(plan, command=command), {}, shapes=shapes)


def offers_capture(argv: Sequence[str]) -> bool:
    """Return whether the server is known to call cudaProfilerStart when it is asked to.

    sglang's diffusion server does not, and vLLM does only with the "cuda" profiler.
    """
    line = " ".join(argv)
    if _runs("vllm", argv):
        return bool(re.search(_VLLM_FLAG.pattern + r"""\W*profiler\W+cuda""", line))
    is_llm = "sglang.launch_server" in argv or re.search(r"--model-type[ =]llm\b", line)
    return _runs("sglang", argv) and bool(is_llm)


def for_capture(plan: Plan, first_launches: bool) -> Plan:
    """Return the plan of a server that is to open ncu's capture once it has warmed up.

    While that is open, a CUDA graph takes hundreds of times as long. So if only the first launch of
    each shape is wanted, one batch of requests will do.
    """
    body: dict[str, object] = {"activities": ["CUDA_PROFILER"]}
    body = {} if _runs("vllm", plan.command.argv) else body
    return _with_request(plan, body, for_ncu=True, one_batch=first_launches)
