"""What an sglang server logs of its work: batches of an LLM, or stages of a diffusion pipeline."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from mltrace.formats.logs.observations import NUMBER, Line, Observation, Reading, to_number
from mltrace.record.catalogue import key_part

PREFIX = "server/"
_BATCH = re.compile(r"(Decode|Prefill) batch(?: \[[^\]]{0,40}\])?[.,] ")
_FIELD = re.compile(rf"(?:^|, )([^,:]+): ({NUMBER})%?(?=,|\s*$)")
# Versions add and reorder fields. A model with sliding windows has a `full` and an `swa` pool.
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
_REPLICA = re.compile(r" DP[1-9]\d* ")
_STAGE = re.compile(
    rf"\[(\w[\w.\-]{{0,120}})\] (finished in|average time per step:) ({NUMBER}) (seconds|ms)"
)
_SGLANG_SECONDS = re.compile(r"\d+\.\d{4} seconds")
_MAX_STAGES = 200


def _find_stage(text: str) -> re.Match[str] | None:
    """A pipeline can give a stage any name, such as `shape_denoising`.

    Other programs also print "[name] finished in", so a name without the word "stage" counts only
    if its time is written exactly as sglang writes it.
    """
    match = _STAGE.search(text)
    if match and ("stage" in match[1].lower() or _SGLANG_SECONDS.match(text, match.start(3))):
        return match
    return None


class ServerReader:
    """A series' step is the number of its line among those of its kind, from 1."""

    MARKERS = ("#running-req", "] finished in", "time per step: ")

    def __init__(self, redact: Callable[[str], str]) -> None:
        self.notes: list[str] = []
        # By "Decode", "Prefill", or the series of a stage.
        self.lines: Counter[str] = Counter()
        self._redact = redact

    def read(self, line: Line) -> Iterator[Observation]:
        text = line.text
        if batch := _BATCH.search(text):
            kind, names = batch[1], _NAMES[batch[1]]
            self.lines[kind] += 1
            if not self.notes and _REPLICA.search(text, 0, batch.start()):
                self.notes.append("Each server/ value is of one data-parallel rank, not of all.")
            for name, number in _FIELD.findall(text[batch.end() :]):
                if name in names and (value := to_number(number)) is not None:
                    yield Reading(PREFIX + names[name], value, self.lines[kind], line.last_byte)
        elif (stage := _find_stage(text)) and (value := to_number(stage[3])) is not None:
            part = "" if stage[2] == "finished in" else "_step"
            key = f"{PREFIX}{key_part(self._redact(stage[1]))}{part}_s"
            if key in self.lines or len(self.lines) < _MAX_STAGES:
                self.lines[key] += 1
                seconds = value / 1000 if stage[4] == "ms" else value
                yield Reading(key, seconds, self.lines[key], line.last_byte)
