"""The figures of stages, the search and the capacity, from records whose right values are known."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from mltrace.comparison.compare import compare
from mltrace.features.serving.load import capacity
from mltrace.features.serving.load.capacity import LoadTest
from mltrace.features.serving.load.files import LoadFiles
from mltrace.features.serving.load.generators import Aiperf
from mltrace.features.serving.load.prometheus import read_server_metrics
from mltrace.features.serving.load.search import next_load
from mltrace.features.serving.load.stage import Stage, Targets, measure, server_figures
from mltrace.finalize.steps import finalize
from mltrace.record.catalogue import GPU_FIELDS
from mltrace.record.journal import Ended, Started, StopReason, append_events
from mltrace.record.model import Header, Hints
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir
from mltrace.record.samples import SampleFile
from mltrace.record.secrets.redact import Redactor
from mltrace.report import forms, page
from tests.helpers import FIXTURES
from tests.recorded import STARTED

TARGETS = Targets({"ttft_ms": 500}, 99, 1)
WINDOW = Stage(1, "concurrency", 4, 10, 20)


def request(start, ttft_ms=100, latency_ms=1000):
    return {"start": start, "ttft_ms": ttft_ms, "latency_ms": latency_ms, "output_tokens": 10}


def test_batches_that_straddle_the_window_count_in_part():
    batches = [request(start, 0, 3000) for start in range(0, 24, 3) for _ in range(6)]
    figures = measure(WINDOW, batches, TARGETS).figures
    assert (figures["requests_per_s"], figures["tokens_per_s"]) == pytest.approx((2, 20))


def test_a_growing_queue_does_not_inflate_the_throughput():
    # Ten arrive a second, and two are served.
    arrivals = [request(n / 10, 400 * n, 400 * n + 500) for n in range(200)]
    stage = measure(WINDOW, arrivals, TARGETS)
    assert stage.figures["requests_per_s"] == pytest.approx(2)
    assert stage.figures["goodput_per_s"] == 0
    # The requests that were answered only while the stage drained are in the tail.
    assert stage.misses == ["the p99 time to first token is 79,200.0 ms"]


def test_failed_requests_count_against_the_target_and_never_as_fast():
    refused = [{"start": 11 + n / 100, "error": "HTTP 429: busy"} for n in range(30)]
    stage = measure(WINDOW, [request(10 + n) for n in range(10)] + refused, TARGETS)
    assert (stage.figures["median_latency_ms"], stage.figures["requests_per_s"]) == (1000, 1)
    assert stage.misses == ["75% of the requests failed"]
    assert stage.commonest_error == "HTTP 429: busy"


@pytest.mark.parametrize(("slow", "is_met"), [(2, True), (3, False)])
def test_the_percentile_allows_exactly_its_share_of_slow_requests(slow, is_met):
    requests = [request(10 + n / 20, 900 if n < slow else 100) for n in range(200)]
    assert (not measure(WINDOW, [request(9, 5000), *requests], TARGETS).misses) == is_met


def test_a_target_that_cannot_be_measured_is_not_met():
    stage = measure(WINDOW, [request(11)], Targets({"itl_ms": 50}, 99, 1))
    assert "inter-token latency could not be measured" in stage.misses[0]
    assert "goodput_per_s" not in stage.figures
    assert measure(WINDOW, [request(5, 100, 60_000)], TARGETS).misses


@pytest.mark.parametrize(("unknown", "is_met"), [(1, True), (2, False)])
def test_a_latency_that_is_not_known_counts_as_too_slow(unknown, is_met):
    requests = [request(11) | {"itl_ms": None if n < unknown else 5} for n in range(100)]
    stage = measure(WINDOW, requests, Targets({"itl_ms": 50}, 99, 1))
    assert (not stage.misses, "tail_itl_ms" in stage.figures) == (is_met, is_met)
    assert stage.figures["goodput_per_s"] == pytest.approx((100 - unknown) / 10)


@pytest.mark.parametrize("kind", ["concurrency", "rate"])
@pytest.mark.parametrize("limit", [0, 1, 3, 24, 100, 777, 1000, 5000])
def test_the_search_ends_close_below_the_limit(kind, limit):
    settings, done = SimpleNamespace(loads=[], kind=kind, max_load=1000), []
    while (load := next_load(settings, done)) is not None:
        done.append(Stage(0, kind, load, 0, 0, misses=["slow"] * (load > limit)))
        assert len(done) <= 16
    found = max((stage.load for stage in done if not stage.misses), default=0)
    assert min(limit, 1000) / 1.04 <= found <= min(limit, 1000)


def test_the_servers_metrics_are_read_across_engines_and_ranks():
    vllm = """# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a b"} 3.0
