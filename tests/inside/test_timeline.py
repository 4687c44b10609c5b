"""profiler=timeline and profiler.top, from the job to the artifacts."""

import gzip
import json

import pytest

import mltrace
from mltrace.features.serving import servers
from tests.helpers import END_DDP, FIXTURES, OFFLINE, PYTHON, STANDINS, assert_landed, free_port
from tests.simulated import search_for

SECRET = "8837120045"
TWO_RANKS = """
    import itertools, time, torch, torch.distributed.nn
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in itertools.islice(torch.utils.data.DataLoader(torch.ones(8000, 64), 8), 70):
        time.sleep(0.02)
        model(batch).sum().backward()
        optimizer.step()
"""
THREE_FAULTS = """\
    import time, torch
    class RowNorm(torch.nn.Module):
        def forward(self, x):
            return torch.stack([row / row.norm() for row in x])
    def load(rows):
        time.sleep(0.01)
        return torch.ones(16, 8)
    torch.set_num_threads(1)
    model = torch.nn.Module()
    model.net = torch.nn.Sequential(torch.nn.Linear(8, 8), RowNorm())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(range(70), collate_fn=load):
        with torch.autograd.set_detect_anomaly(True):
            model.net(batch).sum().backward()
        optimizer.step()
"""
OWN_PROFILER = f"""
    import sys, time, torch
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    schedule = torch.profiler.schedule(wait=20, warmup=1, active=3, repeat=1)
    export = torch.profiler.tensorboard_trace_handler(sys.argv[1])
    with torch.profiler.profile(schedule=schedule, on_trace_ready=export) as profiler:
        for step in range(70):
            if step == 22:
                profiler.add_metadata("db_password", "correct-horse-battery")
                profiler.add_metadata_json("seed", "{SECRET}")
            with torch.profiler.record_function("reading {SECRET}"):
                time.sleep(0.02)
            torch.ones(64, 64) @ torch.ones(64, 64)
            optimizer.step()
            profiler.step()
"""


def parts_s(metrics):
    parts = ("compute", "communication", "copy", "idle", "operators", "data_wait", "other")
    return sum(metrics.get(f"step/{part}_s", 0) for part in parts)


def test_the_chosen_steps_and_ranks_are_traced_and_count_in_no_timing(ws, store):
    script = ws.write("job.py", TWO_RANKS + END_DDP)
    trace = ("profiler=timeline", "profiler.start=12", "profiler.steps=3", "profiler.ranks=[1]")
    ws.mltrace("train", f"script={script}", "nproc=2", *trace)
    run, result = ws.run, ws.run.result()
    assert sorted(p.name for p in run.artifacts.traces.iterdir()) == [
        "modules.csv",
        "operators.csv",
        "rank1.json.gz",
        "shapes.csv",
        "step.json",
    ]
    events = json.loads(gzip.decompress((run.artifacts.traces / "rank1.json.gz").read_bytes()))[
        "traceEvents"
    ]
    marks = sorted(e["name"] for e in events if e["name"].startswith("ProfilerStep#"))
    assert marks == [f"ProfilerStep#{step}" for step in (12, 13, 14)]
    assert "aten::addmm,matmul,1.0," in run.artifacts.operator_table.read_text()
    assert parts_s(result.metrics) == pytest.approx(result.metrics["step_time_s"])
    # The window, the step of the export and two more are left out, and so is the first step.
    assert result.metrics["steady_s"] / result.metrics["step_time_s"] < 70 - 7 + 0.5
    assert "paused/trace_s" in result.metrics
    assert "mltrace.timed_under" not in result.tags
    # The input needs no gradient, so there are two matmuls.
    assert result.metrics["step/flops"] == 2 * 2 * 8 * 64 * 64
    modules = mltrace.load_modules(run.path)
    assert list(modules) == ["module", "class", "forward_s", "backward_s"]
    assert modules.values[0, :2].tolist() == ["", "Linear"]
    assert "aten::addmm" in mltrace.load_operators(run.path)["operator"].tolist()
    assert_landed(store, run)


def test_one_run_names_a_slow_loader_a_layer_that_loops_and_anomaly_mode(ws, command):
    ws.write("job.py", THREE_FAULTS)
    printed = ws.mltrace("run", OFFLINE, "profiler=timeline", "--", PYTHON, "job.py").stdout
    trace = ws.run.artifacts.traces / "rank0.json.gz"
    for text in (printed, command("show", ws.run.path), ws.run.artifacts.report.read_text()):
        for words in ("data wait", "net.1", "RowNorm", "aten::div", "job.py:13", str(trace)):
            assert words in text
    assert "The modules by time" in ws.run.artifacts.report.read_text()
    assert "mltrace.finding.anomaly_mode" in ws.run.result().tags


