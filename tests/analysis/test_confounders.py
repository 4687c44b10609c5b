"""Arms that are not comparable have no winner, in any form of a comparison."""

import json
from dataclasses import replace

import pytest

from mltrace.comparison.compare import as_configured, compare
from mltrace.errors import UsageError
from mltrace.features.searches.repeats import unsettled
from mltrace.features.searches.trials import Trials
from mltrace.record import tag_names
from mltrace.record.model import Hints
from mltrace.report import forms, table
from mltrace.report.answer import answer
from mltrace.report.gate import regressions
from mltrace.tracking import view
from tests.helpers import made_run
from tests.recorded import STARTED, record_run
from tests.simulated import search_for, simulate

STEP, SPEED = "step_time_s", "samples_per_s"


def arm(name, seconds, params=None, metric=STEP, samples=None, source="the DataLoader"):
    runs = []
    for time in (seconds, seconds * 1.001, seconds * 0.999):
        counts = {"samples_per_step": samples, SPEED: samples / time} if samples else {}
        tags = {tag_names.SAMPLES_PER_STEP_FROM: source} if samples else {}
        runs.append(made_run(name, {metric: time} | counts, tags=tags, **params or {}))
    return runs


def swept(settings, chosen=None, **options):
    """Compare the faster arm "a" with "b". `settings` are like "bs=4|32 lr=1"."""
    items = [word.split("=", 1) for word in settings.split()]
    first, second = ({k: v.split("|")[end] for k, v in items} for end in (0, -1))
    return compare([arm("a", 1, first, **options) + arm("b", 2, second, **options)], 0.02, chosen)


def winner(comparison):
    return json.loads(forms.as_json(comparison))["winner"]


BATCHES = [
    *(f"args.{name}=4|32" for name in ("batch_size", "bsz", "B", "trainBatchSize", "mbs", "n")),
    "args.per_device_train_batch_size=4|32",
    "args.batch_size_per_worker=4|32",
    "args.gradient_accumulation_steps=1|8",
    *(f"args.{name}=4|32" for name in ("never_seen", "model.chunk", "inner_steps", "step_every")),
    "args.config=small.yaml|large.yaml",
    "env.GLOBAL_BATCH=4|32",
    "env.CUDA_VISIBLE_DEVICES=0|0,1",
    "nproc=1|2",
    "gpus=[0]|[0,1]",
    "vars.n=0|1 command=[python,t.py,--batch_size=${vars.n}]",
    "vars.workers=4|32 args.batch=4|32",
    "vars.n=4|32 command=[python,attn.py,${vars.n}]",
    "command=[python,t.py,--bs,4]|[python,t.py,--bs,32]",
    "command=[python,t.py]|[python,t.py,-b,32]",
    "vars.c=small|large command=[python,b.py,--bf16,${vars.c}.yaml]",
    "vars.model=0|1 command=[python,b.py,${vars.model}.yaml]",
    "args.zero_config=a.json|b.json",
    "command=[python,t.py,--amp,4]|[python,t.py,--amp,32]",
    *(f"args.{name}_batch_size=4|32" for name in ("eval", "per_device_eval", "test")),
    "command=[python,small.py]|[python,large.py]",
]
SIZES = [
    *(f"args.{name}=64|256" for name in ("seq_len", "block_size", "imgsz", "data.max_length")),
    "args.packing=0|1",
    "args.scale=0.5|1.0",
    "args.mode=pad|bfd",
    "vars.n=64|256 command=[python,t.py,--image-size,${vars.n}]",
]
LENGTHS = ["steps=10|20", "args.epochs=1|2", "args.max_iters=10|20", "until=10|20"]
SAME_WORK = [
    "",
    "compile=true|false bs=8",
    "args.precision=16|32",
    "args.attn_implementation=mine|yours",
    "args.dataloader_num_workers=8|2",
    "vars.n=a|b command=[python,t.py,--output,${vars.n}.json]",
    "vars.n=default|max-autotune command=[python,t.py,--compile,${vars.n}]",
    "args.never_seen=1|0",
    "args.never_seen=bf16|fp32",
    "args.padding=longest|max_length",
    "args.output_dir=a|b args.log_steps=5|10",
    "args.sleep=0.04|0.05",
    "env.OMP_NUM_THREADS=8|2",
    "gpus=[0]|[1]",
    "gpus=1|0",
    "vars.n=8|2 args.workers=8|2",
    "vars.n=8|2 command=[python,t.py,--bs,4,--workers,${vars.n}]",
    "vars.t=1|2 command=[sleep,${vars.t}]",
    "command=[python,t.py,--compile,--bs,4]|[python,t.py,--bs,4]",
]