vllm:num_requests_waiting{engine="1",model_name="a b"} 4.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 7.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} 0.75
# TYPE vllm:num_preemptions_total counter
vllm:num_preemptions_total{engine="0"} 2.0
"""
    assert read_server_metrics(vllm) == {"queued": 7, "kv_usage_pct": 75, "preemptions": 2}
    sglang = "".join(f'sglang:num_running_reqs{{tp_rank="{rank}"}} 8.0\n' for rank in (0, 1))
    assert read_server_metrics(sglang) == {"running": 8}
    assert read_server_metrics("<html>Not found</html>") == {}


@pytest.mark.parametrize("reporting_ranks", [(0, 2, 4, 6), range(8)])
def test_each_engine_of_dp_attention_counts_once(reporting_ranks):
    page = ""
    for rank in reporting_ranks:
        labels = f'{{dp_rank="{rank // 2}",moe_ep_rank="{rank}",pp_rank="0",tp_rank="{rank}"}}'
        page += f"sglang:num_running_reqs{labels} 20\nsglang:token_usage{labels} {rank // 2 / 4}\n"
    assert read_server_metrics(page) == {"running": 80, "kv_usage_pct": 75}


def test_requests_with_priorities_count_once():
    page = """sglang:num_queue_reqs{priority="",tp_rank="0"} 10
