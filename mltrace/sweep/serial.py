"""Run groups one after another."""

from contextlib import ExitStack, suppress

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu
from mltrace.runner import gpus
from mltrace.sweep.desk import Desk
from mltrace.sweep.group import Done, run_together
from mltrace.sweep.placement import claim_ports
from mltrace.sweep.points import PointGroup


class InTurn:
    def __init__(self, claims_ports: bool = True) -> None:
        self._claims_ports = claims_ports
        self._memory_before: dict[Gpu, float] = {}

    def __call__(self, groups: list[PointGroup], desk: Desk) -> list[Done]:
        done: list[Done] = []
        for group in groups:
            self._await_gpus(group, desk)
            if desk.interrupts.first:
                break
            with ExitStack() as owning:
                try:
                    claim_ports(group if self._claims_ports else [], owning)
                except UsageError as error:
                    done += desk.turn_down(group, error)
                    continue
                members, refused = desk.open(group, owning)
                done += run_together(members, desk.interrupts, desk.uploader) + refused
        return done

    def _await_gpus(self, group: PointGroup, desk: Desk) -> None:
        wanted = tuple({gpu for point in group for gpu in point.plan.gpus.gpus})
        # A GPU that cannot be read is reported by the run itself.
        with suppress(Exception):
            before = {gpu: mib for gpu, mib in self._memory_before.items() if gpu in wanted}
            gpus.await_release(before, lambda: desk.interrupts.first is not None)
            self._memory_before |= gpus.memory_in_use(wanted)
