"""The reader for an sglang server's log: the batches of an LLM, or the stages of a diffusion model.

A server has no training steps. Instead, lines of the same kind are counted from 1: the values of
the third "Decode batch" line are logged at step 3.
"""

import re
from collections import Counter
from collections.abc import Iterator

from mltrace.formats.logs.fields import NUMBER, to_number
from mltrace.formats.logs.lines import Line
from mltrace.formats.logs.observations import Observation, Readings, first_values, readings
from mltrace.formats.logs.readers.base import Context, Reader
from mltrace.record.catalogue import key_part

PREFIX = "server/"
# Decode batch. #running-req: 4, token usage: 0.25, gen throughput (token/s): 812.25, #queue-req: 0
_BATCH = re.compile(r"(Decode|Prefill) batch(?: \[[^\]]{0,40}\])?[.,] ")
# One field of such a line:    token usage: 0.25
_FIELD = re.compile(rf"(?:^|, )([^,:]+): ({NUMBER})%?(?=,|\s*$)")
# The metric name of each field. Fields are found by name, because sglang's versions add and reorder
# them. A model with sliding-window attention has two KV cache pools, and prints `full token usage`
# and `swa token usage` in place of `token usage`. Only the first is recorded.
_NAMES = {
    "Decode": {
        "gen throughput (token/s)": "gen_throughput",
        "#running-req": "running_requests",
        "#queue-req": "queued_requests",
        "token usage": "token_usage",
        "full token usage": "token_usage",
        "accept len": "accept_length",
    },
    "Prefill": {
        "input throughput (token/s)": "input_throughput",
        "#new-token": "new_tokens",
        "#cached-token": "cached_tokens",
    },
}
# A data-parallel rank other than the first:    [2026-03-02 10:00:00 DP1 TP0]
_NONZERO_DP_RANK = re.compile(r" DP[1-9]\d*\b")
# [DenoisingStage] finished in 9.5000 seconds
# [DenoisingStage] average time per step: 0.1900 seconds
_STAGE = re.compile(
    rf"\[(?P<name>\w[\w.\-]{{0,120}})\] (?:finished in|(?P<per_step>average time per step:)) "
    rf"(?P<value>{NUMBER}) (?P<unit>seconds|ms)"
)
# sglang prints a stage's time with exactly four decimals:    9.5000 seconds
_SGLANG_SECONDS = re.compile(r"\d+\.\d{4} seconds")
_MAX_STAGES = 200


class ServerReader(Reader):
    MARKERS = ("#running-req", "] finished in", "time per step: ")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The number of lines of each kind: "Decode", "Prefill", or the metric key of a stage.
        self.lines: Counter[str] = Counter()

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.with_prefixes
        batch = _BATCH.search(text)
        if batch is None:
            yield from self._read_stage(text, line.time)
            return
        kind = batch[1]
        self.lines[kind] += 1
        if _NONZERO_DP_RANK.search(text, 0, batch.start()):
            self.add_note("Each server/ value is from one data-parallel rank, and is not a total.")
        names, values = _NAMES[kind], []
        for name, number in _FIELD.findall(text[batch.end() :]):
            value = to_number(number)
            if name in names and value is not None:
                values.append((PREFIX + names[name], value))
        yield from readings(first_values(values), self.lines[kind], line.time)

    def _read_stage(self, text: str, time: float | None) -> Iterator[Observation]:
        stage = _STAGE.search(text)
        value = to_number(stage["value"]) if stage else None
        if stage is None or value is None:
            return
        # Other programs also print "[name] finished in". So a name without "stage" in it, such as
        # `shape_denoising`, is accepted only if its time has sglang's format.
        if "stage" in stage["name"].lower() or _SGLANG_SECONDS.match(text, stage.start("value")):
            suffix = "_step_s" if stage["per_step"] else "_s"
            key = PREFIX + key_part(self.context.redact(stage["name"])) + suffix
            if key in self.lines or len(self.lines) < _MAX_STAGES:
                self.lines[key] += 1
                seconds = value / 1000 if stage["unit"] == "ms" else value
                yield Readings({key: seconds}, self.lines[key], time)
