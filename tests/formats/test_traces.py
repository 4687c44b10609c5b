"""Files of torch.profiler under `inspect` and `compare`."""

import gzip
import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from mltrace.features.traces import measure
from mltrace.features.traces.summary import as_text
from mltrace.features.traces.trace import read_trace
from tests.helpers import FIXTURES

TRACES = FIXTURES / "traces"
PARTS = ("compute_s", "communication_s", "copy_s", "idle_s")


def event(category, name, start, duration, **args):
    times = {"ts": start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, **times, "args": args}


def launch(number, name, start, duration, category="kernel", launched=None, **args):
    call = event("cuda_runtime", "cudaLaunchKernel", launched or start, 1, correlation=number)
    return [call, event(category, name, start, duration, correlation=number, **args)]


SMALL = [
    *launch(1, "gemm", 100, 100),
    *launch(2, "relu", 150, 100, launched=101),
    *launch(3, "ncclDevKernel_AllReduce", 200, 100, launched=102),
    *launch(4, "Memcpy HtoD (Pageable -> Device)", 280, 50, "gpu_memcpy", launched=103),
    *launch(5, "relu", 1000, 100),
    event("gpu_user_annotation", "ProfilerStep#1", 0, 5000),
    event("cuda_sync", "Stream Sync", 330, 600),
    event("cuda_runtime", "cudaStreamSynchronize", 110, 220),
    event("cpu_op", "aten::empty", 90, 0, address=2**64 - 1),
]


@pytest.fixture
def inspect(command, tmp_path):
    def run(content, status=0):
        if isinstance(content, list):
            content = json.dumps({"traceEvents": content, "after": 1}).encode()
        if isinstance(content, bytes):
            (tmp_path / "trace").write_bytes(content)
        printed = command(
            "inspect", "--json", "trace" if isinstance(content, bytes) else content, status=status
        )
        return printed if status else json.JSONDecoder().raw_decode(printed)[0]

    return run


def test_the_parts_of_the_span_do_not_overlap(inspect):
    summary = inspect(SMALL)
    microseconds = [1e6 * summary["metrics"][f"timeline/{part}"] for part in ("span_s", *PARTS)]
    assert microseconds == pytest.approx([1000, 250, 50, 30, 670])
    assert (summary["metrics"]["timeline/syncs"], summary["steps"]) == (1, 0)
    assert [text.split()[0] for text in summary["findings"]] == ["Copies"]


def test_a_trace_reads_alike_however_it_was_saved(inspect):
    text = json.dumps({"note": "caf\xe9", "traceEvents": SMALL[::-1]}, indent=1, ensure_ascii=False)
    saved = [text.encode("utf-8-sig"), text.encode("utf-16"), text.encode("latin-1")]
    for content in (*saved, gzip.compress(text.encode()), json.dumps(SMALL).encode()):
        assert inspect(content)["metrics"] == pytest.approx(inspect(SMALL)["metrics"])


def test_of_several_gpus_the_busiest_counts(inspect):
    summary = inspect(SMALL + launch(9, "gemm", 400, 100, device=1))
    assert summary["metrics"] == inspect(SMALL)["metrics"]
    assert "several GPUs" in summary["notes"][-1]


def test_work_belongs_to_the_step_that_launched_it(inspect):
    marks = [event("user_annotation", f"ProfilerStep#{n}", 100 * n, 100) for n in (1, 2)]
    late = launch(1, "late", 900, 40, launched=250) + launch(2, "early", 110, 70, launched=50)
    summary = inspect([*marks, *late, event("kernel", "unlinked", 120, 10, correlation=3)])
    assert [(row["name"], row["seconds"]) for row in summary["kernels"]] == [("late", 20e-6)]


def test_the_wait_for_earlier_work_is_no_idle_time(tmp_path):
    events = [event("user_annotation", "ProfilerStep#1", 0, 100), event("kernel", "old", 0, 30)]
    devices = [{"id": 0, "name": "NVIDIA L4"}]
    content = {"traceEvents": events + launch(1, "gemm", 30, 60), "x": " " * 20000}
    (tmp_path / "trace").write_text(json.dumps(content | {"deviceProperties": devices}, indent=1))
    profile = measure.profile(read_trace(tmp_path / "trace"))
    assert (profile.busy_s, profile.idle_s) == pytest.approx((60e-6, 10e-6))
    assert profile.device == "NVIDIA L4"


def test_without_a_gpu_an_operator_has_its_own_time(inspect):
    calls = [
        ("aten::linear", 0, 100),
        ("aten::t", 0, 10),
        ("aten::addmm", 20, 70),
        ("aten::relu", 100, 5),
    ]
    summary = inspect([event("cpu_op", *call) for call in calls])
    own = {row["name"]: round(1e6 * row["seconds"]) for row in summary["operators"]}
    assert own == {"aten::addmm": 70, "aten::linear": 20, "aten::t": 10, "aten::relu": 5}
    assert list(summary["metrics"]) == ["timeline/span_s"]