def test_a_jobs_own_profiler_is_left_alone_and_its_trace_is_masked(ws):
    ws.write("job.py", OWN_PROFILER)
    settings = ("profiler=timeline", f"env.API_TOKEN={SECRET}")
    ws.mltrace("run", OFFLINE, *settings, "--", PYTHON, "job.py", "@OUT@")
    run, metrics = ws.run, ws.run.result().metrics
    assert not run.traces.exists()
    (path,) = (run.artifacts.traces / "job").iterdir()
    trace = json.loads(gzip.decompress(path.read_bytes()))
    assert (trace["db_password"], trace["seed"]) == ("***", "***")
    assert SECRET not in json.dumps(trace)
    assert "reading ***" in {event["name"] for event in trace["traceEvents"]}
    assert "aten::mm,matmul,1.0," in run.artifacts.operator_table.read_text()
    assert parts_s(metrics) == pytest.approx(metrics["step_time_s"])
    assert "paused/trace_s" in metrics


def test_a_step_on_a_gpu_is_broken_down(ws):
    ws.mltrace("run", OFFLINE, "profiler=timeline", "--", PYTHON, STANDINS / "traced_job.py")
    metrics, tags = ws.run.result().metrics, ws.run.result().tags
    assert (metrics["step/launches"], metrics["step/syncs"]) == (493, 78)
    assert metrics["step/compute_s"] == pytest.approx(0.01841, abs=1e-5)
    assert parts_s(metrics) == pytest.approx(metrics["step_time_s"])
    assert "78 times a step, most often at planted.py:48" in tags["mltrace.finding.host_waits"]
    assert "nvjet" in ws.run.artifacts.kernel_table.read_text()


def test_a_gpus_step_is_not_broken_down_by_a_trace_without_kernels(ws):
    lose = """sed -Ei 's/"(kernel|gpu_mem...)"/"lost"/g' outputs/*/raw/traces/rank0.json"""
    job = f"{PYTHON} {STANDINS}/traced_job.py && {lose}"
    printed = ws.mltrace("run", OFFLINE, "profiler=timeline", "--", "sh", "-c", job)
    assert "its trace has no kernel" in printed.stderr
    assert parts_s(ws.run.result().metrics) == 0


def test_a_server_is_traced_after_its_measured_requests(ws):
    requests = ("client.args.requests=3", "profiler.steps=2", f"ports.http={free_port()}")
    ws.mltrace("serve", OFFLINE, "profiler=timeline", *requests)
    routes = [line.split()[6] for line in ws.run.log.read_text().splitlines() if '"POST ' in line]
    one_client = ["/attention"] * 8
    assert routes == [*one_client, "/start_profile", *one_client, "/stop_profile"]
    assert ws.run.result().metrics["client/requests"] == 3
    assert "attention_for_cpu,attention,1.0," in ws.run.artifacts.operator_table.read_text()


def test_top_captures_the_first_traced_step_of_a_second_pass(ws):
    ws.replay_ncu()
    job = (PYTHON, STANDINS / "traced_job.py")
    ws.mltrace("run", OFFLINE, "profiler=ncu", "profiler.top=2", "--", *job, status=1)
    first, second = json.loads(ws.run.top_kernels.read_text())
    assert first["seconds"] >= second["seconds"]
    assert 0 < first["step_pct"] < first["busy_pct"]
    traced = json.loads(
        next(x for x in next(ws.run.first_pass.rglob("*.jsonl")).open() if '"open"' in x)
    )
    assert f"'steps': 1, 'start': {traced['first_step']}," in ws.run.log.read_text()
    # The stand-in for ncu has no recording of these kernels.
    assert "launched none of the kernels that the first pass had found" in str(
        ws.run.result().cause
    )


