"""`mltrace trace`, and the traces of servers that have no profiler of their own."""

import gzip
import json
from dataclasses import asdict

import pytest

from mltrace.features.traces import requests
from mltrace.features.traces.profiler import Window
from mltrace.inside import window as inside
from tests.helpers import END_DDP, OFFLINE, PYTHON, free_port, wait_for

UNTIL_TOLD = """
    import os, time, torch, torch.distributed.nn
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    is_told = torch.zeros(1)
    while not is_told:
        time.sleep(0.02)
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
        is_told += os.path.exists("end")
        torch.distributed.all_reduce(is_told)
"""
# It has no module, answers any route, and runs each request in a new thread.
SERVER = """
    import json, sys, torch
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET()
            if "prompt" in body:
                print("prompt", body["prompt"], flush=True)
                torch.ones(8, 8) @ torch.ones(8, 8)
                self.wfile.write(b'{"choices": [{"text": "a", "finish_reason": "length"}]}')
    torch.ones(8).cumsum(0)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def names_in(path):
    return [
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    ]


def test_a_live_job_is_traced_twice_and_goes_on(ws):
    script = ws.write("job.py", UNTIL_TOLD + END_DDP)
    job = ws.fork("train", OFFLINE, f"script={script}", "nproc=2")
    wait_for(lambda: ws.runs() and list(ws.run.observer.glob("*.jsonl")), "the job's start")
    assert "aten::addmm" in ws.mltrace("trace", "latest", "--steps=2").stdout
    assert "last rank is 1" in ws.mltrace("trace", "latest", "--ranks=2", status=1).stderr
    assert ".rank1." in ws.mltrace("trace", "latest", "--steps=3", "--ranks=all").stdout
    ws.write("end", "")
    ws.finish(job)
    run, result = ws.run, ws.run.result()
    traces = sorted(run.artifacts.traces.glob("*.json.gz"))
    marks = [sum(name.startswith("ProfilerStep#") for name in names_in(path)) for path in traces]
    assert (marks, [path.name.split(".")[1] for path in traces]) == (
        [2, 3, 3],
        ["rank0", "rank0", "rank1"],
    )
    # Each window is left out, with the three steps after it, and so is the first step.
    timed = result.metrics["steady_s"] / result.metrics["step_time_s"]
    assert timed < result.metrics["steps"] - (2 + 3) - (3 + 3) - 1 + 0.5
    assert "aten::addmm,matmul,1.0," in run.artifacts.operator_table.read_text()
    assert "mltrace.timed_under" not in result.tags
    assert "is not running" in ws.mltrace("trace", "latest", status=2).stderr


def test_a_server_without_a_profiler_is_traced_in_a_new_request(ws):
    port, script = free_port(), ws.write("server.py", SERVER)
    server = (f"server.command={PYTHON} {script} {port}", f"ports.http={port}")
    ws.mltrace("serve", OFFLINE, "gpus=0", "profiler=timeline", "client.args.model=m", *server)
    (path,) = ws.run.artifacts.traces.rglob("*.json.gz")
    assert (names_in(path).count("aten::mm"), "aten::cumsum" in names_in(path)) == (1, False)
    prompts = [line for line in ws.run.log.read_text().splitlines() if line.startswith("prompt")]
    assert len(set(prompts)) == len(prompts)
    assert ws.run.result().metrics["client/requests"] == 8
    assert "mltrace.timed_under" not in ws.run.result().tags


def test_the_trace_of_a_servers_front_end_comes_after_those_of_its_ranks(tmp_path):
    sizes = {"front_end": 9, "rank0": 900, "rank1": 1000}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(bytes(size))
    ordered = requests.model_first(tmp_path / name for name in sizes)
    assert [path.name for path in ordered] == ["rank0", "rank1", "front_end"]


@pytest.mark.parametrize("option", ["--steps=0", "--seconds=-1", "--wait=0", "--ranks=first"])
def test_bad_options_are_refused(command, option):
    assert option in command("trace", "latest", option, status=2)


class Observed:
    """A window in this process, with the states that it has recorded."""

    def __init__(self, monkeypatch, folder, planned=None):
        self.torch, self.folder, self.states, self.steps = (
            pytest.importorskip("torch"),
            folder,
            [],
            0,
        )
        settings = asdict(planned) | {"folder": str(folder)} if planned else {}
        monkeypatch.setattr(inside, "SETTINGS", settings)
        monkeypatch.setattr(inside.records, "write", self._record)
        self.window = inside.Window(self.torch)

    def _record(self, _, request="planned", state=None, **fields):
        if state:
            self.states.append(f"{request} {state}")

    def request(self, name):
        (self.folder / f"{name}.request").touch()
        request = asdict(Window(steps=1)) | {"seconds": 60}
        return request | {"name": name, "folder": str(self.folder)}

    def step(self, count):
        first, self.steps = self.steps + 1, self.steps + count
        return [self.window.step_ended(step) for step in range(first, self.steps + 1)]


def test_requests_take_turns_with_the_planned_window(monkeypatch, tmp_path):
    job = Observed(monkeypatch, tmp_path, Window(steps=1, start=9))
    for name in ("a", "a", "taken_back"):
        job.window.request_steps(job.request(name))
    (tmp_path / "taken_back.request").unlink()
    assert job.step(8) == [True] * 4 + [False] * 3 + [True]
    job.window.request_steps(job.request("b"))
    assert job.window.request_period(job.request("c"), bool) == "busy"
    assert job.step(8) == [True] * 7 + [False]
    closed = [state for state in job.states if state.endswith("closed")]
    assert closed == ["a closed", "planned closed", "b closed"]


def test_a_request_waits_for_no_profiler_of_the_job_and_ends_for_one(monkeypatch, tmp_path):
    job = Observed(monkeypatch, tmp_path)
    own = job.torch.autograd.profiler.profile()
    assert job.window.request_period(job.request("a"), bool) == "open"
    # A range that ended in a later trace would crash torch, so it must not be recorded.
    with job.torch.profiler.record_function("own range"):
        job.torch.ones(2).sum()
    # Without profiler=timeline, the steps under the job's own profiler stay in the timing.
    assert not job.window.give_way(own)
    with own:
        job.window.request_steps(job.request("b"))
        assert job.step(1) == [False]
    job.window.request_steps(job.request("c"))
    job.step(2)
    trace = next(tmp_path.glob("a.*.json")).read_text()
    assert ("aten::sum" in trace, "own range" in trace) == (True, False)
    assert job.states == ["a open", "a closed", "b own_profiler", "c open", "c closed"]
