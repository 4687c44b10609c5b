"""Plan a group anew for the GPUs and ports that fall to it. Its params stay as they were."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

from mltrace.errors import UsageError
from mltrace.jobs.kinds import plan_here
from mltrace.jobs.serve import ServeConfig
from mltrace.probes import claims, ports
from mltrace.sweep.points import PointGroup

_MAX_SHIFTS = 200


def placed(group: PointGroup, changes: Mapping[str, object]) -> PointGroup:
    configs = group[0].draft.resolve(changes).values()
    return [
        replace(point, plan=plan_here(point.draft.job, config))
        for point, config in zip(group, configs, strict=True)
    ]


def _ports(group: PointGroup) -> list[int]:
    return [port for point in group if point.plan.service for port in point.plan.service.ports]


def _claim(numbers: list[int], owning: ExitStack) -> bool:
    return claims.claim((f"port/{port}" for port in numbers), owning)


def claim_ports(group: PointGroup, owning: ExitStack) -> None:
    """Otherwise another job's server could pass the health check, and be measured as this one."""
    if not _claim(_ports(group), owning):
        raise UsageError(f"Another mltrace has one of the ports {_ports(group)}. Change ports.*.")


def with_own_ports(
    group: PointGroup, changes: Mapping[str, object], owning: ExitStack
) -> PointGroup:
    """For a group that shares its machine with the sweep's others."""
    config = group[0].config
    if not isinstance(config, ServeConfig):
        while not _claim([port := ports.free()], owning):
            pass
        # The second is where torchrun looks.
        names = (name for name in ("MASTER_PORT", "PET_MASTER_PORT") if name not in config.env)
        return placed(group, {**changes, **{f"env.{name}": port for name in names}})
    for shift in range(0, _MAX_SHIFTS * (stride := max(config.port_stride, 1)), stride):
        wanted = [port + shift for port in _ports(group)]
        with suppress(UsageError, OverflowError):
            ports.require_free(config.server.host, dict.fromkeys(wanted, ""))
            if _claim(wanted, owning):
                break
    else:
        raise UsageError(f"No ports are free on {config.server.host}. Check it, and ports.*.")
    shifted = {f"ports.{name}": port + shift for name, port in config.ports.items()}
    if _ports(group := placed(group, {**changes, **shifted})) != wanted:
        raise UsageError("Another job has its ports. Set them in ports.*, not by replica.")
    return group
