"""Why arms differ, on profiles of planted slowdowns that were recorded on an H100."""

import json
import lzma
import re
from dataclasses import replace

import pytest

from mltrace.comparison.arms import group
from mltrace.comparison.compare import compare
from mltrace.features.ncu import top
from mltrace.features.ncu.table import read_table
from mltrace.features.traces import clues, findings
from mltrace.features.traces.classes import classify
from mltrace.features.traces.profile import Phase, Place, Profile, Row
from mltrace.record.run import NAMES, Run
from mltrace.report import forms, page
from tests.helpers import FIXTURES, commit_all, git, made_run

TRACES = FIXTURES / "traces"
PLANTED = json.loads(lzma.decompress((TRACES / "planted.json.xz").read_bytes()))


def profile_of(name):
    fields = PLANTED[name]["profile"]
    return Profile(**fields | {"rows": [Row(*row) for row in fields["rows"]]})


@pytest.fixture
def make_run(tmp_path):
    def make(name, recording=None, slower=1, tags=None, files=None, **metrics):
        metrics = PLANTED[recording or name]["metrics"] | metrics
        metrics["step_time_s"] *= slower
        metrics["samples_per_s"] = metrics["samples_per_step"] / metrics["step_time_s"]
        if files is None:
            profile = replace(profile_of(recording or name), step_s=metrics["step_time_s"])
            files = {NAMES.step_profile: profile.as_json()}
        if NAMES.step_profile in files:
            metrics |= profile_of(recording or name).metrics()
        run_id = str(len(list(tmp_path.iterdir())))
        (tmp_path / run_id).mkdir()
        paths = {key: tmp_path / run_id / key.name for key in files}
        for key, text in files.items():
            paths[key].write_text(text)
        return Run(run_id, name, "run", None, 0, "ok", {}, tags or {}, metrics, paths.get)

    return make


def arms_of(*runs):
    return json.loads(forms.as_json(compare([runs], 0.02)))["arms"]


@pytest.mark.parametrize(
    ("name", "cause", "finding"),
    [
        ("eager", "unfused attention kernels", "unfused_attention"),
        (
            "item",
            "waits for the GPU: 78 syncs a step, against 0, most often at planted.py:48",
            "host_waits",
        ),
        ("loader", "data wait", "data_wait"),
        ("fp32", "fp32 matmul kernels (aten::mm, aten::addmm)", "fp32_matmuls"),
        ("foreach", "1,015 launches a step, against 415, mostly for optimizer", "small_launches"),
    ],
)
def test_a_planted_slowdown_is_the_first_cause(make_run, name, cause, finding):
    before, after = arms_of(make_run("none"), make_run(name))
    deltas = [part["delta_s"] for part in after["why"]]
    assert cause in after["why"][0]["what"]
    assert deltas == sorted(deltas, key=abs, reverse=True)
    assert sum(deltas) == pytest.approx(
        after["metrics"]["step_time_s"] - before["metrics"]["step_time_s"]
    )
    assert list(findings.find(profile_of(name))) == [finding]
    # From the other side, the same cause makes the arm faster.
    assert arms_of(make_run(name), make_run("none"))[1]["why"][0]["delta_s"] == -deltas[0]


def test_idle_time_that_longer_kernels_fill_is_not_blamed_on_the_host(make_run):
    (idle,) = (
        c for c in arms_of(make_run("none"), make_run("fp32"))[1]["why"] if c["group"] == "idle"
    )
    assert idle["what"] == "idle"


def test_noise_gets_no_cause_and_a_slower_host_does(make_run):
    assert findings.find(profile_of("none")) == {}
    assert arms_of(make_run("none"), make_run("same"))[1]["why"] == []
    assert arms_of(make_run("none"), make_run("same", slower=1.07))[1]["why"] == []
    noisy = [
        make_run(name, slower=n)
        for name, ns in (("none", (1, 1.3)), ("same", (1.2, 1.5)))
        for n in ns
    ]
    assert arms_of(*noisy)[1]["why"] == []
    assert arms_of(make_run("none"), make_run("same", slower=1.5))[1]["why"][0]["what"] == "idle"


def test_the_parts_add_up_if_a_repeat_has_no_trace(make_run):
    before, after = arms_of(
        make_run("none"), make_run("eager"), make_run("eager", slower=1.1, files={})
    )
    change_s = after["metrics"]["step_time_s"] - before["metrics"]["step_time_s"]
    assert sum(part["delta_s"] for part in after["why"]) == pytest.approx(change_s)


def test_other_batch_sizes_are_also_explained_for_one_sample(make_run):
    before, after = arms_of(make_run("none"), make_run("eager", samples_per_step=128))
    change_s = 1 / after["metrics"]["samples_per_s"] - 1 / before["metrics"]["samples_per_s"]
    assert sum(part["delta_s"] for part in after["why_per_sample"]) == pytest.approx(change_s)


