"""Find a divergence in the losses that a script sent to its own logger, such as TensorBoard."""

import math
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from mltrace.formats.logs import fields
from mltrace.formats.observer_files import read_scalars

# Loggers group their series in folders, and add the interval: losses/total_loss, train_loss_epoch.
_DECORATION = re.compile(r"^(loss(es)?|metrics?|charts?|stats?|scalars?)[/.](?=.*loss)|epoch|per_")


def _plain(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return _DECORATION.sub("", words).replace("losses", "loss")


@lru_cache(maxsize=1024)
def _is_training_loss(name: str) -> bool:
    return fields.names_loss(_plain(name)) and not fields.names_evaluation(_plain(name))


def _divergence_in(path: Path) -> str | None:
    lengths: Counter[str] = Counter()
    # For each series that now ends in values that are not finite: the first of them, and its step.
    not_finite: dict[str, tuple[float, int]] = {}
    for scalars in read_scalars(path):
        for name in filter(_is_training_loss, scalars.values):
            lengths[name] += 1
            if math.isfinite(scalars.values[name]):
                not_finite.pop(name, None)
            else:
                not_finite.setdefault(name, (scalars.values[name], scalars.step))
    # The longest whole loss decides, or else every loss. But an epoch's mean stays NaN after one
    # step that the job got over.
    names = [name for name, _ in lengths.most_common()]
    whole = [name for name in names if fields.names_whole_loss(_plain(name))]
    for name in whole[:1] or [n for n in names if "epoch" not in n.lower()] or names:
        if name in not_finite:
            return "the logged {} is {} from step {} on".format(name, *not_finite[name])
    return None


def divergence(observer: Path) -> str | None:
    """Return the evidence, if the last training loss that any process logged is not finite."""
    return next(filter(None, map(_divergence_in, sorted(observer.glob("*.jsonl")))), None)