@pytest.mark.parametrize("settings", BATCHES + SIZES + LENGTHS + SAME_WORK)
def test_a_metric_ranks_only_the_changes_that_it_allows_for(settings):
    assert winner(swept(settings, metric="wall_s")) == ("a" if settings in SAME_WORK else None)
    assert winner(swept(settings)) == (None if settings in BATCHES + SIZES else "a")
    assert winner(swept(settings, samples=8)) == (None if settings in SIZES else "a")
    assert winner(swept(settings, chosen=STEP)) == "a"


def test_nothing_ranks_batch_sizes_by_their_step_time():
    comparison = swept("args.batch_size=4|32")
    assert answer(comparison).startswith("No winner: args.batch_size may change the samples")
    assert "'samples_per_step=${args.batch_size}'" in answer(comparison)
    facts = json.loads(forms.as_json(comparison))
    assert [(each["verdict"], each["interval"]) for each in facts["arms"]] == [(None, None)] * 2
    assert [(c["kind"], c["arms"]) for c in facts["not_comparable"]] == [("work", ["b"])]
    assert view._bars_would_mislead(facts)
    assert not unsettled(comparison)
    (failure,) = regressions(comparison, 10)
    assert "their number is not known" in failure
    trials = Trials("args.batch_size", Hints())
    trials.ran = {4: comparison.arms[0].runs, 32: comparison.arms[1].runs}
    with pytest.raises(UsageError, match="cannot be ranked"):
        trials.scores()


def test_arms_of_the_same_batch_size_keep_their_verdicts():
    def sweep(pace):
        return [run for bs in (4, 32) for run in arm(f"bs={bs}", pace * bs, {"bs": bs})]

    paired = compare([sweep(1), sweep(0.5)], 0.02)
    assert [entry.verdict for entry in paired.entries] == [None, None, "better", "better"]
    assert not regressions(paired, 0.05)
    grid = compare([sweep(1) + arm("compiled", 2, {"bs": 4, "compile": "true"})], 0.02)
    assert ([entry.verdict for entry in grid.entries], grid.winner) == (
        [None, None, "better"],
        None,
    )


@pytest.mark.parametrize("source", tag_names.FROM_CONFIG[1:])
def test_a_given_count_must_follow_the_batch_size(source):
    stale = swept("args.batch=4|32", samples=32, source=source)
    assert winner(stale) is None
    assert "samples_per_step is the same in each arm" in answer(stale)
    assert winner(swept("args.batch=4|32 args.accum=8|1", samples=32, source=source)) == "a"
    runs = [arm(f"bs={n}", 20 + n, {"bs": n}, samples=n, source=source) for n in (4, 32)]
    assert winner(compare([runs[0] + runs[1]], 0.02)) == "bs=32"


def test_a_fixed_count_does_not_excuse_an_unknown_setting():
    assert winner(swept("args.n=4|32", samples=8, source=tag_names.SAMPLES_GIVEN)) is None


@pytest.mark.parametrize(("metric", "best"), [(STEP, "a"), ("wall_s", None)])
def test_the_evaluations_batch_does_not_matter_to_an_optimizers_step(metric, best):
    runs = [
        run for n, name in ((1, "a"), (2, "b")) for run in arm(name, n, {"args.eval_bs": n}, metric)
    ]
    for run in runs:
        run.tags[tag_names.STEP_TIME_FROM] = "optimizer"
    assert winner(compare([runs], 0.02)) == best


def test_an_arm_without_a_count_may_be_the_best():
    comparison = compare([arm("a", 2, samples=8) + arm("b", 1, samples=8) + arm("c", 1)], 0.02)
    assert answer(comparison).startswith("No winner: the samples in a step are not known in c.")


@pytest.mark.parametrize("chosen", [None, STEP])
def test_the_one_repeat_that_was_timed_does_not_stand_for_its_arm(chosen):
    fast = [made_run("fast", {"steps": 40} | times) for times in ({STEP: 3}, {}, {})]
    comparison = compare([arm("a", 2) + arm("b", 2.5) + fast], 0.02, chosen)
    assert winner(comparison) is None
    assert f"{STEP} is in only 1 of the 3 runs of fast" in answer(comparison)
    assert comparison.arms[2].metrics == {"steps": 40}
    assert table.cells(comparison)[1][2] == ["fast", "ok", "3 (1 measured)", *"----"]
    assert regressions(comparison, 10)
    assert answer(compare([fast], 0.02, chosen)).startswith("The repeats are not comparable")


