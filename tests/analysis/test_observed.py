"""From the observer's records to a job's figures."""

import json
import math
import random

import pytest

from mltrace.features.training import findings, ranks
from mltrace.features.training.phases import Speed
from mltrace.formats.observer import Identity, Process, Span
from mltrace.formats.observer_files import ProcessReader

PACE = 0.05


def process(steps=200, pace=PACE, pauses=(), wait_s=0.0, samples=8, forward_s=None, **identity):
    """A process with a span for each step. `pauses` gives (cause, seconds) lists by step."""
    made, time = Process(Identity(first_batch_time=1.0, **identity)), 1.0
    for step in range(1, steps + 1):
        causes = dict(dict(pauses).get(step, ()))
        time += pace + sum(causes.values())
        known = {cause: s if cause == "checkpoint" else 0.0 for cause, s in causes.items() if cause}
        made.spans.append(Span(step, time, 1, samples, wait_s, 0, known))
        if forward_s:
            made.forward_seconds[step] = forward_s
    return made


def loading(workers, load_s, step_s, steps, slow=None):
    """A stopped loop whose first step is so slow that each worker gets two batches ahead."""
    made = Process(Identity(first_batch_time=1.0, prefetched=2 * workers), was_cut=True)
    time, taken, ready = 1.0, [], []
    for n in range(steps):
        asked = taken[n - 2 * workers] if n >= 2 * workers else 1.0
        seconds = workers * (load_s if n in (slow or [n]) else 0.001)
        ready.append(max(asked, ready[n - workers] if n >= workers else 0) + seconds)
        taken.append(max(time, ready[n]))
        wait_s, time = taken[n] - time, taken[n] + (step_s if n else 5)
        made.spans.append(Span(n + 1, time, 1, 8, wait_s, 0, {}))
    return made


def figures(*processes):
    return ranks.combine(processes, 0.0).metrics


@pytest.mark.parametrize("workers", [1, 4, 14])
@pytest.mark.parametrize(("load_s", "step_s"), [(0.02, 0.005), (0.06, 0.04), (0.15, 0.065)])
def test_a_slow_loaders_head_start_is_left_out_wherever_the_job_stops(workers, load_s, step_s):
    for steps in range(120, 135):
        found = figures(loading(workers, load_s, step_s, steps))["step_time_s"]
        assert found == pytest.approx(load_s, rel=0.01)


def test_a_short_loop_that_waits_for_data_keeps_its_step_time():
    job = Process(Identity(first_batch_time=1.0, prefetched=4), was_cut=True)
    # The steps, the milliseconds and the wait of each span of a real run.
    spans = [(1, 50, 20), (1, 32, 12), (1, 40, 1), (1, 28, 8), (1, 17, 7), (3, 37, 7), (4, 79, 52)]
    spans += [(5, 111, 69), (5, 111, 45), (5, 116, 70), (5, 104, 66), (5, 113, 64)]
    step, time = 0, 1.0
    for steps, ms, wait_ms in spans:
        step, time = step + steps, time + ms / 1000
        job.spans.append(Span(step, time, steps, 2 * steps, wait_ms / 1000, 0, {}))
    assert figures(job)["step_time_s"] == pytest.approx(0.021, rel=0.05)


@pytest.mark.parametrize("slow", [range(90, 110), range(130, 150), range(70, 150)])
def test_data_that_gets_slow_late_does_not_make_the_earlier_steps_a_head_start(slow):
    job = loading(2, 0.15, PACE, 150, slow)
    mean_s = (job.spans[-1].time - job.spans[0].time) / 149
    assert figures(job)["step_time_s"] == pytest.approx(mean_s, rel=0.02)