def test_samples_of_other_lengths_are_explained_for_a_thousand_tokens(make_run):
    runs = [make_run("none"), make_run("eager")]
    for run, tokens in zip(runs, (1000, 5000), strict=True):
        run.metrics["tokens_per_step"] = tokens
    before, after = arms_of(*runs)
    change_s = after["metrics"]["step_time_s"] / 5 - before["metrics"]["step_time_s"]
    assert sum(part["delta_s"] for part in after["why_per_1000_tokens"]) == pytest.approx(change_s)


def test_the_table_and_the_report_give_the_cause(make_run):
    comparison = compare([[make_run("none"), make_run("eager")]], 0.02)
    text, html = forms.as_text(comparison), page.render("", comparison)
    assert "eager takes 19.1 ms more a step than none: kernels +21.0 ms, idle -3.52 ms" in text
    assert "The main cause, at +19.7 ms a step in eager, is unfused" in text.splitlines()[-1]
    assert "What a step consists of" in html
    assert "unfused attention: +19.7 ms</text>" in html


def test_without_traces_compare_says_what_it_knows(make_run, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    (repository / "train.py").touch()
    commit_all(repository)
    git(repository, "commit", "--allow-empty", "-qm", "Decode images in the loop")

    def untraced(name, revision, version, clock):
        tags = {"mlflow.source.git.commit": git(repository, "rev-parse", revision)}
        files = {NAMES.packages: f"pillow=={version}"}
        files[NAMES.provenance] = json.dumps({"git": {"root": str(repository)}})
        tags["mltrace.packages_sha256"] = version
        return make_run(name, tags=tags, files=files, **{"gpu/steady_sm_clock_mhz": clock})

    runs = [untraced("none", "HEAD~1", "10", 1980), untraced("loader", "HEAD", "11", 1500)]
    text = forms.as_text(compare([runs], 0.02))
    for clue in ("ms for data", "1,500 MHz, against 1,980", "pillow==11 against pillow==10"):
        assert clue in text
    assert re.search(r'It adds these commits: \w+ "Decode images in the loop"', text)
    assert "profiler=timeline" in text
    assert "why" not in arms_of(*runs)[1]


def test_a_store_is_not_asked_for_the_traces_of_untraced_runs():
    asked = []
    runs = [replace(made_run(name, {"step_time_s": 1}), artifact=asked.append) for name in "ab"]
    assert "why" not in compare([runs], 0.02).entries[1].explained_as_json()
    assert NAMES.step_profile not in asked


def test_the_parts_of_a_step_never_exceed_it():
    traced = replace(profile_of("none"), communication_s=0.01)
    for step_s in (0.05, 0.02, 0.017):
        metrics = traced.fitted(step_s, 0).metrics()
        parts = [value for key, value in metrics.items() if key.endswith("_s")]
        assert (sum(parts), min(parts) >= 0) == (pytest.approx(step_s), True)
    assert traced.fitted(0.01, 0) is None
    assert "exposed_communication" in findings.find(traced.fitted(0.05, 0))


@pytest.mark.parametrize(
    ("kernel", "operator", "work_class"),
    [
        ("vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>", "", "communication"),
        ("ncclDevKernel_AllGather_RING_LL", "record_param_comms", "communication"),
        ("ampere_sgemm_128x64_nn", "aten::mm", "fp32 matmul"),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n", "aten::mm", "matmul"),
        ("volta_sgemm_128x64_nn", "aten::cudnn_convolution", "convolution"),
        ("flashinfer::BatchDecodeWithPagedKVCacheKernel<1>", "", "attention"),
        ("flashinfer::norm::RMSNormKernel<8u>", "", "normalization"),
        ("triton_poi_fused_addmm_gelu_3", "triton_poi_fused_addmm_gelu_3", "elementwise"),
    ],
)
def test_classes(kernel, operator, work_class):
    assert classify(kernel, operator) == work_class


def test_the_longest_kernels_are_found_again_under_ncus_names():
    table = lzma.decompress((TRACES / "top.raw.csv.xz").read_bytes()).decode()
    launches = read_table(table.splitlines(keepends=True))
    kernels = [top.TopKernel(**fields) for fields in json.loads((TRACES / "top.json").read_text())]
    found = [top.launch_of(kernel, launches) for kernel in kernels]
    # This capture lacks the one kernel of cuBLAS.
    assert [kernel.name[:5] for kernel, one in zip(kernels, found, strict=True) if not one] == [
        "nvjet"
    ]
    assert len({launch.id for launch in found if launch}) == len(kernels) - 1
    # Another launch has the same grid and the same functors, for bf16.
    assert "AUnaryFunctor<float, float, float" in found[2].name
    mangled = "_ZN2at6native53_GLOBAL__N__35GammaBetaBackwardCUDAKernelTemplateIffLj32EEEvllPKT_S5_"
    assert re.search(top.pattern(kernels[8].name), mangled)


def test_the_main_cause_is_that_of_the_compared_metric(make_run):
    runs = [make_run("none", wall_s=9), make_run("eager", samples_per_step=1024, wall_s=5)]

    def answer(metric):
        return forms.as_text(compare([runs], 0.02, metric)).splitlines()[-1]

    assert re.search(r"main cause, at -\S+ ms a sample", answer("samples_per_s"))
    assert "main cause, at +19.7 ms a step" in answer("step_time_s")
    assert "cause" not in answer("wall_s")


def test_another_batch_size_at_the_same_speed_gets_no_cause_for_one_sample(make_run):
    samples = 2 * PLANTED["none"]["metrics"]["samples_per_step"]
    runs = [make_run("none"), make_run("double", "none", slower=2.01, samples_per_step=samples)]
    assert "why_per_sample" not in arms_of(*runs)[1]
    assert "main cause" not in forms.as_text(compare([runs], 0.02))


def test_the_profilers_own_time_is_no_cause_between_a_run_and_a_trace_file(make_run):
    unfitted = replace(profile_of("none"), is_fitted=False).as_json()
    trace = make_run("trace", "none", slower=2, files={NAMES.step_profile: unfitted})
    assert "why" not in arms_of(make_run("none"), trace)[1]


@pytest.mark.parametrize(
    ("profiler", "advice"), [("ncu", "profiler=timeline"), ("timeline", "not here")]
)
def test_the_next_step_for_profiled_arms_without_a_breakdown(make_run, profiler, advice):
    runs = [
        make_run(name, tags={"mltrace.profiler": profiler}, files={}) for name in ("none", "eager")
    ]
    assert advice in forms.as_text(compare([runs], 0.02))


def test_without_a_gpu_the_rest_of_a_step_is_put_into_words(make_run):
    on_cpu = {NAMES.step_profile: replace(profile_of("none"), on_gpu=False).as_json()}
    runs = [make_run("none", files=on_cpu), make_run("slow", "none", slower=2, files=on_cpu)]
    assert "in slow, is the rest, which is time outside the operators" in forms.as_text(
        compare([runs], 0.02)
    )


def test_single_runs_of_the_same_kernels_get_only_a_likely_cause(make_run):
    comparison = compare([[make_run("none"), make_run("same", slower=1.5)]], 0.02)
    assert "If that is not noise, the likely cause" in forms.as_text(comparison)


def cpu_arms(make_run, before, after, tags=None):
    """Return two runs with repeats. Each is given as its step's and its trace's milliseconds."""
    runs = []
    for name, (step_ms, traced_ms) in {"a": before, "b": after}.items():
        rows = [Row("elementwise", "aten::div", "", 9, traced_ms / 1000)]
        places = [Place(Phase.FORWARD, "Net.norm", False, "elementwise", 9, traced_ms / 1000)]
        traced = Profile(False, 5, 1, 0, rows, traced_ms / 1000, places=places)
        traced = replace(traced, modules={"Net.norm": "RowNorm"})
        for step_s in (step_ms / 1000, step_ms / 999, step_ms / 1001):
            files = {NAMES.step_profile: traced.fitted(step_s, 0).as_json()}
            own_tags = tags if name == "b" else None
            runs.append(make_run(name, "none", files=files, tags=own_tags, step_time_s=step_s))
    return compare([runs], 0.02)


def test_without_a_gpu_the_cause_has_its_module_unless_its_time_was_cut_to_fit(make_run):
    cause = "is elementwise operators (aten::div), most of all in norm (RowNorm)."
    assert forms.as_text(cpu_arms(make_run, (10, 9), (20, 19))).endswith(cause)
    assert "cannot tell the main cause" in forms.as_text(cpu_arms(make_run, (10, 9), (20, 40)))


def test_anomaly_mode_is_the_cause_of_the_calls_that_it_slows(make_run):
    comparison = cpu_arms(make_run, (10, 9), (20, 40), {"mltrace.finding.anomaly_mode": "On."})
    assert re.search(r"at \+10.0 ms a step in \S+, is anomaly mode", forms.as_text(comparison))


def test_the_peak_of_an_evaluation_that_only_one_arm_reached_is_no_clue():
    peak, evaluated = "torch/peak_allocated_mib", {"paused/evaluation_s": 0.4}
    metrics = {peak: 121}, {peak: 121} | evaluated, {peak: 465} | evaluated
    short, long, fast = group([[made_run(f"n={n}", each, n=n) for n, each in enumerate(metrics)]])
    assert clues.find(short, fast) == []
    assert clues.find(long, fast) == ["Tensors take 465 MiB at the peak, against 121."]
