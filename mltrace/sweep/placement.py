"""Find and claim the ports of a group, and plan it for them and for its GPUs."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import cast

from mltrace.config.drafts import Placement
from mltrace.errors import UsageError
from mltrace.jobs.serve import ServeConfig
from mltrace.probes import claims, ports
from mltrace.sweep.points import PointGroup, replan

_MAX_PORT_TRIES = 200


def _server_ports(group: PointGroup) -> list[int]:
    return [port for point in group for port in point.ports]


def _claim(numbers: Iterable[int], resources: ExitStack) -> bool:
    return claims.claim((f"port/{port}" for port in numbers), resources)


def claim_configured_ports(group: PointGroup, resources: ExitStack) -> None:
    """Claim the ports in the group's config, or raise UsageError.

    Without this, another job's server could pass the health check and be measured as this one.
    """
    numbers = _server_ports(group)
    if not _claim(numbers, resources):
        raise UsageError(f"Another mltrace has one of the ports {numbers}. Change ports.*.")


def _claim_server_ports(group: PointGroup, resources: ExitStack) -> int:
    """Claim the first free ports at or above the configured ones, and return their offset."""
    config = cast(ServeConfig, group[0].config)
    stride = max(config.port_stride, 1)
    for offset in range(0, _MAX_PORT_TRIES * stride, stride):
        numbers = [port + offset for port in _server_ports(group)]
        # A port above 65535 raises OverflowError.
        with suppress(UsageError, OverflowError):
            ports.require_free(config.server.host, dict.fromkeys(numbers, ""))
            if _claim(numbers, resources):
                return offset
    raise UsageError(f"No ports are free on {config.server.host}. Check server.host and ports.*.")


def place_on_free_ports(group: PointGroup, gpus: Sequence[str], resources: ExitStack) -> PointGroup:
    """Plan a group that shares its machine with others. It has its ports until `resources` ends."""
    if not group[0].plan.service:
        port = ports.find_free()
        while not _claim([port], resources):
            port = ports.find_free()
        return replan(group, Placement(gpus, master_port=port))
    offset = _claim_server_ports(group, resources)
    placed = replan(group, Placement(gpus, port_offset=offset))
    # A port that a replica sets for itself does not move with the others.
    if _server_ports(placed) != [port + offset for port in _server_ports(group)]:
        raise UsageError("Another job has its ports. Set them in ports.*, not for each replica.")
    return placed