def test_without_a_gpu_a_collective_is_explained_as_communication(command, tmp_path):
    for name, wait_us in (("fast", 100), ("slow", 900)):
        events = [
            event("user_annotation", "ProfilerStep#1", 0, 1000 + wait_us),
            event("cpu_op", "aten::mm", 0, 1000),
            event("cpu_op", "c10d::allreduce_", 1000, wait_us),
        ]
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
    [cause] = json.loads(command("compare", "--json", "fast", "slow"))["arms"][1]["why"]
    assert cause["what"] == "communication operators (c10d::allreduce_)"
    assert cause["delta_s"] == pytest.approx(800e-6)


WHOLE = json.dumps({"traceEvents": SMALL}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-2], "cut short"),
        (WHOLE[:500], "cut short"),
        (gzip.compress(WHOLE)[:-20], "compression is damaged"),
        (WHOLE.replace(b"gemm", rb"C:\code"), "not valid JSON"),
        (WHOLE.replace(b"1000", b"N/A"), "not valid JSON"),
        (WHOLE.replace(b'"dur": 50,', b""), "event 8 of the trace"),
        (WHOLE.replace(b'"dur": 50,', b'"dur": 1e999,'), "not a finite number"),
        (b'{"traceEvents": [7]}', "event 1 of the trace"),
        (b'{"traceEvents": ' + b"[" * 5000, "nested too deeply"),
        (b'{"traceEvents": []}', "no operator and no kernel"),
    ],
    ids=range(10),
)
def test_a_damaged_trace_gets_its_cause(inspect, command, content, message):
    assert message in inspect(content, status=2)
    assert message in command("compare", "trace", "trace", status=2)


@pytest.mark.parametrize(("name", "busy_ms"), [("sdpa", 11.01), ("eager", 22.28), ("graphs", 3.16)])
def test_recordings_of_six_steps(inspect, name, busy_ms):
    summary = inspect(TRACES / f"{name}.json.gz")
    busy_s = sum(summary["metrics"][f"timeline/{part}"] for part in PARTS[:3])
    assert (round(1000 * busy_s / 6, 2), summary["mean_of_steps"]) == (busy_ms, 6)
    classes = {row["class"] for row in summary["classes"]}
    assert {
        "matmul",
        "optimizer",
        "unfused attention" if name == "eager" else "attention",
    } <= classes
    assert "other" not in classes


def test_public_traces(inspect, public_samples):
    folder = public_samples / "timeline"
    for name, right in json.loads((folder / "expected.json").read_text()).items():
        summary = inspect(folder / name)
        for part in ("span_s", *PARTS):
            assert summary["metrics"][f"timeline/{part}"] == pytest.approx(right[part], rel=1e-3)
        for key in ("steps", "gpu_events", "top_kernel"):
            assert summary[key] == right[key]


def test_two_traces_are_compared_by_operator_and_a_graph_by_class(command):
    paths = [TRACES / f"{name}.json.gz" for name in ("sdpa", "eager", "graphs")]
    comparison = json.loads(command("compare", "--json", *paths))
    sdpa, eager, graphs = comparison["arms"]
    for arm in (eager, graphs):
        change_s = arm["metrics"]["step_time_s"] - sdpa["metrics"]["step_time_s"]
        assert sum(cause["delta_s"] for cause in arm["why"]) == pytest.approx(change_s)
    assert eager["why"][0]["what"].startswith("unfused attention kernels (aten::copy_")
    on_gpu_s = sum(c["delta_s"] for c in eager["why"] if c["group"] in ("kernels", "copies"))
    assert round(1000 * on_gpu_s, 2) == 11.27
    assert not any(cause["operators"] for cause in graphs["why"])
    assert "distorts" in comparison["warnings"][-1]


def test_traces_without_steps_are_compared_by_their_spans(command, tmp_path):
    for name, events in (("a", SMALL), ("b", SMALL[:8])):
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
    assert "b is 4.3 times as fast as a in traced time" in command("compare", "a", "b")
    (tmp_path / "b").write_text("step=1 loss=2")
    assert "it is not a trace" in command("compare", "a", "b", status=2)


def test_steps_to_which_no_work_can_be_assigned_are_not_called_idle(inspect):
    summary = inspect(
        [event("user_annotation", "ProfilerStep#1", 0, 99), event("kernel", "k", 9, 50)]
    )
    assert (summary["mean_of_steps"], summary["kernels"][0]["seconds"]) == (0, 50e-6)


def test_an_operators_name_cannot_control_the_terminal(inspect):
    (row,) = inspect([event("cpu_op", "my\x1b[2J::op", 0, 5)])["operators"]
    assert row["name"] == "my[2J::op"


