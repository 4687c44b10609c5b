"""CPU and memory of a process tree."""

from contextlib import suppress

import psutil


class TreeProbe:
    """Measures the descendants of a keeper, which adopts the tree's orphans."""

    def __init__(self, keeper_pid: int) -> None:
        self._keeper = psutil.Process(keeper_pid)
        self._members: dict[int, psutil.Process] = {}
        self._seen: set[int] = set()
        self._cpu_s = 0.0
        self._time: float | None = None

    @property
    def pids(self) -> set[int]:
        return set(self._members)

    def _refresh(self) -> None:
        # No process leaves the tree or joins it later, so only new pids need a look. psutil's
        # children() would read every process of the machine each second.
        current = set(psutil.pids())
        self._members = {pid: p for pid, p in self._members.items() if pid in current}
        parents = {}
        for pid in current - self._seen:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
        self._seen = current
        family = {self._keeper.pid, *self._members}
        while born := [process for process, parent in parents.items() if parent in family]:
            for process in born:
                self._members[process.pid] = process
                family.add(process.pid)
                del parents[process]

    def sample(self, time: float) -> dict[str, float]:
        self._refresh()
        try:
            reaped = self._keeper.cpu_times()
        except psutil.Error:
            return {}
        cpu_s, rss = reaped.children_user + reaped.children_system, 0
        for process in self._members.values():
            with suppress(psutil.Error):
                cpu_s += sum(process.cpu_times()[:4])
                rss += process.memory_info().rss
        sample: dict[str, float] = {}
        if rss:
            sample = {"rss_mib": round(rss / (1 << 20), 1), "processes": len(self._members)}
        # CPU time is counted in ticks of 10 ms, too coarse for a shorter interval.
        if self._time is not None and time - self._time >= 0.25:
            sample["cpu_pct"] = round(max(cpu_s - self._cpu_s, 0) / (time - self._time) * 100, 1)
        self._cpu_s, self._time = max(cpu_s, self._cpu_s), time
        return sample