@pytest.mark.parametrize("count", [1, 2, 3, 10, 60])
@pytest.mark.parametrize("cause", ["checkpoint", "evaluation"])
def test_pauses_are_left_out_however_many_there_are(count, cause):
    steps = range(180, 0, -180 // count)[:count]
    metrics = figures(process(pauses={step: [(cause, 0.6)] for step in steps}))
    assert metrics["step_time_s"] == pytest.approx(PACE)
    assert [metrics[f"paused/{cause}_s"], metrics["paused_s"]] == pytest.approx([0.6 * count] * 2)


def test_each_cause_gets_its_own_time_and_the_first_compilation_is_warm_up():
    pauses = {
        1: [("compilation", 9)],
        50: [("checkpoint", 0.5), ("evaluation", 2)],
        90: [("compilation", 3)],
        120: [(None, 1)],
    }
    metrics = figures(process(pauses=pauses))
    assert metrics["startup_s"] == 1
    assert metrics["warmup_s"] == pytest.approx(9 + PACE)
    assert metrics["paused/checkpoint_s"] == pytest.approx(0.5)
    assert metrics["paused/evaluation_s"] == pytest.approx(2)
    assert metrics["paused/compilation_s"] == pytest.approx(3)
    assert metrics["paused_s"] == pytest.approx(6.5, abs=0.06)


def test_what_happens_in_every_step_is_part_of_the_step():
    metrics = figures(process(pauses={step: [("evaluation", 0.01)] for step in range(201)}))
    assert metrics["step_time_s"] == pytest.approx(PACE + 0.01)
    assert "paused_s" not in metrics


def test_one_ranks_checkpoint_is_a_pause_for_the_ranks_that_wait():
    saves = {step: [("checkpoint", 0.6)] for step in (50, 100, 150)}
    waits = {step: [(None, 0.6)] for step in saves}
    metrics = figures(
        process(pauses=waits, rank=0, world_size=2), process(pauses=saves, rank=1, world_size=2)
    )
    assert metrics["rank/0/step_time_s"] == pytest.approx(PACE)
    assert metrics["paused/checkpoint_s"] == pytest.approx(1.8)


def test_the_gpus_clock_counts_where_the_host_runs_ahead():
    ahead = process(pace=0.9 * PACE)
    ahead.gpu_seconds = dict.fromkeys(range(2, 198), PACE)
    assert figures(ahead)["step_time_s"] == pytest.approx(PACE)


@pytest.mark.parametrize(
    ("identity", "samples", "expected"),
    [
        ({"world_size": 2}, [8, 8], 16),
        # Two ranks of this node, in a job of four nodes; and two that share each batch.
        ({"world_size": 8}, [8, 8], 64),
        ({"world_size": 2, "data_replicas": 1}, [8, 8], 8),
        ({"world_size": 2}, [8, None], None),
        ({"world_size": 2, "data_replicas": 0}, [8, 8], None),
    ],
)
def test_samples_are_counted_over_all_ranks(identity, samples, expected):
    processes = [process(samples=n, rank=rank, **identity) for rank, n in enumerate(samples)]
    assert ranks.combine(processes, 0.0).work.samples == expected


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"forward_s": 0.04}, "reach the backward pass is 40 ms"),
        ({"wait_s": 0.03}, "DataLoader is 30 ms"),
        ({"forward_s": 0.012}, None),
        # A stage of a pipeline.
        ({"forward_s": 0.04, "parameters": 3}, None),
    ],
)
def test_the_rank_that_holds_the_others_up(odd, words):
    usual = {"forward_s": 0.01, "world_size": 3}
    processes = [process(rank=n, **usual | (odd if n == 1 else {})) for n in range(3)]
    findings = ranks.combine(processes, 0.0).tags
    if words:
        assert findings["mltrace.finding.straggler"].startswith("Rank 1 holds the others up")
        assert words in findings["mltrace.finding.straggler"]
    else:
        assert findings == {}


def test_batches_from_a_cache_give_no_count_of_samples():
    cached = process()
    cached.spans[:] = [s._replace(batches=4 * (s.step <= 100), samples=32) for s in cached.spans]
    assert ranks.combine([cached], 0.0).work.samples is None


def test_separate_trainings_give_a_figure_only_if_they_agree():
    assert figures(process(), process(100))["step_time_s"] == pytest.approx(PACE)
    different = ranks.combine([process(), process(pace=2 * PACE)], 0.0)
    assert different.metrics == {}
    assert "2 separate processes" in different.notes[0]


def test_unclear_steps_give_no_figure():
    uneven = process()
    uneven.spans[-1] = uneven.spans[-1]._replace(unclear_steps=60)
    observed = ranks.combine([uneven], 0.0)
    assert observed.metrics == {}
    assert "different rates" in observed.notes[0]