def steps_of(count, kernel="nvjet", mark="ProfilerStep#{}", category="cuda_runtime", at=1.79e15):
    events = []
    for step in range(count):
        start = at + 1000 * step
        events += [
            event("user_annotation", mark.format(step), start, 1000),
            event(category, "launch", start + 10, 5, correlation=step),
            event("kernel", kernel, start + 100, 500, correlation=step),
        ]
    return events


def mean_step(summary):
    (row,) = summary["classes"]
    return summary["steps"], row["name"], round(1e6 * row["seconds"])


@pytest.mark.parametrize(
    "events",
    [
        steps_of(3, kernel="Cijk_Alik_Bljk_BBS_BH_MT64x64x32"),
        steps_of(3, category="xpu_runtime"),
        steps_of(3, mark="execute_16_context_0(sq0sk0)_generation_{}"),
        [*steps_of(3), event("user_annotation", "ProfilerStep#3", 1.79e15 + 3000, 45)],
    ],
    ids=["ROCm", "XPU", "vLLM", "an empty last step"],
)
def test_the_steps_of_other_stacks_are_found(inspect, events):
    assert mean_step(inspect(events)) == (3, "matmul", 500)


@pytest.mark.parametrize("call", ["hipMemcpyWithStream", "urEventWait", "zeEventHostSynchronize"])
def test_the_waits_of_other_vendors_count(inspect, call):
    waits = [event("cuda_runtime", name, 1.79e15, 1) for name in (call, "hipMemcpyAsync")]
    assert inspect(steps_of(1) + waits)["metrics"]["timeline/syncs"] == 1


@pytest.mark.parametrize(
    ("category", "start", "duration"),
    [
        ("kernel", 0, 0),
        ("kernel", 0, 1.79e15),
        ("kernel", 1.79e15, 1e15),
        ("gpu_memset", 1.8e19, 1),
        ("cpu_op", 0, 1),
        ("kernel", 1.79e15 - 60e6, 1),
    ],
)
def test_an_impossible_time_is_left_out_with_a_note(inspect, category, start, duration):
    summary = inspect([event(category, "odd", start, duration, correlation=1), *steps_of(3)])
    assert summary["metrics"] == pytest.approx(inspect(steps_of(3))["metrics"])
    assert summary["notes"][-1].endswith("1 event with an impossible time: odd.")


@pytest.mark.parametrize("name", ['<made for "left" side>', r"C:\code\a.py", "a\tb", r"a \"b\""])
def test_a_frames_name_need_not_be_escaped(inspect, name):
    text = json.dumps({"traceEvents": [event("python_function", "NAME", 0, 1), *steps_of(3)]})
    assert mean_step(inspect(text.replace("NAME", name).encode())) == (3, "matmul", 500)


def test_a_checkpointed_gpt2_on_an_h100_gets_its_flops_modules_and_limits():
    """It has 4 layers of width 768, a batch of 16 x 512 tokens, and ran under autocast."""
    profile = measure.profile(read_trace(TRACES / "checkpointed.json.gz")).fitted(0.05, 0)
    weights, attention = 4 * 12 * 768**2 + 768 * 50257, 4 * 512 * 768
    flops = 16 * 512 * (6 * weights + 14 * attention)
    metrics = profile.metrics()
    assert metrics["step/flops"] == flops
    assert metrics["mfu_pct"] == pytest.approx(100 * flops / 0.05 / 989.4e12)
    assert sum(profile.phases().values()) == pytest.approx(profile.busy_s)
    kernels = Counter()
    for place in profile.places:
        kernels[place.module.partition(".")[2], place.phase] += round(place.calls)
    assert {kernels[f"transformer.h.{n}.mlp.act", "backward"] for n in range(4)} == {23}
    text = as_text(profile)
    assert "100.0% of the busy time belongs to a module" in text
    assert "A dimension of 50,257 in lm_head is badly aligned" in text
    assert re.search(r"bf16 matmul 8192x3072 by 3072x768 .* 737 +74% +38%", text)
    for device in ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "NVIDIA A10G", "NVIDIA GH200"):
        other = replace(profile, device=device)
        assert metrics.keys() - other.metrics().keys() == {"mfu_pct"}
        assert f"the peak of {device} in bf16 is not known" in as_text(other)


def test_a_cuda_graph_withholds_the_flops():
    profile = measure.profile(read_trace(TRACES / "graphs.json.gz")).fitted(0.004, 0)
    assert not {"step/flops", "tflops_per_s", "mfu_pct"} & profile.metrics().keys()
    assert "CUDA graphs hide the shapes of 56%" in as_text(profile)


def test_the_frames_of_with_stack_give_modules(inspect):
    frames = [("Net_0", 0, 100), ("Linear_3", 10, 50)]
    events = [event("python_function", f"nn.Module: {name}", *times) for name, *times in frames]
    first, _ = inspect([*events, *launch(1, "gemm", 200, 40, launched=20)])["modules"]
    assert first == {"module": "Linear_3", "class": "Linear", "forward_s": 40e-6, "backward_s": 0}
