"""Read which speed-ups took effect in a run, and tag the run with those."""

import json
from contextlib import suppress
from typing import NamedTuple

from mltrace.analysis.part import Part
from mltrace.features.tune.view import listed
from mltrace.finalize.collector import STEPPED, Collector
from mltrace.finalize.evidence import Evidence
from mltrace.record import tag_names
from mltrace.record.files import read_lines
from mltrace.record.model import Outcome
from mltrace.record.rundir import RunDir

_PREFIX = b'{"type": "speedup",'
_MODEL_UNSEEN = "the job calls no torch.nn.Module, or only by `forward` or from compiled code"
_UNSEEN = {
    "workers": "the job read no plain DataLoader",
    "fused_optimizer": "no optimizer took two steps outside compiled code",
}


class Effect(NamedTuple):
    """What became of a speed-up at one line. Without an obstacle, it took effect."""

    name: str
    line: str
    # The model, the optimizer, or the number of workers.
    subject: str
    # The framework that runs that line, and the line that started the framework.
    framework: str
    framework_line: str
    obstacle: str


class Effects:
    def __init__(self, run: RunDir) -> None:
        latest: dict[object, Effect] = {}
        for path in sorted(run.observer.glob("*.jsonl")):
            for line in (line for line, _ in read_lines(path) if line.startswith(_PREFIX)):
                with suppress(ValueError, KeyError):
                    record = json.loads(line)
                    effect = Effect(*(str(record[field]) for field in Effect._fields))
                    latest[path, effect[:3]] = effect
        self._all = list(dict.fromkeys(latest.values()))

    def of(self, name: str) -> list[Effect]:
        """Return the places at which the speed-up took effect."""
        return [each for each in self._all if each.name == name and not each.obstacle]

    def obstacle(self, name: str) -> str:
        """Return why the speed-up had no effect anywhere, or nothing if it had one."""
        obstacles = (each.obstacle for each in self._all if each.name == name)
        return "" if self.of(name) else next(obstacles, _UNSEEN.get(name, _MODEL_UNSEEN))


def _collect(evidence: Evidence) -> Part:
    names = listed(evidence.run.header.params.get("speedups"))
    if not (names and evidence.history.started):
        return Part()
    effects = Effects(evidence.run)
    idle = {name: obstacle for name in names if (obstacle := effects.obstacle(name))}
    applied = ",".join(name for name in names if name not in idle)
    notes = [f"The speed-up {name} had no effect: {why}." for name, why in idle.items()]
    if evidence.result.outcome != Outcome.OK:
        # The job may have ended before the speed-up's turn.
        notes = []
    return Part(tags={tag_names.SPEEDUPS: f"[{applied}]"}, notes=notes)


COLLECTORS = [Collector("reading the speed-ups' effects", _collect, kinds=STEPPED)]
