"""List a job's graph breaks and recompilations, and what torch.compile left to eager mode."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from mltrace.analysis.part import Part
from mltrace.features.compiling import events as records
from mltrace.features.compiling.events import Event, Kind
from mltrace.finalize.collector import Collector
from mltrace.finalize.evidence import Evidence
from mltrace.record import tag_names
from mltrace.record.files import write_text
from mltrace.record.findings import Finding
from mltrace.record.run import NAMES
from mltrace.wording import ANY_FIGURE, listing, one_line

# A finding lists this many places. The artifact has them all, with torch's whole messages.
_MAX_LISTED, _MAX_REASON_LENGTH = 8, 140
_SKIP_WORDS = re.compile(r"^skipping cudagraphs? due to |\.? Found from *:.*")
_BREAK_RESULT = re.compile(r"L\['___stack\d+'\]|___stack\d+")
# torch's first line may only be "Unsupported method call". Its explanation then names the method.
_CULPRIT = re.compile(r"Explanation: Dynamo does not know how to trace [^`\n]*`([\w.]*\w)\.?`")
_HEADINGS = {
    Kind.BREAK: "Graph break",
    Kind.RECOMPILE: "Recompilation",
    Kind.SKIPPED: "Eager mode after a graph break",
    Kind.LIMIT: "Eager mode after too many recompilations",
    Kind.FAILED: "Eager mode after an error of the compiler",
    Kind.CUDA_GRAPHS: "Skipped CUDA graphs",
}
_Events = dict[Kind, list[Event]]


def _distinct(by_process: Sequence[list[Event]]) -> _Events:
    """Return the first event of each kind and place, and the recompilations of one process."""
    first: dict[object, Event] = {}
    for event in (event for events in by_process for event in events):
        first.setdefault((event.kind, event.place or event.text), event)
    found = {kind: [event for event in first.values() if event.kind is kind] for kind in _HEADINGS}
    # Ranks mostly repeat each other's.
    recompiles = ([e for e in events if e.kind is Kind.RECOMPILE] for events in by_process)
    found[Kind.RECOMPILE] = max(recompiles, key=len)
    return found


def _reason(event: Event) -> str:
    first_line = _SKIP_WORDS.sub("", event.text.strip().partition("\n")[0]).partition("  #")[0]
    reason = _BREAK_RESULT.sub("(a value from its graph break)", first_line).rstrip(". ")
    if culprit := _CULPRIT.search(event.text):
        reason += f" ({culprit[1]})"
    is_long = len(reason) > _MAX_REASON_LENGTH
    return f"{reason[:_MAX_REASON_LENGTH]} [...]" if is_long else reason or "torch gives no reason"


def _where(event: Event) -> str:
    return f"{event.function}() at {event.line}" if event.function else event.line


def _joined(items: Iterable[str]) -> str:
    """Join the items of a finding. The last may say how many more there are."""
    shown = list(items)
    if len(shown) > _MAX_LISTED:
        shown[_MAX_LISTED:] = [f"and {len(shown) - _MAX_LISTED} more in {NAMES.compiling}"]
    return "; ".join(shown)


def _with_reasons(events: Iterable[Event]) -> str:
    return _joined(f"{_where(e)}: {_reason(e)}".removeprefix(": ") for e in events)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _graph_breaks(found: _Events) -> Iterator[str]:
    if breaks := found[Kind.BREAK]:
        places = "one place" if len(breaks) == 1 else f"{len(breaks)} places"
        yield f"torch.compile breaks its graph in {places}: {_with_reasons(breaks)}."
        if skipped := found[Kind.SKIPPED]:
            functions = listing(f"{each.function}() from {each.line} on" for each in skipped)
            yield f"It falls back to eager for {functions}."
        yield "Move such code out of the compiled function, or write it with tensor operations."


def _recompiles(found: _Events) -> Iterator[str]:
    by_guard = defaultdict(list)
    for event in found[Kind.RECOMPILE]:
        by_guard[ANY_FIGURE.sub("", _reason(event))].append(event)
    if by_guard:
        groups = sorted(by_guard.values(), key=len, reverse=True)
        causes = (f"{_reason(g[0])} ({_times(len(g))}, {listing(map(_where, g))})" for g in groups)
        count = _times(len(found[Kind.RECOMPILE]))
        yield f"torch.compile recompiled {count}, as a guard failed: {_joined(causes)}."
    if limited := found[Kind.LIMIT]:
        yield (
            f"At the limit of recompilations, {listing(map(_where, limited))} fell back to eager "
            "for all inputs that had no graph yet."
        )
    if limited or any(len({e.place for e in group}) < len(group) for group in by_guard.values()):
        yield "Pad shapes that vary or compile with dynamic=True, and pass numbers as tensors."


def _failures(found: _Events) -> Iterator[str]:
    # A function can also be skipped with no break, as under a mode that Dynamo does not support.
    failed = found[Kind.FAILED] + ([] if found[Kind.BREAK] else found[Kind.SKIPPED])
    if failed:
        yield f"torch.compile gave up and fell back to eager: {_with_reasons(failed)}."
        yield f"Its whole messages are in {NAMES.compiling}."


def _cuda_graphs(found: _Events, skips: float) -> Iterator[str]:
    if found[Kind.CUDA_GRAPHS] or skips:
        reasons = _with_reasons(found[Kind.CUDA_GRAPHS]) or "torch gave no reason, as on a CPU"
        yield f"torch.compile was asked for CUDA graphs, but skipped some: {reasons}."
        yield "Their kernels are launched one by one, as in its default mode."


def _as_text(found: _Events) -> str:
    entries = (
        f"{_HEADINGS[kind]}: {_where(event) or 'no line is known'}\n{indent(event.text, '    ')}"
        for kind, events in found.items()
        for event in events
    )
    return "".join(f"{one_line(line)}\n" for line in "\n\n".join(entries).splitlines())


def _cache_state(metrics: dict[str, float]) -> dict[str, str]:
    if metrics.get("torch/compiler_cache_misses"):
        return {tag_names.COMPILER_CACHE: tag_names.COLD}
    is_warm = metrics.get("torch/compiler_cache_hits")
    return {tag_names.COMPILER_CACHE: tag_names.WARM} if is_warm else {}


def _collect(evidence: Evidence) -> Part:
    paths = sorted(evidence.run.observer.glob("*.jsonl"))
    by_process = [records.read(path, evidence.redactor) for path in paths]
    tags = _cache_state(evidence.result.metrics)
    if not any(by_process):
        return Part(tags=tags)
    found = _distinct(by_process)
    skips = evidence.result.metrics.get("torch/cuda_graph_skips", 0)
    findings = {
        "graph_breaks": (_graph_breaks(found), len(found[Kind.BREAK])),
        "recompiles": (_recompiles(found), len(found[Kind.RECOMPILE])),
        "compile_failed": (_failures(found), len(found[Kind.FAILED])),
        "cuda_graphs_skipped": (_cuda_graphs(found, skips), skips),
    }
    for name, (sentences, count) in findings.items():
        if text := " ".join(sentences):
            tags[tag_names.FINDING_PREFIX + name] = Finding(one_line(text), count=count or None)
    if any(found.values()):
        write_text(evidence.artifacts.compiling, _as_text(found))
    return Part({"torch/graph_breaks": len(found[Kind.BREAK])}, tags)


COLLECTORS = [Collector("reading what torch.compile did", _collect)]
