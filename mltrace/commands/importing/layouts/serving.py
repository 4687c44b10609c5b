"""Replicas of a server under ncu, with their clients' results: serve_under_ncu.sh."""

import re
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from itertools import pairwise
from pathlib import Path

from mltrace.commands.importing.source import Find, Monitor, Source
from mltrace.commands.importing.tree import Tree, head, plain_name
from mltrace.formats.detect import open_trace
from mltrace.formats.gpu.monitor_file import Gpu
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.model import Capture, Outcome
from mltrace.record.run import NAMES

_REPLICA = re.compile(r"replica_(\d{1,3})_(.+)_(all|none)")
_CACHE = {"all": "cold", "none": "warm"}
_LOGGED = re.compile(r"^\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\] (.*)$", re.MULTILINE)
# The script keeps a copy of itself, which says what it checks. These are for a folder without.
_BLOCKS = {"F3": "327", "RVA_EMBEDDED": "638"}
_GRID_TAIL = ("1", "28")
_DRIVER = re.compile(r"(?<![\w.:])\d{3}\.\d{2,3}(?:\.\d\d)?(?![\w.])")
_CLIENTS_ENDED = re.compile("clients (completed|failed)")
_PROFILER_FLAGS = ("launch-skip", "launch-count", "cache-control", "clock-control", "set")
_SERVER_FLAGS = {
    "host": "server.host",
    "port": "ports.http",
    "master-port": "ports.master",
    "scheduler-port": "ports.scheduler",
    "model-path": "paths.model",
}


@dataclass(frozen=True)
class _Session:
    """What the replicas share."""

    # The last session's lines of run.log, with their times.
    events: list[tuple[float, str]]
    # The folder was used before, and holds whatever the last session did not write over.
    reused: bool
    began: datetime | None
    done: bool
    script: str
    gpus: dict[int, Gpu]
    driver: str | None
    ncu_version: str | None
    dmon: Path | None
    artifacts: dict[Path, Path]

    @property
    def zone(self) -> tzinfo | None:
        return self.began.tzinfo if self.began else None

    @property
    def has_own_results(self) -> bool:
        return not self.reused or self.time_of("starting ") is not None

    @property
    def left_monitor(self) -> bool:
        """The script stops dmon once the clients have ended, but not when it is interrupted."""
        return not (self.done or any(_CLIENTS_ENDED.search(text) for _, text in self.events))

    def time_of(self, start: str) -> float | None:
        return next((time for time, text in self.events if text.startswith(start)), None)


def _inventory(path: Path | None) -> dict[int, Gpu]:
    if path:
        with suppress(FormatError), open_trace(path) as trace:
            deque(trace, maxlen=0)
            return trace.gpus
    return {}


def _session(tree: Tree, root: Path) -> _Session:
    def metadata(name: str) -> Path | None:
        return tree.named(root / "metadata", name)

    began, events = None, []
    with suppress(ValueError):
        began = datetime.fromisoformat(head(metadata("date.txt")).strip())
    for stamp, text in _LOGGED.findall(head(tree.named(root, "run.log"))):
        with suppress(ValueError):
            time = datetime.fromisoformat(stamp).replace(tzinfo=began.tzinfo if began else None)
            events.append((time.timestamp(), text))
    # The script appends to run.log.
    start = max(
        (n for n, (_, text) in enumerate(events) if text.startswith("launching")), default=0
    )
    driver = _DRIVER.search(head(metadata("gpus.csv")))
    version = re.search(r"Version (\d+\.\d+\.\d+)", head(metadata("ncu-version.txt")))
    scripts = [path for path, _ in tree.matching(root / "metadata", r".*\.(ba)?sh")]
    published = {
        NAMES.topology: metadata("topology.txt"),
        NAMES.packages: metadata("pip-freeze.txt"),
        **{NAMES.script_copies / plain_name(path): path for path in scripts},
    }
    return _Session(
        events[start:],
        start > 0,
        began,
        not start and tree.named(root, "DONE") is not None,
        "".join(map(head, scripts)),
        _inventory(metadata("gpus.csv")),
        driver[0] if driver else None,
        version[1] if version else None,
        tree.named(root / "system", "nvidia-dmon.log"),
        {name: path for name, path in published.items() if path},
    )


def _flags(words: Sequence[str]) -> dict[str, str]:
    """As the config writes them: a bare flag is []."""
    return {
        flag[2:]: "[]" if value.startswith("--") else value
        for flag, value in pairwise([*words, "--"])
        if flag.startswith("--")
    }


def _command_params(words: Sequence[str]) -> dict[str, str]:
    split = words.index("serve") if "serve" in words else len(words)
    ncu, server = _flags(words[:split]), _flags(words[split:])
    params = {f"profiler.{f.replace('-', '_')}": ncu[f] for f in _PROFILER_FLAGS if f in ncu}
    if "kernel-name" in ncu:
        params["profiler.kernel"] = ncu["kernel-name"].removeprefix("regex:")
    if sections := [value for flag, value in pairwise(words[:split]) if flag == "--section"]:
        params["profiler.sections"] = f"[{','.join(sections)}]"
    params |= {key: server[flag] for flag, key in _SERVER_FLAGS.items() if flag in server}
    return params | {f"args.{flag}": v for flag, v in server.items() if flag != "output-path"}


