"""What serving clients write: results as JSON or JSON lines, and the benchmarks' closing table."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mltrace.formats.logs.observations import to_number
from mltrace.formats.logs.prefixes import Prefixes
from mltrace.formats.text import FormatError
from mltrace.record.catalogue import key_part

Record = dict[str, Any]

TABLE_TITLE = "Serving Benchmark Result"
JSON_START = re.compile(r'^[ \t]*[\[{][\[{\s]{0,200}"[^"\n]*"\s*:', re.MULTILINE)
# Text above the first record is a title, unless it is the start of a list or a damaged record.
_NO_TITLE = re.compile(r"[{}]|^\s*\[")
# What can stand between records, with the end of a code fence.
_SPACE = re.compile(r"[\s,`]*")
_TABLE_ROW = re.compile(r"([A-Z][\w \-]*?)(?: \((\S+)\))?: +(\S+)\s*$")
# The table's labels, by the names that the same figures have in the results file.
_TABLE_NAMES = {
    "successful_requests": "completed",
    "failed_requests": "failed",
    "benchmark_duration": "duration",
    "total_generated_tokens": "total_output_tokens",
    "input_token_throughput": "input_throughput",
    "output_token_throughput": "output_throughput",
}


def _in_usual_case(record: Record) -> Record:
    """A benchmark's names are known to be in lower case. A user's own stay as they are."""
    lower = {key.lower(): value for key, value in record.items()}
    return lower if is_summary(lower) and not is_summary(record) else record


def read_records(text: str) -> tuple[list[Record], bool]:
    """The objects of a document, a list or JSON lines; and whether a last one was cut short."""
    records: list[Record] = []
    decoder, at = json.JSONDecoder(), 0
    if (start := JSON_START.search(text)) and not _NO_TITLE.search(text, 0, start.start()):
        at = start.start()
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if records and "\n" not in text[at:].strip():
                return records, True
            raise FormatError(f"it is not valid JSON ({error})") from error
        values = value if isinstance(value, list) else [value]
        records += [_in_usual_case(record) for record in values if isinstance(record, dict)]
    return records, False


def numbers(record: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """The finite numbers at a record's top level. An unlimited request rate is a bare Infinity."""
    for key, value in record.items():
        if type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value):
            yield key_part(key), float(value)


def is_summary(record: Record) -> bool:
    """Of a whole benchmark, as opposed to one request."""
    return "request_throughput" in record or {"completed", "output_throughput"} <= record.keys()


def is_perf_dump(record: Record) -> bool:
    """sglang's diffusion server writes one for each request that asks."""
    return "total_duration_ms" in record and isinstance(record.get("steps"), list)


def read_benchmark_table(lines: Iterable[str]) -> Record:
    """The last `Serving Benchmark Result` that sglang's or vLLM's benchmark printed."""
    record: Record = {}
    inside = False
    prefixes = Prefixes()
    for line in lines:
        line = prefixes.strip(line).text if inside else line
        if TABLE_TITLE in line:
            record, inside = {}, True
        elif inside and set(line.strip()) == {"="}:
            inside = False
        elif inside and (row := _TABLE_ROW.match(line)) and (n := to_number(row[3])) is not None:
            name = re.sub(r"\W+", "_", row[1].lower())
            # What is in brackets is otherwise a unit, which the results file leaves out.
            suffix = f"_{row[2]}" if row[2] in ("ms", "retokenized") else ""
            record[_TABLE_NAMES.get(name, name) + suffix] = n
    return record
