"""Record what torch.compile could not do: graph breaks, recompilations, and what it skipped.

These handlers run only while Dynamo or Inductor compiles. They read those two's private objects,
and were tried with torch 2.3, 2.7, 2.11 and 2.13. features/compiling/ reads the records.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from . import records
from .hooks import Call
from .lines import outwards, own_line

_MAX_RECORDS, _MAX_TEXT = 2000, 4000
_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")
_BRANCH = "Data-dependent branching"
_Stack = list[tuple[str, int]]


class _State:
    records = 0
    # The message and the stack of the latest error that Dynamo has raised.
    unsupported: tuple[str, _Stack] | None = None


def _innermost_first(frames: Iterable[Any] | None) -> _Stack:
    return [(frame.filename, frame.lineno) for frame in frames or ()][::-1]


def _write(kind: str, text: str = "", stack: _Stack | None = None, code: Any = None) -> None:
    """Record an event. `stack` is that of the compiled code, without its callers."""
    _State.records += 1
    if _State.records > _MAX_RECORDS:
        return
    if code is not None:
        stack = [(code.co_filename, code.co_firstlineno)]
    # A place is the same whichever line has led to it.
    place = next((f"{path}:{n}" for path, n in stack or () if own_line([(path, n)])), "")
    records.write(
        "compile",
        kind=kind,
        place=place,
        line=own_line(chain(stack, outwards(sys._getframe()))) if stack else "",
        function=_RESUMED.sub(r"\1", code.co_name) if code else "",
        text=text[:_MAX_TEXT],
    )


def error_created(call: Call) -> None:
    error = call.args[0]
    _State.unsupported = str(error.msg), _innermost_first(error.real_stack)


def graph_ended(call: Call) -> None:
    reason = call.kwargs.get("reason") or call.args[2]
    text, stack = str(reason.reason), _innermost_first(reason.user_stack)
    if not reason.graph_break:
        _write("graph")
    elif text == "step_unsupported" and _State.unsupported:
        # The graph ends at an earlier line than the one that broke it.
        _write("break", *_State.unsupported)
    else:
        _write("break", _BRANCH if text.startswith("generic_jump") else text, stack)


def loop_checked(call: Call) -> None:
    """Record a break within a loop. Dynamo then compiles nothing of the function."""
    if call.result:
        translator, error = call.args[0], sys.exc_info()[1]
        stack = getattr(error, "real_stack", None)
        text = getattr(error, "msg", "") if stack else _BRANCH
        _write("break", text, _innermost_first(stack or [translator.frame_summary()]))
        _write("skipped", text, code=translator.f_code)


def guards_failed(call: Call) -> None:
    """Record the guard that failed for each of the function's graphs, from the latest used on."""
    guards = (re.sub(r"^\d+/\d+: ", "", reason).partition("\n")[0] for reason in call.result)
    _write("recompile", "\n".join(guards), code=call.args[1].f_code)


def function_skipped(call: Call) -> None:
    """Record an error after which Dynamo runs a function in eager mode."""
    error, code = call.args[:2]
    text = str(getattr(error, "msg", error))
    if code.co_flags & inspect.CO_GENERATOR:
        # Dynamo compiles a generator only as a part of its caller.
        return
    if not hasattr(error, "category"):
        cause = getattr(error, "inner_exception", error)
        _write("failed", f"{type(cause).__name__}: {cause}", code=code)
    elif _LIMIT.search(text.partition("\n")[0]):
        _write("limit", text, code=code)
    else:
        if error.real_stack:
            _write("break", text, _innermost_first(error.real_stack))
        _write("skipped", text, code=code)


def cuda_graphs_skipped(call: Call) -> None:
    text = call.argument(0, "msg")
    frames = re.findall(r'File "(.*)", line (\d+)', text)
    _write("cuda_graphs", text, [(path, int(number)) for path, number in reversed(frames)])
