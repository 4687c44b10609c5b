"""Steps and samples are counted right, whatever the loop's optimizers and batches look like."""

import numpy as np
import pytest

from mltrace.inside.batches import BatchSizes
from mltrace.inside.steps import StepCounter


def count(events):
    """A lower-case b is a batch, + creates the optimizer after it, and a capital is its step."""
    counter = StepCounter()
    for event, following in zip(events, [*events[1:], ""], strict=True):
        if event == "b":
            counter.batches += 1
        elif event == "+":
            counter.optimizer_created(ord(following))
        else:
            counter.begins_step(ord(event))
    return counter


@pytest.mark.parametrize(
    "step", ["A", "bA", "bbbbA", "DG", "bDG", "bDbG", "ABCDEFG", "bDDG", "bDDDDDG", "+A"]
)
def test_a_training_step_counts_once(step):
    counter = count(step * 100)
    assert (counter.steps, counter.unclear_steps) == (100, 0)


def test_a_generator_that_steps_on_every_fifth_batch():
    counter = count("bDbDbDbDbDG" * 20)
    assert (counter.steps, counter.unclear_steps) == (100, 0)


def test_two_optimizers_on_batches_that_were_fetched_ahead():
    assert count(("b" * 10 + "AB" * 10) * 10).steps == 100
    assert count("b" + "AB" * 100).steps == 100


def test_a_second_phase_with_a_new_optimizer():
    assert count("A" * 50 + "+" + "B" * 50).steps == 100


@pytest.mark.parametrize("step", ["DDG", "DDDDDG"])
def test_uneven_optimizers_without_batches_are_unclear(step):
    counter = count(step * 100)
    assert counter.unclear_steps > counter.steps / 4


@pytest.mark.parametrize("inner_steps", [1, 5, 50])
def test_an_inner_loop_with_its_own_optimizer_is_unclear(inner_steps):
    counter = count(("b+" + "I" * inner_steps + "O") * 100)
    assert counter.unclear_steps > counter.steps / 2


def test_an_optimizer_that_joins_later_leaves_the_steps_clear():
    counter = count("bG" * 50 + "b+DG" + "bDG" * 49)
    assert counter.steps == 100
    assert counter.unclear_steps <= 1


def test_optimizers_that_take_turns_in_any_order():
    assert count("bAbAbBbBbCbC" + "bAbCbBbBbAbC" * 50).steps == pytest.approx(306, abs=2)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [([(6, 3), (6,)], 6), ([(35, 20), (35, 20)], None), ([(3, 32, 32)], None)],
)
def test_what_a_data_set_yields_need_not_be_a_batch(shapes, expected):
    assert BatchSizes(None, loader_batches=False).count([array(*s) for s in shapes]) == expected


def array(*shape):
    return np.zeros(shape)


@pytest.mark.parametrize(
    ("batch_size", "batches", "expected"),
    [
        (8, [array(8, 3), array(5, 3)], [8, 5]),
        (8, [{"x": array(8, 3), "more": {"y": array(8)}}], [8]),
        (8, [[array(35, 8), array(35, 8)], [array(35, 2), array(35, 2)]], [8, 2]),
        (8, [array(8, 8), array(3, 8)], [8, 3]),
        (2, [["a text", "another"]], [2]),
        # Samples that were packed into one row, and a batch of the script's own class.
        (8, [{"ids": array(1, 500)}, object()], [None, None]),
        (None, [(array(6, 3), array(6)), (array(4, 3), array(4))], [6, 4]),
        # Single samples: an image with its label, and a row of tokens.
        (None, [(array(3, 32, 32), array()), array(512)], [None, None]),
        (None, [(array(6, 3), array(7, 3))], [None]),
    ],
)
def test_the_samples_in_a_batch(batch_size, batches, expected):
    sizes = BatchSizes(batch_size)
    assert [sizes.count(batch) for batch in batches] == expected