sglang:num_queue_reqs{priority="0",tp_rank="0"} 7
sglang:num_queue_reqs{priority="5",tp_rank="0"} 3
sglang:prompt_tokens_total{priority=""} 1
sglang:prompt_tokens_total{priority="0"} 700
sglang:prompt_tokens_total{priority="5"} 300
"""
    assert read_server_metrics(page) == {"queued": 10, "cache_queries": 1001}


def test_counters_are_differences_over_the_window():
    readings = [
        {"time": 5, "queued": 50, "cache_hits": 0, "cache_queries": 0},
        {"time": 11, "queued": 2, "cache_hits": 100, "cache_queries": 100},
        {"time": 19, "queued": 4, "cache_hits": 150, "cache_queries": 300, "preemptions": 3},
    ]
    expected = {"mean_queued": 3, "peak_queued": 4, "cache_hit_pct": 25, "preemptions": 3}
    assert server_figures(WINDOW, readings) == expected


def test_aiperfs_records_are_read_whatever_its_exit_status(tmp_path):
    lines = (FIXTURES / "aiperf_profile_export.jsonl").read_text().splitlines(keepends=True)
    export, aiperf = (
        tmp_path / "profile_export.jsonl",
        Aiperf(SimpleNamespace(model="m", tokenizer=None, body={})),
    )
    assert aiperf.read(tmp_path, 0) is None
    export.write_text("".join(lines))
    first, _, refused = aiperf.read(tmp_path, 0).requests
    assert (first["latency_ms"], first["output_tokens"]) == (209.051759, 17)
    assert (first["ttft_ms"], first["itl_ms"]) == pytest.approx((49.7338, 9.95737))
    assert refused["error"] == "HTTP 429: too many requests"
    assert "latency_ms" not in refused
    # It crashed, so its records may be incomplete.
    assert aiperf.read(tmp_path, 1) is None
    export.write_text(lines[-1])
    assert aiperf.read(tmp_path, 1).requests == [refused]


def test_aiperfs_answers_are_judged_by_their_streams(tmp_path, monkeypatch):
    def raw(line, reason):
        end = {"choices": [{"finish_reason": reason}], "usage": {"completion_tokens": 4}}
        events = [{"choices": [{"text": text}]} for text in (" a b c", " d")] + [end]
        responses = [
            {"perf_ns": (90 + 30 * n) * 10**6, "packets": [{"name": "data", "value": text}]}
            for n, text in enumerate(map(json.dumps, events))
        ]
        return json.dumps(json.loads(line) | {"start_perf_ns": 0, "responses": responses})

    key = "Qx7Lm2Vb9Rt4Kp8Wd3Hs6Yn1Zc5Fg0Ja"
    monkeypatch.setenv("SERVER_API_KEY", key)
    export = (FIXTURES / "aiperf_profile_export.jsonl").read_text()
    export = export.replace("too many requests", "no " * 92 + key)
    (tmp_path / "profile_export.jsonl").write_text(export)
    raw_lines = map(raw, export.splitlines(), ("length", "abort"))
    (tmp_path / "profile_export_raw.jsonl").write_text("\n".join(raw_lines))
    aiperf = Aiperf(SimpleNamespace(model="m", tokenizer=None, body={}))
    good, aborted, refused = aiperf.read(tmp_path, 0).requests
    assert (good["ttft_ms"], good["itl_ms"]) == pytest.approx((90, 30))
    assert "'abort'" in aborted["error"]
    assert "latency_ms" not in aborted
    assert refused["error"].endswith("no ***")


@pytest.mark.parametrize(
    ("figures", "name", "words"),
    [
        (
            {"peak_kv_usage_pct": 99, "preemptions": 4},
            "capacity_limit",
            "The KV cache is the limit",
        ),
        ({"mean_queued": 9, "peak_running": 4}, "capacity_limit", "at most 4 requests run"),
        ({"mean_queued": 0, "peak_running": 4}, "capacity_limit", "computing is the limit"),
        ({}, "capacity_limit", "the cause is not known"),
        ({"client_cpu_pct": 98}, "slow_client", "98% of a core"),
        ({"client_lag_ms": 40}, "slow_client", "40 ms late"),
        ({}, "few_requests", "needs 100 answered requests, but concurrency 4 has 1"),
    ],
)
def test_findings(figures, name, words):
    stage = measure(Stage(1, "concurrency", 4, 10, 20, figures), [request(11, 900)], TARGETS)
    test = LoadTest(TARGETS, [stage])
    assert words in capacity.findings(test, 10)[name]
    assert capacity.metrics(test) == {}


def record(folder, name, stages, busy_gpus=1, assigned=True, processes=0, stopped=None, **params):
    """Write and finalize a run on two GPUs. Each stage is its rate and its time to first token."""
    run, hints = RunDir(folder / name), Hints(gpus_assigned=assigned)
    header = Header(
        name, "serve", name, STARTED, "e", None, params={"n": name} | params, hints=hints
    )
    run.create(header, Redactor([])).release()
    run.log.touch()
    files = LoadFiles(run.out)
    for number, (rate, ttft_ms) in enumerate(stages, 1):
        files.folder(number).mkdir(parents=True)
        begin = STARTED + 20 * number
        stage = Stage(number, "concurrency", number, begin, begin + 10)
        files.stage(number).write_text(json.dumps(vars(stage)))
        requests = (request(begin + n / rate, ttft_ms) for n in range(-2 * rate, 10 * rate))
        files.requests(number).write_text("".join(json.dumps(one) + "\n" for one in requests))
    files.settings.write_text(json.dumps({"targets": vars(TARGETS), "output_tokens": 10}))
    with closing(SampleFile(run.gpu_samples, GPU_FIELDS)) as samples:
        for tick in range(800):
            for gpu in range(2):
                works = gpu < busy_gpus and tick % 200 <= 100
                fields = {"util_pct": 80 * works, "power_w": 300 if works else 70}
                samples.write(
                    [(STARTED + tick / 10, f"gpu{gpu}", fields | {"processes": processes})]
                )
    append_events(run.journal, [Started(STARTED), Ended(STARTED + 80, 0, stopped)])
    finalize(run)
    return Run.of(run, run.result())


def test_a_sweep_names_the_winner_in_total_and_for_each_gpu(tmp_path):
    one = record(tmp_path, "one", [(10, 100), (20, 200), (25, 900)])
    two = record(tmp_path, "two", [(30, 100), (28, 200)], busy_gpus=2)
    assert one.metrics["capacity/requests_per_s"] == pytest.approx(20, rel=1e-3)
    assert one.metrics["capacity/joules_per_token"] == pytest.approx(300 / 200, rel=1e-3)
    assert two.metrics["capacity/joules_per_token"] == pytest.approx(600 / 300, rel=1e-3)
    assert two.metrics["capacity/concurrency"] == 1
    assert "lower_bound" in two.findings.keys() - one.findings.keys()
    assert not [key for key in one.metrics if key.startswith("by_stage/")]
    comparison = compare([[one, two]], 0.02)
    text = forms.as_text(comparison)
    assert "two is 1.50 times as fast as one in capacity" in text
    assert "In total, two serves 30.0 requests/s, and one 20.0." in text
    assert "For each GPU, one serves 20.0 requests/s, and two 15.0." in text
    assert "| 2 | capacity | 20.0 |" in forms.as_markdown(comparison)
    html = page.render("sweep", comparison)
    assert "Raise load.seconds" not in html.partition("</header>")[2]
    assert all(f'id="ttft_ms-{part}"' in html for part in (0, 1, "target"))


@pytest.mark.usefixtures("command")
def test_a_suspended_run_has_no_capacity(tmp_path):
    run = record(tmp_path, "one", [(10, 100)], stopped=StopReason.INVALID)
    assert run.outcome == "invalid"
    assert not [key for key in run.metrics if key.startswith("capacity/")]


@pytest.mark.usefixtures("command")
def test_arms_without_a_capacity_are_not_compared_by_something_else(tmp_path):
    runs = [record(tmp_path, name, [(10, 900)]) for name in ("a", "b")]
    assert not [key for key in runs[0].metrics if key.startswith("capacity/")]
    assert "No comparison: no run that is ok has a capacity/" in forms.as_text(
        compare([runs], 0.02)
    )


@pytest.mark.usefixtures("command")
def test_energy_is_given_only_if_it_is_known_to_be_the_servers(tmp_path):
    unknown = record(tmp_path, "unknown", [(10, 100)], assigned=False)
    shared = record(tmp_path, "shared", [(10, 100)], processes=1)
    running = record(tmp_path, "url", [(10, 100)], processes=1, **{"server.url": "http://a"})
    has_energy = ["capacity/joules_per_token" in run.metrics for run in (unknown, shared, running)]
    assert has_energy == [False, False, True]
