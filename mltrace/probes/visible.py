"""Work out which GPUs a job will see, so that mltrace measures the same ones.

NVML ignores CUDA_VISIBLE_DEVICES, so this module reads the variable as CUDA does. Each entry in it
is a GPU's number in CUDA's order, the start of a UUID, or the name of a MIG slice.
"""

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
# This form names a slice by its card's UUID, its GPU instance and its compute instance.
_SLICE_BY_INSTANCE = re.compile(r"MIG-(?:GPU-)?([^/]+)/(\d+)/(\d+)")


@dataclass(frozen=True)
class Selection:
    """The GPUs of one job, in the order in which the job sees them."""

    gpus: tuple[Gpu, ...]
    # The value to give the job's CUDA_VISIBLE_DEVICES. None leaves the variable as it is.
    variable: str | None
    # Why there are no GPUs.
    problem: str | None = None


def _ask_cuda(script: str, env: tuple[tuple[str, str], ...]) -> list[str] | None:
    """Return the UUIDs of the devices that CUDA shows in an environment, or None if it fails."""
    command = [sys.executable, "-I", script]
    answer = subprocess.run(command, env=dict(env), capture_output=True, text=True)
    return None if answer.returncode else answer.stdout.split()


# Starting CUDA is slow, and every point of a sweep asks the same question.
_ask_cuda_once = functools.cache(_ask_cuda)