def _gpus(text: str) -> tuple[int, ...] | None:
    found = re.search(r"(?:CUDA_VISIBLE_DEVICES|GPUs)=(\d{1,4}(?:,\d{1,4})*)(?!\S)", text)
    return tuple(map(int, found[1].split(","))) if found else None


def _expected_grid(script: str, number: int, scenario: str) -> list[int] | None:
    if not script:
        return [int(n) for n in (_BLOCKS[scenario], *_GRID_TAIL)] if scenario in _BLOCKS else None
    blocks = re.search(rf"^validate_report {number} \S+ (\d{{1,10}})\b", script, re.MULTILINE)
    tail = re.search(r"\{expected_grid\}, (\d{1,10}), (\d{1,10})", script)
    return [int(n) for n in (blocks[1], *tail.groups())] if blocks and tail else None


def _ending(session: _Session, folder: Path) -> tuple[Outcome | None, str | None]:
    """Once all clients have succeeded, the rest is for the check of the report to say."""
    if session.done or session.time_of("clients completed") or session.time_of("DONE"):
        return Outcome.OK, None
    error = next((text for _, text in session.events if text.startswith("ERROR")), None)
    if error and f"/{folder.name}/" in error:
        return Outcome.FAILED, f"run.log says {error}"
    if error and "clients failed" not in error:
        return Outcome.INTERRUPTED, f"the script stopped it after {error}"
    return None, error and f"run.log says {error}, but not which"


def _written(tree: Tree, folder: Path) -> dict[str, Path]:
    """By the name that each has in a new job's @OUT@."""
    out = {f"perf/{plain_name(p)}": p for p, _ in tree.matching(folder / "perf", r".*\.jsonl?")}
    out |= {plain_name(path): path for path, _ in tree.matching(folder, r".*\.jsonl?")}
    captures = {r".*\.ncu-repz?": NAMES.ncu_report, r"details\.csv": NAMES.ncu_details}
    for pattern, name in captures.items():
        for path, _ in tree.matching(folder / "ncu", pattern):
            out.setdefault(name.name, path)
    return out


def _replica(tree: Tree, folder: Path, named: re.Match[str], session: _Session) -> Source:
    number, scenario, cache = int(named[1]), named[2], named[3]
    command, words = tree.named(folder, "command.txt"), []
    with suppress(ValueError):
        words = shlex.split(head(command))
    start = f"start replica={number} "
    gpus = _gpus(" ".join([*words, *(t for _, t in session.events if t.startswith(start))]))
    grid = _expected_grid(session.script, number, scenario)
    params = {"replica": str(number), "scenario": scenario, "profiler.cache_control": cache}
    params |= {"profiler.grid": f"[{','.join(map(str, grid))}]"} if grid else {}
    params |= {"gpus": str(len(gpus))} if gpus else {}
    cards = [session.gpus[index] for index in gpus or () if index in session.gpus]
    tags = {
        tag_names.GPU: ", ".join(sorted({card.name for card in cards if card.name})),
        tag_names.DRIVER: session.driver,
        tag_names.NCU: session.ncu_version,
    }
    params |= _command_params(words)
    outcome, cause = _ending(session, folder)
    dmon = session.dmon if gpus else None
    began = session.began.timestamp() if session.began else None
    monitor, left = None, session.left_monitor
    if dmon:
        monitor = Monitor(dmon, outlives_failure=left, partial=True, gpus=gpus, zone=session.zone)
    source = Source(
        # As the recipe names its replicas.
        f"{scenario.removesuffix('_EMBEDDED')}_{_CACHE[cache]}",
        "serve",
        folder,
        number,
        params,
        {name: value for name, value in tags.items() if value},
        ["No gpu/ figures: no file says which GPUs it had."] * (dmon != session.dmon),
        log=tree.named(folder, "server.log"),
        client_log=tree.named(folder, "client.log"),
        monitor=monitor,
        out=_written(tree, folder),
        artifacts=session.artifacts | ({NAMES.command: command} if command else {}),
        rest=[path for path, _ in tree.matching(folder / "ncu", r"export\.log")],
        capture=Capture("", params.get("profiler.kernel", ".*"), grid, _CACHE[cache], False, False),
        gpu_memory_mib={f"gpu{n}": card.capacity_mib for n, card in enumerate(cards)},
        started=session.time_of(start) or began,
        ended=session.events[-1][0] if session.events else None,
        outcome=outcome,
        cause=cause,
    )
    if session.has_own_results:
        return source
    note = "Its clients never started: any results in its folder are an earlier session's."
    stale = [p for p in (source.client_log, *source.out.values()) if p]
    rest = source.rest + stale
    return replace(source, notes=[note], client_log=None, monitor=None, out={}, rest=rest)


def replicas(tree: Tree, root: Path) -> Iterator[Find]:
    """`root` holds instances/; or, where only they were kept, the replicas' folders themselves."""
    names = {
        folder: named
        for folder in tree.children(root / "instances") or tree.children(root)
        if (named := _REPLICA.fullmatch(folder.name)) and tree.named(folder, "server.log")
    }
    if names:
        session = _session(tree, root)
        sources = [_replica(tree, folder, named, session) for folder, named in names.items()]
        shared = [*tree.files(root / "metadata"), *tree.files(root / "system")]
        shared += [path for path, _ in tree.matching(root, r"run\.log|DONE")]
        shared = [path for path in shared if path not in session.artifacts.values()]
        yield Find("serve_under_ncu", root, sorted(sources, key=lambda s: s.number), True, shared)