def in_turn(names, mtime):
    """Return runs that start every 100 s and work from 10 s to 99 s. The last loads a file."""
    runs = []
    for n, name in enumerate(names):
        tags = {tag_names.WORK_SPAN: json.dumps({"start": 100 * n + 10, "end": 100 * n + 99})}
        run = made_run(name, {STEP: ord(name) ** 9 * (1 + n / 1000)}, tags=tags)
        runs.append(replace(run, created=100 * n))
    runs[-1].tags[tag_names.LOADED] = json.dumps({"out/last.pt": mtime})
    return runs


@pytest.mark.parametrize(
    ("mtime", "is_saved"), [(50, True), (99.5, True), (5, False), (100.5, False), (350, False)]
)
def test_a_file_counts_if_another_run_wrote_it_while_it_trained(mtime, is_saved):
    runs = in_turn("abab", mtime)
    comparison = compare([runs], 0.02, STEP)
    assert winner(comparison) == (None if is_saved else "a")
    words = f"No winner: {runs[3].id} (b) loaded out/last.pt, which {runs[0].id} (a) had saved."
    assert answer(comparison).startswith(words) == is_saved
    assert bool(regressions(comparison, 10)) == is_saved


def test_the_saver_may_be_left_out_or_a_repeat():
    saver, *others = in_turn("cabab", 50)
    assert winner(compare([[replace(saver, deleted=True), *others]], 0.02)) is None
    text = forms.as_text(compare([in_turn("aa", 50)], 0.02))
    assert "The repeats are not comparable" in text
    assert "args.output_dir" in text


def test_a_run_records_when_it_trained(tmp_path):
    span = json.loads(record_run(tmp_path, "a").result().tags[tag_names.WORK_SPAN])
    assert span == {"start": STARTED + 0.1, "end": STARTED + 10}


def test_a_study_whose_trials_resumed_from_each_other_has_no_best_one():
    words = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", f"compare.metric={STEP}"]
    runs = in_turn("ab", 50)
    with search_for("run", *words, "args.lr=1,2", "--", "true") as study:
        found, _ = simulate(study.steps(), lambda _: runs.pop(0))
    assert found.sentences[0].startswith("No best trial: ")


def counted(name, seconds, with_pauses=None, clock="optimizer", **counts):
    """An arm whose steps have the counts, as in `tokens=196`. Its name is the value of a mode."""
    runs = []
    for factor in (1, 1.001, 0.999):
        times = {"per_s": seconds * factor, "with_pauses_per_s": (with_pauses or seconds) * factor}
        metrics = dict(zip((STEP, "step_time_with_pauses_s"), times.values(), strict=True))
        for unit, count in counts.items():
            metrics |= {f"{unit}_{end}": count / time for end, time in times.items()}
            metrics[f"{unit}_per_step"] = count
        tags = {tag_names.STEP_TIME_FROM: clock}
        runs.append(made_run(name, metrics, tags=tags, **{"args.mode": name}))
    return runs


def test_packing_wins_by_its_tokens():
    arms = counted("pad", 1, samples=8, tokens=196) + counted("bfd", 2, samples=8, tokens=1019)
    comparison = compare([arms], 0.02)
    assert (comparison.metric, winner(comparison)) == ("tokens_per_s", "bfd")


def test_samples_are_compared_if_only_some_arms_have_tokens():
    arms = counted("old", 1, samples=8) + counted("new", 2, samples=8, tokens=64)
    assert compare([arms], 0.02).metric == SPEED


@pytest.mark.parametrize(("with_pauses", "expected"), [(1.3, "old"), (3, "new")])
def test_long_pauses_are_shown_and_ranked(with_pauses, expected):
    arms = counted("old", 1, with_pauses, samples=8) + counted("new", 1.2, samples=8)
    comparison = compare([arms], 0.02)
    assert winner(comparison) == expected
    assert ("with pauses s" in table.cells(comparison)[0]) == (expected == "new")


def test_steps_of_different_kinds_are_not_compared_by_their_time():
    arms = counted("old", 1, clock="forward") + counted("new", 2, clock="batch")
    assert winner(compare([arms], 0.02)) is None


def test_a_printed_figure_is_compared_in_the_direction_given():
    runs = [
        made_run(name, {"train/score": n + 0.01 * k})
        for n, name in enumerate("ab", 1)
        for k in range(3)
    ]
    assert winner(as_configured(runs, Hints(metric="score", better="higher"))) == "b"
    assert winner(as_configured(runs, Hints(metric="score", better="lower"))) == "a"
