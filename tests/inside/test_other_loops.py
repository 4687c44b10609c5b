"""The observer finds the steps of a loop without an optimizer, and counts what they do."""

from itertools import pairwise
from pathlib import Path

import pytest

from mltrace.features.training import work
from tests.helpers import OFFLINE, PYTHON
from tests.inside.test_in_torch import SITE, STEPS, run_scenarios

# What a step is, and its samples and tokens.
EXPECTED = {
    "by_hand_after_an_evaluation": ("backward", 8, None),
    "attack": ("batch", 8, None),
    "inference_after_statistics": ("batch", 8, None),
    "inference_between_one_offs": ("forward", 8, None),
    "denoising": ("forward", 8, None),
    "in_another_thread": ("forward", 8, None),
    "generate": ("function", 2, 2 + 5),
    "beams": ("function", 2, 2 * 4),
    "encoder_and_decoder": ("backward", 2, 6 + 5),
    "decoding_without_a_cache": ("forward", None, 2),
    "packed_with_the_end_as_padding": ("backward", 1, 8),
    "refilled_buffer": ("backward", 2, 8),
    "recurrent_cell": ("backward", None, None),
    "two_views": ("backward", None, None),
    "encoder_and_given_decoder": ("backward", 2, 6 + 5),
    "hidden_padding": ("backward", 2, None),
    "mask_of_the_padding": ("backward", 2, 7),
    "mask_of_the_other_sense": ("backward", 2, 7),
    "causal_mask": ("backward", 3, 9),
    "frozen_teacher": ("backward", 2, 6),
    "decoding_with_a_cropped_context": ("forward", None, 2),
    "transform_outside_a_loader": ("forward", 8, None),
    "training_outside_torch": ("batch", 8, None),
    "repeated_closure": ("optimizer", None, None),
    "adversarial_training": ("optimizer", None, None),
    "forward_called_directly": ("forward", None, None),
    "collecting": ("forward", 8, None),
}


@pytest.mark.e2e
def test_the_steps_and_their_work(tmp_path):
    variables = {"PYTHONPATH": str(SITE), "MLTRACE_OBSERVER_DIR": str(tmp_path)}
    script, names = Path(__file__).with_name("other_loops.py"), [*EXPECTED, "in_several_threads"]
    ran = run_scenarios(tmp_path, names, script, **variables)
    processes, found = {name: scenario.process for name, scenario in ran.items()}, {}
    for name in EXPECTED:
        process = processes[name]
        assert (process.steps, process.faults) == (STEPS, {}), name
        # The first steps are warm-up.
        spans = [(b, b.step - a.step) for a, b in pairwise(process.spans[1:]) if not b.pauses]
        counted = work.count(process, spans)
        found[name] = process.identity.step_kind, counted.samples, counted.tokens
    assert found == {name: pytest.approx(values) for name, values in EXPECTED.items()}
    assert processes["generate"].identity.step_name == "GPT2LMHeadModel.generate"
    assert all(span.work["gc_s"] > 0 for span in processes["collecting"].spans[1:])
    assert any(span.work.get("handovers") for span in processes["in_several_threads"].spans[2:])


LIBRARY = """
    import functools, time
    def function(): time.sleep(0.02)
    class Trainer:
        def method(self): time.sleep(0.02)
        @staticmethod
        def static(): time.sleep(0.02)
"""
WITHOUT_TORCH = """
    import functools, itertools, time
    from library import Trainer, function
    def update(seconds): time.sleep(seconds)
    update = functools.partial(update, 0.02)
    assert update.args == (0.02,)
    def main():
        while True:
            update(), function(), Trainer().method(), Trainer().static()
    main()
"""


@pytest.mark.parametrize(
    "name",
    [
        "update",
        "job.update",
        "library.function",
        "library:Trainer.method",
        "library.Trainer.static",
    ],
)
def test_any_function_can_end_a_step(ws, name):
    ws.write("library.py", LIBRARY)
    keys = [f"step_on={name}", "until=8", "vars.rows=4", "tokens_per_step='${vars.rows}*3'"]
    ws.mltrace("run", OFFLINE, *keys, "--", PYTHON, ws.write("job.py", WITHOUT_TORCH))
    result = ws.run.result()
    assert (result.outcome, result.tags["mltrace.step_time_from"]) == ("ok", "function")
    assert (result.metrics["steps"], result.metrics["tokens_per_step"]) == (8, 12)
    assert result.metrics["step_time_s"] >= 0.08


EVALUATES_FIRST = """
    import itertools, time, torch
    model = torch.nn.Linear(4, 1)
    with torch.no_grad():
        for _ in range(60): model(torch.ones(2, 4)), time.sleep(0.02)
    for _ in itertools.count():
        model(torch.ones(8, 4)).sum().backward(), time.sleep(0.03)
"""


def test_until_and_the_trace_wait_for_the_training_after_an_evaluation(ws):
    printed = ws.run_python(EVALUATES_FIRST, "until=45", "profiler=timeline").stdout
    result = ws.run.result()
    assert (result.outcome, result.tags["mltrace.step_time_from"]) == ("ok", "backward")
    assert (result.metrics["steps"], result.metrics["samples_per_step"]) == (45, 8)
    assert result.metrics["step/backward_s"] > 0
    assert "A step is one backward pass" in printed


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["step_on=a b"], "name of a Python function"),
        (["step_on=batch", "observe=false"], "needs the observer"),
        (["tokens_per_step=8x4"], "a product such as '8*4'"),
        (["samples_per_step='-2*-4'"], "above 0"),
        (["compare.better=up", "compare.metric=score"], "higher"),
        (["compare.metric=score"], "compare.better=higher"),
    ],
)
def test_bad_settings_are_refused(command, keys, words):
    assert words in command("run", OFFLINE, *keys, "--", "true", status=2)