def _cuda_order(machine: Inventory, env: Mapping[str, str]) -> list[Gpu]:
    """Return the cards in the order in which CUDA numbers them.

    NVML lists them in PCI order. CUDA puts the fastest first, which is a different order only if
    the cards are of different models.
    """
    cards = machine.cards
    same_model = len({card.name for card in cards}) <= 1
    # Under MIG, CUDA hides some cards, so it cannot give their order. Jobs get UUIDs there.
    if same_model or machine.mig_cards or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return list(cards)
    unrestricted_env = tuple((key, value) for key, value in env.items() if key != VARIABLE)
    by_uuid = {card.uuid: card for card in cards}
    uuids = _ask_cuda(cuda_order.__file__, unrestricted_env)
    if uuids is None or not set(uuids) <= set(by_uuid):
        raise UsageError(
            "This machine has GPUs of different kinds, and CUDA would not say how it numbers "
            "them. Set env.CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return [by_uuid[uuid] for uuid in uuids]


def _usable_devices(gpu: Gpu, machine: Inventory) -> list[Gpu]:
    """Return the slices of a card in MIG mode. For any other GPU, return only that GPU."""
    if gpu.is_mig or gpu.index not in machine.mig_cards:
        return [gpu]
    return [mig for mig in machine.slices if mig.index == gpu.index]


def _by_uuid(prefix: str, known: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU whose UUID starts with the prefix, if exactly one does."""
    matches = [gpu for gpu in known if gpu.uuid.lower().startswith(prefix.lower())]
    return matches[0] if len(matches) == 1 else None


def _resolve(name: str, ordered: Sequence[Gpu], machine: Inventory) -> list[Gpu]:
    """Return the devices that one entry of the variable stands for: none if it is invalid."""
    if by_instance := _SLICE_BY_INSTANCE.fullmatch(name):
        card = _by_uuid(f"GPU-{by_instance[1]}", machine.cards)
        ids = (int(by_instance[2]), int(by_instance[3]))
        slices = _usable_devices(card, machine) if card else []
        return [mig for mig in slices if machine.instance_ids.get(mig) == ids]
    gpu = None
    if name.isdecimal() and int(name) < len(ordered):
        gpu = ordered[int(name)]
    elif name.startswith(("GPU-", "MIG-")):
        gpu = _by_uuid(name, (*machine.cards, *machine.slices))
    return _usable_devices(gpu, machine) if gpu else []


def _name_for_job(gpu: Gpu, name: str, machine: Inventory) -> str:
    """Return the entry for the job's variable that selects a GPU which was found under `name`.

    Under MIG, what a number or a card's UUID selects depends on the driver's version. So the
    device's own UUID is used there.
    """
    return gpu.uuid if machine.mig_cards and not name.startswith("MIG-") else name


def _visible(machine: Inventory, ordered: list[Gpu], env: Mapping[str, str]) -> dict[Gpu, str]:
    """Return the GPUs that a job may be given, in order, each with its entry for the variable."""
    if VARIABLE not in env:
        return {
            gpu: _name_for_job(gpu, str(ordinal), machine)
            for ordinal, card in enumerate(ordered)
            for gpu in _usable_devices(card, machine)
        }
    visible: dict[Gpu, str] = {}
    for name in map(str.strip, env[VARIABLE].split(",")):
        found = _resolve(name, ordered, machine)
        # CUDA stops reading at an invalid entry, and shows no GPU at all if one is named twice.
        if not found:
            break
        if any(gpu in visible for gpu in found):
            return {}
        visible |= {gpu: _name_for_job(gpu, name, machine) for gpu in found}
    return visible


def _used_by_cuda(machine: Inventory, env: Mapping[str, str], visible: list[Gpu]) -> list[Gpu]:
    """Return the devices of a job whose variable mltrace does not change.

    Under MIG that depends on the driver's version, so CUDA is asked. If it does not answer, the
    rule of drivers before 570 applies: a process gets the first slice, and nothing else.
    """
    names = env.get(VARIABLE, "0").split(",")
    if not machine.mig_cards or all(name.strip().startswith("MIG-") for name in names):
        return visible
    # The script writes "GPU-" before every UUID, even a slice's, which NVML starts with "MIG-".
    known = {gpu.uuid.replace("MIG-", "GPU-"): gpu for gpu in (*machine.cards, *machine.slices)}
    uuids = _ask_cuda_once(cuda_order.__file__, tuple(sorted(env.items())))
    if uuids and set(uuids) <= set(known):
        return [device for uuid in uuids for device in _usable_devices(known[uuid], machine)[:1]]
    slices = [gpu for gpu in visible if gpu.is_mig]
    return slices[:1] or visible


def _why_no_gpus(machine: Inventory, env: Mapping[str, str]) -> str:
    """Return the reason why no GPU is visible."""
    if machine.mig_cards and not machine.slices and env.get(VARIABLE) != "":
        return "MIG is on, but there is no slice; create one with `nvidia-smi mig`"
    return machine.problem or f"{VARIABLE}='{env.get(VARIABLE)}' names none"


def entries_by_gpu(machine: Inventory, env: Mapping[str, str]) -> dict[Gpu, str]:
    """Return each visible GPU, with the entry of CUDA_VISIBLE_DEVICES that selects it."""
    return _visible(machine, _cuda_order(machine, env), env)


def select(
    machine: Inventory, env: Mapping[str, str], wanted: int | Sequence[str] | None, skip: int = 0
) -> Selection:
    """Choose a job's GPUs, or raise UsageError if they are not available.

    `wanted` is a number of GPUs, a list of ids, or None for all that are visible. A number takes
    the first visible GPUs, after leaving the first `skip` of them to other replicas.
    """
    if wanted is not None and not wanted:
        return Selection((), "", "gpus=0")
    ordered = _cuda_order(machine, env)
    visible = _visible(machine, ordered, env)
    problem = None if visible else _why_no_gpus(machine, env)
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
        # Ids count over the whole machine, but may not reach outside a variable that is set.
        allowed = visible if VARIABLE in env else (*machine.cards, *machine.slices)
        for name in wanted:
            gpu = next((gpu for gpu in _resolve(name, ordered, machine) if gpu in allowed), None)
            if gpu is None:
                choices = ", ".join(visible.values()) or f"none ({problem})"
                raise UsageError(f"gpus: '{name}' is not a visible GPU. Choose from: {choices}.")
            if gpu in chosen:
                raise UsageError(f"gpus names GPU {gpu.index} twice. List each GPU once.")
            chosen[gpu] = _name_for_job(gpu, name, machine)
    return Selection(tuple(chosen), ",".join(chosen.values()))
