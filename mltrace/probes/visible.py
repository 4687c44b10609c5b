"""Which GPUs a job will see: CUDA_VISIBLE_DEVICES, read as CUDA reads it, matched by UUID."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mltrace.errors import UsageError
from mltrace.probes import cuda_order
from mltrace.probes.nvml import Gpu, Inventory

VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Selection:
    gpus: tuple[Gpu, ...]
    # What the job's CUDA_VISIBLE_DEVICES must become. None leaves it alone.
    variable: str | None
    # Why there are no GPUs.
    problem: str | None = None


def _cuda_order(cards: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """NVML counts in PCI order. CUDA puts the fastest first, which differs only for mixed cards."""
    if env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.name for card in cards}) <= 1:
        return list(cards)
    everything = {name: value for name, value in env.items() if name != VARIABLE}
    command = [sys.executable, "-I", cuda_order.__file__]
    answer = subprocess.run(command, env=everything, capture_output=True, text=True)
    by_uuid = {card.uuid: card for card in cards}
    uuids = answer.stdout.split()
    if answer.returncode or not set(uuids) <= set(by_uuid):
        raise UsageError(
            "This machine has GPUs of different kinds, and CUDA would not say how it numbers "
            "them. Set env.CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return [by_uuid[uuid] for uuid in uuids]


def _find(name: str, ordered: Sequence[Gpu], machine: Inventory) -> Gpu | None:
    if name.isdecimal():
        return ordered[int(name)] if int(name) < len(ordered) else None
    known = (*machine.cards, *machine.slices) if name.startswith(("GPU-", "MIG-")) else ()
    matches = [gpu for gpu in known if gpu.uuid.lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _visible(machine: Inventory, ordered: list[Gpu], env: Mapping[str, str]) -> dict[Gpu, str]:
    """Each visible GPU, in order, with the name by which the variable knows it."""
    if VARIABLE not in env:
        return {gpu: str(ordinal) for ordinal, gpu in enumerate(ordered)}
    visible: dict[Gpu, str] = {}
    for name in map(str.strip, env[VARIABLE].split(",")):
        gpu = _find(name, ordered, machine)
        if gpu is None:
            break
        if gpu in visible:
            return {}
        visible[gpu] = name
    return visible


def named(machine: Inventory, env: Mapping[str, str]) -> dict[Gpu, str]:
    """Each visible GPU, with the name by which CUDA_VISIBLE_DEVICES would choose it."""
    return _visible(machine, _cuda_order(machine.cards, env), env)


def select(
    machine: Inventory, env: Mapping[str, str], wanted: int | Sequence[str] | None, skip: int = 0
) -> Selection:
    """`wanted` is a count of the visible GPUs, a list of ids, or None for all that are visible.

    A count begins after the first `skip`, which are other replicas'.
    """
    if wanted is not None and not wanted:
        return Selection((), "", "gpus=0")
    ordered = _cuda_order(machine.cards, env)
    visible = _visible(machine, ordered, env)
    problem = None if visible else machine.problem or f"{VARIABLE}='{env.get(VARIABLE)}' names none"
    if wanted is None:
        return Selection(tuple(visible), None, problem)
    if isinstance(wanted, int):
        if skip + wanted > len(visible):
            reason = f" ({problem})" if problem else ""
            raise UsageError(
                f"gpus={wanted}, but {len(visible)} are visible{reason}. "
                "Lower gpus, or set gpus=0 to run on the CPU."
            )
        if wanted == len(visible):
            return Selection(tuple(visible), None)
        chosen = dict(list(visible.items())[skip : skip + wanted])
    else:
        chosen = {}
        for name in wanted:
            gpu = _find(name, ordered, machine)
            if gpu is None or not (gpu in visible or VARIABLE not in env):
                choices = ", ".join(visible.values()) or f"none ({problem})"
                raise UsageError(f"gpus: '{name}' is not a visible GPU. Choose from: {choices}.")
            if gpu in chosen:
                raise UsageError(f"gpus names GPU {gpu.index} twice. List each GPU once.")
            chosen[gpu] = name
    return Selection(tuple(chosen), ",".join(chosen.values()))
