"""Make a log readable in MLflow, whose viewer does not know carriage returns.

A progress bar redraws itself after a carriage return. The viewer would put all those drawings on
one line, and whatever the job printed next far to the right of them.
"""

import io
import re
from pathlib import Path
from typing import Any

from mltrace.record.files import replacing
from mltrace.record.secrets.redact import Redactor

# Blanks, or one drawing of a tqdm bar, that the next carriage return overwrites:
#     Epoch 0:  40%|####      | 20/50 [00:02<00:03, 9.80it/s]
# A drawing with the script's own values, such as "loss=0.86", does not match, and so is kept.
_OVERWRITTEN = re.compile(
    rb"\r(?:[^\r\n=]{0,100}\d(?:%\|[^\r\n|]{0,1000}\| *\d+/\d+|it)"
    rb" \[[^\r\n=\]]{0,100}\])? *(?=\r[^\r\n])"
)


def with_line_breaks(log: bytes) -> bytes:
    """Drop the progress bars that were overwritten, and turn carriage returns into line breaks."""
    if b"\r" not in log:
        return log
    log = re.sub(rb"\r\r+", b"\r", _OVERWRITTEN.sub(b"", log))
    # One regular expression for all three would be tried at every byte, which is much slower.
    return log.replace(b"\r\n", b"\n").replace(b"\n\r", b"\n").replace(b"\r", b"\n")


class _Writer(io.BufferedWriter):
    """A new file that takes a log `with_line_breaks`. A bar that spans two writes is kept."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "wb"))

    def write(self, data: Any, /) -> int:
        return super().write(with_line_breaks(data))


def publish_log(log: Path, artifact: Path, redactor: Redactor) -> None:
    """Copy a log, if it exists, to an artifact with its secrets masked."""
    if log.exists():
        with replacing(artifact) as scratch, log.open("rb") as source, _Writer(scratch) as target:
            redactor.copy(source, target)
