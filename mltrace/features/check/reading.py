"""Turn the records that inside/check/ wrote on each rank into one Recording."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mltrace.features.check.distances import are_close
from mltrace.features.check.recording import Data, Epoch, Later, Parameter, Recording, Sketch, Step
from mltrace.record.files import read_lines
from mltrace.wording import one_line

_Record = dict[str, Any]
# One process's records, by their type.
_Process = dict[str, list[_Record]]
# The sketches of one step's gradients have this many numbers together. A model with more than
# _MAX_PARAMETERS parameters gets one sketch for several neighbours.
_NUMBERS, _MAX_PARAMETERS = 8192, 512
_MAX_HASHES = 256


def _process(path: Path) -> _Process:
    records = defaultdict(list)
    for line, _ in read_lines(path):
        record = json.loads(line)
        records[record["type"]].append(record)
    return records


def _pooled(sketches: Sequence[Sketch], length: int) -> Sketch:
    norms, *columns = zip(*sketches, strict=True)
    return array("f", [math.hypot(*norms), *map(sum, columns[:length])])


def _in_model_order(process: _Process) -> list[_Record]:
    """Return a process's parameters model by model, each with its full name."""
    parameters = list({each["id"]: each for each in process["parameter"]}.values())
    models = list(dict.fromkeys(each["model"] for each in parameters))
    parameters.sort(key=lambda each: (models.index(each["model"]), each["position"]))
    if len(set(models) - {""}) > 1:
        return [each | {"name": f"{each['model']}.{each['name']}"} for each in parameters]
    return parameters


def _parameters(ranks: Sequence[_Process]) -> list[list[_Record]]:
    """Return the parameters in groups that share a sketch. A rank that is a replica adds none."""
    held: list[list[_Record]] = []
    for own in map(_in_model_order, ranks):
        is_replica = any(
            [each["size"] for each in own] == [each["size"] for each in other]
            and all(are_close(a["weights"], b["weights"]) for a, b in zip(own, other, strict=True))
            for other in held
        )
        if not is_replica:
            held.append(own)
    every = [
        each | {"name": f"{each['name']} of rank {each['rank']}"} if each["rank"] else each
        for own in held
        for each in own
    ]
    count = math.ceil(len(every) / _MAX_PARAMETERS) or 1
    return [every[start : start + count] for start in range(0, len(every), count)]


def _data(records: Iterable[_Record]) -> Data:
    """Return what the first module that received any data received."""
    calls = []
    for record in records:
        with_rows = [event for event in record["events"] if "rows" in event]
        calls += [call for call in with_rows if call["module"] == with_rows[0]["module"]]
    hashes = [row for call in calls for row in call["rows"]]
    rows = sum(call["shape"][0] for call in calls)
    return Data(
        rows=rows,
        distinct_rows=rows - len(hashes) + len(set(hashes)),
        elements=sum(math.prod(call["shape"]) for call in calls),
        hashes=sorted(set(hashes))[:_MAX_HASHES],
        calls=len(calls),
    )


def _outputs(records: Sequence[_Record]) -> dict[str, Sketch]:
    """Key each output by its rank, its call counted from the last, its size and its position."""
    outputs = {}
    for record in records:
        for number, call in enumerate(reversed(record["events"])):
            seen: Counter[int] = Counter()
            for size, sketch in call.get("outputs", ()):
                seen[size] += 1
                outputs[f"{record['rank']}.{number}.{size}.{seen[size]}"] = array("f", sketch)
    return dict(outputs)


