"""Lines that differ only in their digits share cached searches, but never names or values."""

import random
import re

import pytest

from mltrace.formats.logs import line_shapes
from tests.formats.reading import read, recorded
from tests.formats.test_any_input import LOGS, observed


@pytest.mark.parametrize(
    "line",
    [
        "step {n} | loss 2.5 | top{n} {n}.5",
        "[train] step={n} loss=2.5 top{n}={n}.5",
        "step: {n}  loss: 2.5  top{n}: {n}.5  tps: 6,120",
        "iteration {n}/ 9 | time per iteration: 3 | lm loss: 2.5 | top{n}: {n}.5 |",
        "{{'loss': 2.5, 'top{n}': {n}.5, 'step': {n}}}",
        "Epoch 0: 10%|#| {n}/9 [00:01<00:01, 2.00it/s, v_num=0, top{n}={n}.5]",
    ],
)
def test_names_that_differ_in_a_digit_are_different_series(line):
    series = read("".join(line.format(n=n) + "\n" for n in (1, 5)))[1]
    assert series["train/top1"] == [(1, 1.5)]
    assert series["train/top5"] == [(5, 5.5)]


@pytest.mark.parametrize("name", LOGS)
def test_searching_the_shape_gives_the_same_as_searching_the_line(name, monkeypatch):
    rng = random.Random(name)

    def with_other_digits(line):
        return re.sub(rb"(?<![\d\[;])\d", lambda _: b"%d" % rng.randrange(10), line)

    data = b"".join(line + with_other_digits(line) for line in recorded(name).splitlines(True))
    by_shape = observed([data])
    monkeypatch.setattr(line_shapes, "_MAX_CHARS", -1)
    assert observed([data]) == by_shape