def test_pauses_that_recur_have_a_step_time_of_their_own():
    rollouts = {step: [("evaluation", 0.4)] for step in range(9, 121, 8)}
    metrics = figures(process(120, pauses=rollouts | {60: [("compilation", 5)]}))
    assert metrics["step_time_s"] == pytest.approx(PACE)
    assert metrics["step_time_with_pauses_s"] == pytest.approx(PACE + 0.4 / 8)
    once = figures(process(pauses={100: [("checkpoint", 9)]}))
    assert once["step_time_with_pauses_s"] == pytest.approx(PACE)


def test_a_wait_for_data_counts_even_if_it_happens_once():
    waiting = process(pauses={100: [(None, 2)]})
    assert figures(waiting)["step_time_s"] == pytest.approx(PACE)
    waiting.spans[99] = waiting.spans[99]._replace(wait_s=2)
    assert figures(waiting)["step_time_s"] == pytest.approx(PACE + 2 / 199)


@pytest.mark.parametrize("longest_first", [True, False])
def test_a_pass_that_is_sorted_by_length_is_timed_whole(longest_first):
    generator = random.Random(0)
    extras = sorted((generator.expovariate(10) for _ in range(200)), reverse=longest_first)
    metrics = figures(process(pace=0.01, pauses={n + 1: [(None, s)] for n, s in enumerate(extras)}))
    assert metrics["step_time_s"] == pytest.approx(0.01 + sum(extras) / 200, rel=0.03)


def test_batches_that_were_ready_at_the_start_are_warm_up():
    starved = process(60, pace=0.01, pauses={step: [(None, 0.04)] for step in range(11, 61)})
    starved.spans[10:] = [span._replace(wait_s=0.04) for span in starved.spans[10:]]
    assert figures(starved)["step_time_s"] == pytest.approx(0.05)


def test_slower_steps_with_larger_inputs_are_no_warm_up():
    sizes = [100 if step < 60 else 10 for step in range(201)]
    made = process(
        pace=0.0, pauses={step: [(None, size / 1000)] for step, size in enumerate(sizes)}
    )
    made.spans[:] = [s._replace(models={"0": {"elements": sizes[s.step]}}) for s in made.spans]
    assert figures(made)["step_time_s"] == pytest.approx(sum(sizes[2:]) / 199_000)


def test_the_time_of_stopping_is_not_counted():
    stopped = process(pauses={n: [(None, 0.1)] for n in range(101, 201)}).cut(math.inf, 100)
    observed = ranks.combine([stopped], 0.0)
    assert observed.metrics["steps"] == 100
    assert observed.metrics["step_time_s"] == pytest.approx(PACE)


def test_uncertainty_falls_as_a_noisy_job_goes_on():
    generator = random.Random(1)
    noise = {step: [(None, generator.uniform(0, 0.02))] for step in range(3000)}
    short, long = (ranks.combine([process(n, pauses=noise)], 0.0) for n in (60, 3000))
    assert short.uncertainty > 0.01 > long.uncertainty
    assert long.metrics["step_time_s"] == pytest.approx(PACE + 0.01, rel=0.01)


def test_records_are_read_as_they_grow_and_damaged_lines_are_skipped(tmp_path):
    first, second = (json.dumps({"type": "span", **s._asdict()}) for s in process(2).spans)
    path, reader = tmp_path / "host-1.jsonl", ProcessReader(tmp_path)
    damage = '{"type": "sp\n[]\n{"type": "span", "step": 5}\n{"type": "from a later version"}\n'
    path.write_text(f"{first}\n{damage}{second[:20]}")
    assert reader.read()[0].steps == 1
    path.write_text(f"{first}\n{damage}{second}\n")
    assert [span.step for span in reader.read()[0].spans] == [1, 2]


def test_the_findings_on_padding_and_on_garbage_collection():
    found = findings.of(Speed({"padding_pct": 60, "garbage_collection_pct": 12}))
    assert "2.5 times the tokens" in found["mltrace.finding.padding"]
    assert "12%" in found["mltrace.finding.garbage_collection"]
    assert findings.of(Speed({"padding_pct": 5, "garbage_collection_pct": 1})) == {}
