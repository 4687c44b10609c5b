"""Which GPUs a job will see: CUDA_VISIBLE_DEVICES, read as CUDA reads it, matched by UUID."""

import functools
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu, Inventory
from mltrace.probes.scripts import cuda_order

VARIABLE = "CUDA_VISIBLE_DEVICES"
# A slice by its card's UUID, its GPU instance and its compute instance.
_SLICE_BY_INSTANCE = re.compile(r"MIG-(?:GPU-)?([^/]+)/(\d+)/(\d+)")


@dataclass(frozen=True)
class Selection:
    gpus: tuple[Gpu, ...]
    # What the job's CUDA_VISIBLE_DEVICES must become. None leaves it alone.
    variable: str | None
    # Why there are no GPUs.
    problem: str | None = None


def _ask_cuda(script: str, env: tuple[tuple[str, str], ...]) -> list[str] | None:
    """Return the UUIDs of the devices that CUDA shows in an environment, or None if it fails."""
    command = [sys.executable, "-I", script]
    answer = subprocess.run(command, env=dict(env), capture_output=True, text=True)
    return None if answer.returncode else answer.stdout.split()


# Starting CUDA is slow, and each point of a sweep asks.
_ask_cuda_once = functools.cache(_ask_cuda)


def _cuda_order(machine: Inventory, env: Mapping[str, str]) -> list[Gpu]:
    """NVML counts in PCI order. CUDA puts the fastest first, which differs only for mixed cards."""
    cards = machine.cards
    alike = len({card.name for card in cards}) <= 1
    # Under MIG, CUDA hides some cards, so it cannot give their order. Jobs get UUIDs there.
    if alike or machine.mig_cards or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return list(cards)
    everything = tuple(item for item in env.items() if item[0] != VARIABLE)
    by_uuid = {card.uuid: card for card in cards}
    uuids = _ask_cuda(cuda_order.__file__, everything)
    if uuids is None or not set(uuids) <= set(by_uuid):
        raise UsageError(
            "This machine has GPUs of different kinds, and CUDA would not say how it numbers "
            "them. Set env.CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return [by_uuid[uuid] for uuid in uuids]


def _devices_of(gpu: Gpu, machine: Inventory) -> list[Gpu]:
    """A card in MIG mode stands for its slices. Anything else stands for itself."""
    if gpu.is_mig or gpu.index not in machine.mig_cards:
        return [gpu]
    return [piece for piece in machine.slices if piece.index == gpu.index]


def _by_uuid(prefix: str, known: Sequence[Gpu]) -> Gpu | None:
    matches = [gpu for gpu in known if gpu.uuid.lower().startswith(prefix.lower())]
    return matches[0] if len(matches) == 1 else None


def _find(name: str, ordered: Sequence[Gpu], machine: Inventory) -> list[Gpu]:
    """Return the devices that one entry of the variable stands for: none if it is invalid."""
    if by_instance := _SLICE_BY_INSTANCE.fullmatch(name):
        card = _by_uuid(f"GPU-{by_instance[1]}", machine.cards)
        ids = (int(by_instance[2]), int(by_instance[3]))
        slices = _devices_of(card, machine) if card else []
        return [piece for piece in slices if machine.instance_ids.get(piece) == ids]
    gpu = None
    if name.isdecimal() and int(name) < len(ordered):
        gpu = ordered[int(name)]
    elif name.startswith(("GPU-", "MIG-")):
        gpu = _by_uuid(name, (*machine.cards, *machine.slices))
    return _devices_of(gpu, machine) if gpu else []


def _name_for_job(gpu: Gpu, name: str, machine: Inventory) -> str:
    """Under MIG, what a number or a card's UUID selects depends on the driver's version."""
    return gpu.uuid if machine.mig_cards and not name.startswith("MIG-") else name


def _visible(machine: Inventory, ordered: list[Gpu], env: Mapping[str, str]) -> dict[Gpu, str]:
    """Each GPU that a job may be given, in order, with a name that the variable can hold."""
    if VARIABLE not in env:
        return {
            gpu: _name_for_job(gpu, str(ordinal), machine)
            for ordinal, card in enumerate(ordered)
            for gpu in _devices_of(card, machine)
        }
    visible: dict[Gpu, str] = {}
    for name in map(str.strip, env[VARIABLE].split(",")):
        found = _find(name, ordered, machine)
        if not found:
            break
        if any(gpu in visible for gpu in found):
            return {}
        visible |= {gpu: _name_for_job(gpu, name, machine) for gpu in found}
    return visible


def _used_by_cuda(machine: Inventory, env: Mapping[str, str], visible: list[Gpu]) -> list[Gpu]:
    """Return the devices of a job whose variable mltrace leaves alone.

    Under MIG that depends on the driver's version, so CUDA is asked. If it does not answer, the
    rule of drivers before 570 is taken: a process gets the first slice, and nothing else.
    """
    names = env.get(VARIABLE, "0").split(",")
    if not machine.mig_cards or all(name.strip().startswith("MIG-") for name in names):
        return visible
    known = {gpu.uuid[len("GPU-") :]: gpu for gpu in (*machine.cards, *machine.slices)}
    answer = _ask_cuda_once(cuda_order.__file__, tuple(sorted(env.items()))) or []
    shown = [known.get(uuid[len("GPU-") :]) for uuid in answer]
    if shown and all(shown):
        return [device for gpu in shown if gpu for device in _devices_of(gpu, machine)[:1]]
    return [gpu for gpu in visible if gpu.is_mig][:1] or visible


def _why_none(machine: Inventory, env: Mapping[str, str]) -> str:
    if machine.mig_cards and not machine.slices and env.get(VARIABLE) != "":
        return "MIG is on, but there is no slice; create one with `nvidia-smi mig`"
    return machine.problem or f"{VARIABLE}='{env.get(VARIABLE)}' names none"


def named(machine: Inventory, env: Mapping[str, str]) -> dict[Gpu, str]:
    """Each visible GPU, with the name by which CUDA_VISIBLE_DEVICES would choose it."""
    return _visible(machine, _cuda_order(machine, env), env)


def select(
    machine: Inventory, env: Mapping[str, str], wanted: int | Sequence[str] | None, skip: int = 0
) -> Selection:
    """`wanted` is a count of the visible GPUs, a list of ids, or None for all that are visible.

    A count begins after the first `skip`, which are other replicas'.
    """
    if wanted is not None and not wanted:
        return Selection((), "", "gpus=0")
    ordered = _cuda_order(machine, env)
    visible = _visible(machine, ordered, env)
    problem = None if visible else _why_none(machine, env)
    if wanted is None:
        used = tuple(_used_by_cuda(machine, env, list(visible)))
        return Selection(used, None, None if used else problem)
    if isinstance(wanted, int):
        if skip + wanted > len(visible):
            reason = f" ({problem})" if problem else ""
            raise UsageError(
                f"gpus={wanted}, but {len(visible)} are visible{reason}. "
                "Lower gpus, or set gpus=0 to run on the CPU."
            )
        if wanted == len(visible) and not machine.mig_cards:
            return Selection(tuple(visible), None)
        chosen = dict(list(visible.items())[skip : skip + wanted])
    else:
        chosen = {}
        allowed = visible if VARIABLE in env else (*machine.cards, *machine.slices)
        for name in wanted:
            gpu = next((gpu for gpu in _find(name, ordered, machine) if gpu in allowed), None)
            if gpu is None:
                choices = ", ".join(visible.values()) or f"none ({problem})"
                raise UsageError(f"gpus: '{name}' is not a visible GPU. Choose from: {choices}.")
            if gpu in chosen:
                raise UsageError(f"gpus names GPU {gpu.index} twice. List each GPU once.")
            chosen[gpu] = _name_for_job(gpu, name, machine)
    return Selection(tuple(chosen), ",".join(chosen.values()))
