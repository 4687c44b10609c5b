"""What ncu itself says among a job's output."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_KERNEL = re.compile(r"\d+\. (.+)")
_MAX_LINES = 1000
# CUTLASS launches every kernel through one of a few functions, whose template argument names it.
# FlashAttention 3 wraps that argument again, to compile it for some GPUs only.
_CUTLASS_KERNEL = re.compile(
    r"(?:void )?((?:cutlass::)?(?:device_kernel|Kernel2?))<(?:[\w:]*enable_sm\w*<)*([\w:]+)"
)


@dataclass
class Messages:
    errors: list[str] = field(default_factory=list)
    no_kernels: bool = False
    profiled: int = 0
    # What ran instead, if no kernel matched.
    available: list[str] = field(default_factory=list)


def read_messages(lines: Iterable[str]) -> Messages:
    messages, listing = Messages(), False
    for line in lines:
        if listing and (kernel := _KERNEL.match(line)):
            messages.available += [kernel[1]][: _MAX_LINES - len(messages.available)]
        elif "==ERROR==" in line and len(messages.errors) < _MAX_LINES:
            messages.errors.append(line.partition("==ERROR==")[2].strip())
        messages.profiled += line.count('==PROF== Profiling "')
        listing |= line.startswith("Available Kernels")
        messages.no_kernels |= "No kernels were profiled" in line
    return messages


def short_name(name: str) -> str:
    """A kernel's name without its return type, template arguments and parameters."""
    if wrapped := _CUTLASS_KERNEL.match(name):
        return f"{wrapped[1]}<{wrapped[2]}>"
    name, count = name.replace("<unnamed>::", ""), 1
    while count:
        name, count = re.subn(r"<[^<>]*>", "", name)
    return name.partition("(")[0].removeprefix("void ").strip() or name
