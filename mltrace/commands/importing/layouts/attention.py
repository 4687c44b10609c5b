"""Frontier's tables with a log and provenance: attention_profile.sh."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from mltrace.commands.importing.source import Find, Source
from mltrace.commands.importing.tree import Tree, head, plain_name
from mltrace.formats.attention import read_attention
from mltrace.formats.text import FormatError, open_text
from mltrace.record import tag_names
from mltrace.record.model import Attention, AttentionGrid, Outcome
from mltrace.record.rundir import ATTENTION_TABLES

_LAUNCH = "FULL_PROFILE_LAUNCH_ECHO"
_COMPLETE = "T0_FULL_ATTENTION_PROFILE_COMPLETE"
_GPU_ROW = re.compile(r"(\d+), ([^,]+), \d+ MiB, ")
_MAX_LINE = 1 << 16
# The grid that the script checks, and the words by which its log shows that it was not edited.
_GRID = AttentionGrid(
    tp=[4, 8],
    max_seq_len=2176,
    prefill_lengths=[],
    decode_batches=[1, 2, 4, 8, 16, 32, 64, 96, 128],
    decode_kv_lengths=[2048, 2064, 2080, 2096, 2112, 2128, 2144, 2160, 2175],
    mixed_prefill_batches=[1, 2, 4, 7],
    mixed_prefill_lengths=[2048],
    mixed_prefill_kv_length=0,
    mixed_decode_batches=[1, 2, 4, 8, 16, 32, 64, 96, 124, 127],
    mixed_decode_kv_lengths=[2048, 2112, 2175],
    mixed_max_batch=128,
)
_UNEDITED = {
    "TP_workers": "4,8",
    "batch_sizes": "1,2,4,8,16,32,64,96,128",
    "kv_sizes": "2048:2175",
    "true_mixed_prefill_chunk": "2048",
}
# By the log's word: the config's key, and how its value is written.
_PARAMS = {
    "model": ("model", "{}"),
    "block": ("page_size", "{}"),
    "TP_workers": ("tp", "[{}]"),
    "batch_sizes": ("grid.decode_batches", "[{}]"),
    "true_mixed_prefill_chunk": ("grid.mixed.prefill_lengths", "[{}]"),
}


def tables_in(tree: Tree, folder: Path) -> dict[str, Path]:
    found = {name: tree.named(folder, name) for name in ATTENTION_TABLES}
    return {name: path for name, path in found.items() if path}


def _last_attempt(log: Path | None) -> dict[str, str]:
    """What the script itself said. It appends to its log, and overwrites its tables."""
    said: dict[str, str] = {}
    if log is None:
        return said
    with open_text(log) as file:
        for line in iter(lambda: file.readline(_MAX_LINE), ""):
            if _LAUNCH in line:
                said = dict(re.findall(r"(\w+)=(\S+)", line.partition(_LAUNCH)[2]))
            elif line.startswith(("START_UTC=", "END_UTC=", _COMPLETE)):
                key, _, value = line.strip().partition("=")
                said[key] = value
            elif (gpu := _GPU_ROW.match(line)) and gpu[1] == said.get("gpu"):
                said["gpu_name"] = gpu[2]
    return said


def _time(text: str | None) -> float | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text or "").timestamp()
    return None


def _grid(said: Mapping[str, str], standard: Path | None) -> AttentionGrid | None:
    """Frontier chooses the prefills by itself, and differently by version."""
    if not _UNEDITED.items() <= said.items():
        return None
    lengths = set()
    if standard:
        with suppress(FormatError), open_text(standard) as file:
            cells = (row.cell for row in read_attention(file))
            lengths = {cell.prefill[0].tokens for cell in cells if cell.kind == "prefill"}
    return replace(_GRID, prefill_lengths=sorted(lengths))


def _source(tree: Tree, root: Path, log: Path | None, folder: Path | None) -> Source:
    said, tables = _last_attempt(log), tables_in(tree, folder) if folder else {}
    params = {"engine": "frontier"}
    if folder:
        params |= {"model": folder.name, "args.device": folder.parent.name}
    params |= {
        key: form.format(said[word]) for word, (key, form) in _PARAMS.items() if word in said
    }
    if said.get("operator", "").lower().startswith("flashinfer"):
        params["backend"] = "flashinfer"
    tags = {tag_names.HOST: said.get("host"), tag_names.GPU: said.get("gpu_name")}
    provenance = {plain_name(path): path for path in tree.files(root / "provenance")}
    outcome, cause = None, f"the log lacks the script's last line, {_COMPLETE}"
    # The hashes are written only after the script's own check of the coverage has passed.
    if _COMPLETE in said or (log is None and "artifacts.sha256" in provenance):
        outcome, cause = Outcome.OK, ""
    elif "artifacts.sha256" not in provenance and head(provenance.get("coverage.json")).strip():
        outcome, cause = Outcome.INVALID, "the script's check of the coverage failed"
    started, ended = _time(said.get("START_UTC")), _time(said.get("END_UTC"))
    times_job = bool(started and ended)
    notes = ["wall_s is from START_UTC to END_UTC, and includes the script's checks."] * times_job
    if tables and outcome is None:
        notes.append("The last attempt did not finish, so the tables may be an earlier one's.")
    return Source(
        params.get("model", "attention"),
        "attention",
        root,
        params=params,
        tags={name: value for name, value in tags.items() if value},
        notes=notes,
        log=log,
        attempt_mark=_LAUNCH,
        out=tables,
        rest=list(provenance.values()),
        attention=Attention("frontier", "", _grid(said, tables.get(ATTENTION_TABLES[0]))),
        started=started,
        ended=ended,
        times_job=times_job,
        outcome=outcome,
        cause=cause or None,
    )


def profile(tree: Tree, root: Path) -> Iterator[Find]:
    log = tree.named(root / "logs", "profile.log")
    if not (log or tree.files(root / "provenance")):
        return
    devices = tree.children(root / "profiles" / "compute")
    folders = [f for device in devices for f in tree.children(device) if tables_in(tree, f)]
    if len(folders) > 1:
        # The others are of earlier attempts, and are imported as loose tables.
        folders = [f for f in folders if f.name == _last_attempt(log).get("model")]
    if folders or _LAUNCH in head(log):
        source = _source(tree, root, log, folders[0] if len(folders) == 1 else None)
        yield Find("attention_profile", root, [source])