def test_top_says_why_its_first_pass_failed(ws):
    ws.replay_ncu()
    ws.run_python("import no_such_package", "profiler=ncu", "profiler.top=2", status=None)
    assert "No module named 'no_such_package'" in str(ws.run.result().cause)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("run profiler=timeline observe=false", "needs the observer"),
        ("run profiler=timeline profiler.steps=0", "Give 1 to 1000"),
        ("run profiler=timeline profiler.start=1", "too early"),
        ("run profiler=timeline profiler.ranks=first", "Give a rank"),
        ("run profiler=timeline profiler.start=50 until=52", "Raise until"),
        ("run profiler=ncu profiler.top=3 profiler.kernel=gemm", "chooses the kernels itself"),
        ("run profiler=ncu profiler.top=0", "Give 1 to 20"),
        ("serve profiler=ncu profiler.top=3", "needs training steps"),
        ("attention profiler=timeline", "needs training steps"),
    ],
)
def test_bad_settings_are_refused(command, settings, message):
    job = ["--", "true"] if settings.startswith("run") else []
    assert message in command(*settings.split(), OFFLINE, "dry_run=true", *job, status=2)


def test_what_each_server_is_asked(command):
    def dry_run(*settings):
        return command("serve", OFFLINE, "dry_run=true", f"ports.http={free_port()}", *settings)

    vllm = f"server.command={PYTHON} -m vllm.entrypoints.openai.api_server"
    assert '--profiler-config \'{"profiler": "torch"' in dry_run("profiler=timeline", vllm)
    sglang = (f"server.command={PYTHON} -m sglang.launch_server", "profiler.kernel=gemm")
    assert "--profile-from-start off" in dry_run(*sglang)
    assert "--profile-from-start" not in dry_run(*sglang, "profiler.launch_skip=7")
    other = (f"server.command={PYTHON} -m minisgl", "profiler.kernel=gemm")
    assert "--profile-from-start off" in dry_run(*other)
    assert "--profile-from-start" not in dry_run(*other, "observe=false")
    assert "--profile-from-start" not in dry_run("server.command=sleep 9", "profiler.kernel=gemm")
    assert servers.offers_capture(
        ["/bin/vllm", "serve", "--profiler-config", '{"profiler": "cuda"}']
    )
    assert not servers.offers_capture(["vllm", "serve", "model"])
    assert not servers.offers_capture(["sglang", "serve", "--model-path", "diffusion"])


@pytest.mark.parametrize(
    ("setting", "one_batch"),
    [("launch_count=1", True), ("launch_count=50", False), ("launch_skip=50", False)],
)
def test_a_capture_of_first_launches_needs_one_batch(ws, monkeypatch, setting, one_batch):
    ws.replay_ncu()
    monkeypatch.setenv("PATH", ws.env["PATH"])
    server = (f"server.command={PYTHON} -m minisgl", f"ports.http={free_port()}")
    capture = ("profiler.kernel=gemm", "profiler.after_warmup=true", f"profiler.{setting}")
    with search_for("serve", *server, *capture) as search:
        assert servers.service_of(search.groups[0][0].plan).profiling.one_batch == one_batch


def test_a_diffusion_server_traces_one_video_without_stacks(ws):
    port = free_port()
    server = (f"server.command={PYTHON} {STANDINS}/server.py {port}", f"ports.http={port}")
    trace = f"env.SERVER_TRACE={FIXTURES}/traces/graphs.json.gz"
    client = ("client.api=video", "client.args.requests=2", "args.output-path=@OUT@")
    ws.mltrace("serve", OFFLINE, "gpus=0", "profiler=timeline", *server, trace, *client)
    before, _, traced = ws.run.log.read_text().partition("with_stack=False\nrecord_shapes=False")
    assert (before.count("finished in"), traced.count("finished in")) == (3, 1)
    assert "are from job/traces/1-rank-0.trace.json." in " ".join(ws.run.result().notes)


def test_a_launch_from_before_the_server_was_ready_is_no_result(ws):
    ws.replay_ncu()
    announcement = 'echo ==PROF== Profiling \\"flash_fwd_kernel\\"'
    port = free_port()
    script = ws.write("serve.sh", f"{announcement}\nexec {PYTHON} {STANDINS}/server.py {port}")
    server = (f"server.command=sh {script}", f"ports.http={port}", "profiler.kernel=flash_fwd")
    ws.mltrace(
        "serve", OFFLINE, *server, "env.NCU_REPLAY=silent", "profiler.launch_skip=0", status=1
    )
    result = ws.run.result()
    assert (result.outcome, "kernel/duration_ns" in result.metrics) == ("invalid", False)
    assert "before the server was ready" in str(result.cause)
    assert "profiler.launch_skip" in result.tags["mltrace.finding.launch_before_ready"]
