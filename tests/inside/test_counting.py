"""Steps are counted right, whatever the loop's optimizers look like."""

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


def test_only_its_shape_shows_that_a_streams_last_batch_is_short():
    rows, sequences = BatchSizes(is_stream=True), BatchSizes(is_stream=True)
    for sizes in (rows, sequences):
        sizes.drawn.extend([8, 8])
    assert [rows.take((8, 3)), rows.take((5, 3))] == [8, 5]
    assert [sequences.take((35, 8)), sequences.take((5, 8))] == [8, 8]
