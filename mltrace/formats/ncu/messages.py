"""Read the messages that ncu prints among a job's output, and shorten the kernel names in them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LISTED_KERNEL = re.compile(r"\d+\. (.+)")
# At most this many errors, and this many kernel names, are kept.
_MAX_KEPT = 1000
# CUTLASS launches every kernel through one of a few functions, whose template argument names it.
# FlashAttention 3 wraps that argument again, to compile it for some GPUs only.
_CUTLASS_KERNEL = re.compile(
    r"(?:void )?((?:cutlass::)?(?:device_kernel|Kernel2?))<(?:[\w:]*enable_sm\w*<)*([\w:]+)"
)


@dataclass
class Messages:
    errors: list[str] = field(default_factory=list)
    # Whether ncu said that it profiled no kernel.
    no_kernels: bool = False
    # The number of launches that ncu said it was profiling.
    profiled: int = 0
    # The kernels that the job launched. ncu lists them if none matched its filter.
    available: list[str] = field(default_factory=list)


def read_messages(lines: Iterable[str]) -> Messages:
    """Collect what ncu said in a job's log."""
    messages = Messages()
    in_kernel_list = False
    for line in lines:
        kernel = _LISTED_KERNEL.match(line) if in_kernel_list else None
        if kernel and len(messages.available) < _MAX_KEPT:
            messages.available.append(kernel[1])
        elif "==ERROR==" in line and len(messages.errors) < _MAX_KEPT:
            messages.errors.append(line.partition("==ERROR==")[2].strip())
        messages.profiled += line.count('==PROF== Profiling "')
        in_kernel_list |= line.startswith("Available Kernels")
        messages.no_kernels |= "No kernels were profiled" in line
    return messages


def short_name(name: str) -> str:
    """Return a kernel's name without its return type, template arguments and parameters."""
    if cutlass := _CUTLASS_KERNEL.match(name):
        return f"{cutlass[1]}<{cutlass[2]}>"
    name = name.replace("<unnamed>::", "")
    # Template arguments are nested, so each pass removes the innermost ones.
    while re.search(r"<[^<>]*>", name):
        name = re.sub(r"<[^<>]*>", "", name)
    return name.partition("(")[0].removeprefix("void ").strip() or name