def _step(records: Sequence[_Record], groups: Sequence[list[_Record]], length: int) -> Step:
    """Merge one step of every rank."""
    events = {(r["rank"], e["parameter"]): e for r in records for e in r["events"] if "update" in e}
    tensors, updates, settings = _outputs(records), {}, defaultdict(list)
    stale = ""
    for number, group in enumerate(groups):
        own = list(filter(None, (events.get((each["rank"], each["id"])) for each in group)))
        if gradients := [event["gradient"] for event in own if event["gradient"]]:
            tensors[str(number)] = _pooled(gradients, length)
        if any(event["is_stale"] for event in own):
            stale = stale or str(number)
        if own:
            updates[str(number)] = _pooled([event["update"] for event in own], length)
            settings[json.dumps(own[0]["settings"])].append(str(number))
    losses = [[e["loss"] for e in record["events"] if "loss" in e] for record in records]
    first = records[0]["events"]
    return Step(
        data=_data(records),
        tensors=tensors,
        updates=updates,
        settings=[(json.loads(text), keys) for text, keys in settings.items()],
        loss=fmean(map(sum, losses)) if all(losses) else None,
        clips=[event["clip"] for event in first if "clip" in event][:_MAX_HASHES],
        stale=stale,
        draws=[e["draws"] for r in records for e in r["events"] if e.get("draws")][:_MAX_HASHES],
        disturbance=records[0]["disturbance"],
    )


def _epochs(ranks: Sequence[_Process]) -> list[Epoch]:
    epochs: list[Epoch] = []
    before: list[int] = []
    records = [p["epochs"][-1] if p["epochs"] else {"rows": [], "orders": []} for p in ranks]
    orders = records[0]["orders"]
    for number, parts in enumerate(zip(*(record["rows"] for record in records), strict=False)):
        rows = [row for part in parts for row in part]
        # A stream has no indices, and its order is 0.
        repeats = rows == before or (number > 0 and 0 != orders[number] == orders[number - 1])
        epochs.append(Epoch(len(rows), len(set(rows) - set(before)), repeats))
        before = rows
    return epochs


def _workers_draw_alike(processes: Iterable[_Process]) -> bool:
    workers = defaultdict(set)
    for record in (record for process in processes for record in process["worker"]):
        for state in record["states"]:
            workers[state].add(record["id"])
    return any(len(ids) > 1 for ids in workers.values())


def read(folder: Path) -> Recording:
    """Return what a pass recorded. It has no steps, and perhaps a problem, if it saw none."""
    processes = [_process(path) for path in sorted(folder.glob("*.jsonl"))]
    kind = "step" if any(process["step"] for process in processes) else "outputs"
    by_rank = {
        p[kind][0]["rank"]: p for p in sorted(processes, key=lambda p: len(p[kind])) if p[kind]
    }
    ranks = [by_rank[rank] for rank in sorted(by_rank)]
    faults = [p["fault"][0]["error"] for p in processes if p["fault"] and not p["compared"]]
    if faults or not ranks:
        return Recording(problem=f"its pass could not go on ({faults[0]})" if faults else "")
    last = ranks[0][kind][-1]
    if kind == "step" and len(ranks) < last["ranks"]:
        return Recording(problem=f"only {len(ranks)} of its {last['ranks']} ranks took a step here")
    groups = _parameters(ranks) if kind == "step" else []
    length = _NUMBERS // (len(groups) or 1)
    parameters = {
        str(number): Parameter(
            name=one_line(" to ".join(dict.fromkeys([group[0]["name"], group[-1]["name"]]))),
            size=sum(each["size"] for each in group),
            bits=min(each["bits"] for each in group),
            weights=_pooled([each["weights"] for each in group], length),
        )
        for number, group in enumerate(groups)
    }
    steps = zip(*(process[kind] for process in ranks), strict=False)
    epochs, lasts = _epochs(ranks), [process[kind][-1] for process in ranks]
    return Recording(
        steps=[_step(records, groups, length) for records in steps],
        parameters=parameters,
        unseen=[name for r in ranks[0]["compared"] for name in r.get("unseen", ())][:1],
        epochs=epochs,
        rows_read=sum(each["rows_read"] for each in lasts),
        epoch_rows=epochs[0].rows if epochs else sum(each["epoch_rows"] for each in lasts),
        bits=min(each["bits"] for each in lasts),
        seed=ranks[0][kind][0]["seed"],
        dropout=last["dropout"],
        ranks=len(ranks),
        is_sharded=any(each["is_sharded"] or each["rank"] for group in groups for each in group),
        stream_workers=last["stream_workers"],
        workers_draw_alike=_workers_draw_alike(processes),
        by_hand=last["by_hand"],
        has_scaler=last["has_scaler"],
        later=Later(**{k: v for each in ranks[0]["later"] for k, v in each["facts"].items()}),
    )
