"""What the observer records of torch.compile, and what is said about it."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mltrace.comparison.arms import group
from mltrace.comparison.compare import compare
from mltrace.features.compiling import collector
from mltrace.features.training import tradeoffs
from mltrace.record.artifacts import Artifacts
from mltrace.record.secrets.redact import Redactor
from mltrace.report import table
from tests.helpers import OFFLINE, PYTHON, made_run

SECRET = "correct-horse-8837120045"
JOB = f"""import torch
def helper(x):
    print(end="")  # nested
    return x.sin()
def breaks(x):
    x = helper(x) + 1
    return x * 2 if x.sum() > 0 else x  # branch
def loops(x):
    for _ in range(2):
        x = x + 1
        torch._dynamo.graph_break()  # loop
    return x * sum(n for n in (1, 2))
def varies(x, key):  # varies
    return x + len(key)
def fails(x):  # fails
    return x - 2
def broken_backend(graph, inputs):
    raise RuntimeError("no such kernel")
for function in (breaks, loops):
    torch.compile(function, backend="eager")(torch.ones(3))
torch._dynamo.config.cache_size_limit = 3
compiled = torch.compile(varies, backend="eager", dynamic=False)
compiled(torch.ones(2), "{SECRET}")
for size in (2, 3, 4):
    compiled(torch.ones(size), "other")
torch._dynamo.config.suppress_errors = True
torch.compile(fails, backend=broken_backend)(torch.ones(3))
"""


def line(mark):
    lines = enumerate(JOB.splitlines(), 1)
    return next(f"job.py:{number}" for number, text in lines if text.endswith(f"# {mark}"))


def test_breaks_recompilations_and_fall_backs_get_their_lines_and_reasons(ws):
    ws.write("job.py", JOB)
    ws.mltrace("run", OFFLINE, f"env.API_TOKEN={SECRET}", "--", PYTHON, "job.py")
    result = ws.run.result()
    breaks, recompiles, failed = (
        result.tags[f"mltrace.finding.{name}"]
        for name in ("graph_breaks", "recompiles", "compile_failed")
    )
    assert result.metrics["torch/graph_breaks"] == 3
    assert re.findall(r"(job.py:\d+):", breaks) == list(map(line, ("nested", "branch", "loop")))
    assert f"{line('branch')}: Data-dependent branching" in breaks
    assert re.search(rf"{line('nested')}: [^;]*\(print\)", breaks)
    assert "eager for loops() from job.py:8 on." in breaks
    assert f"expected 2, actual 3 (2 times, varies() at {line('varies')})" in recompiles
    assert f"varies() at {line('varies')} fell back to eager" in recompiles
    assert f"fails() at {line('fails')}: RuntimeError: no such kernel" in failed
    listed = ws.run.artifacts.compiling.read_text()
    assert (listed.count("Recompilation:"), result.metrics["torch/recompilations"]) == (3, 3)
    assert "key == '***'" in recompiles
    assert SECRET not in listed
    assert not any("observer turned off" in note for note in result.notes)


def collected(folder, *processes, **metrics):
    for number, events in enumerate(processes):
        blank = {"type": "compile", "kind": "", "place": "", "line": "", "function": "", "text": ""}
        lines = (json.dumps(blank | event) + "\n" for event in events)
        (folder / f"{number}.jsonl").write_text("".join(lines))
    evidence = SimpleNamespace(
        run=SimpleNamespace(observer=folder),
        redactor=Redactor([]),
        artifacts=Artifacts(folder),
        result=SimpleNamespace(metrics={f"torch/{name}": n for name, n in metrics.items()}),
    )
    return collector.COLLECTORS[0].collect(evidence)


def test_a_job_that_compiles_whole_has_no_break_and_an_eager_one_no_count(tmp_path):
    assert collected(tmp_path, []).metrics == {}
    part = collected(tmp_path, [{"kind": "graph"}], compiler_cache_hits=2)
    assert (part.metrics, part.tags) == (
        {"torch/graph_breaks": 0},
        {"mltrace.compiler_cache": "warm"},
    )


def test_the_ranks_breaks_count_once_and_the_artifact_has_those_beyond_the_finding(tmp_path):
    def breaks(numbers):
        places = (f"model.py:{number}" for number in numbers)
        return [{"kind": "break", "place": p, "line": p, "text": "\x1b[2Jprint"} for p in places]

    part = collected(tmp_path, breaks(range(9)), breaks(range(5, 12)))
    finding, listed = part.tags["mltrace.finding.graph_breaks"], Artifacts(tmp_path).compiling
    assert part.metrics["torch/graph_breaks"] == listed.read_text().count("model.py:") == 12
    assert "and 4 more in compile.txt" in finding
    assert "\x1b" not in finding + listed.read_text()


def arm(name, step_s, compile_s=None, cache=None, samples=8, **params):
    metrics = {"steps": 100, "step_time_s": step_s, "samples_per_step": samples}
    metrics |= {"wall_s": 3 + 100 * step_s + (compile_s or 0), "samples_per_s": samples / step_s}
    metrics |= {"torch/compile_s": compile_s} if compile_s else {}
    tags = {"mltrace.compiler_cache": cache} if cache else {}
    return made_run(name, metrics, tags=tags, **params)


def payback(*runs):
    found = tradeoffs.find(group([runs]), 0.02)
    return " ".join(finding.text for finding in found if finding.name == "compile")


@pytest.mark.parametrize(
    ("off", "on", "pays"),
    [
        ({"args.backend": "none"}, {"args.backend": "inductor"}, True),
        ({"env.TORCHDYNAMO_DISABLE": 1}, {}, True),
        ({"script": "a.py"}, {"script": "b.py"}, True),
        ({"args.compile": 0}, {"args.compile": 1, "args.compile_mode": "default"}, True),
        ({"args.compile": 0, "args.layers": 4}, {"args.compile": 1, "args.layers": 2}, False),
        ({"args.big": 1}, {"args.big": 0, "samples": 4}, False),
        ({"observe": "false"}, {"observe": "true"}, False),
    ],
)
def test_compiling_pays_back_whichever_key_switches_it_on(off, on, pays):
    text = payback(arm("off", 0.03, **off), arm("on", 0.02, 10, **on))
    assert ("after about 1,000 steps in on" in text) == pays


def test_recompilations_are_part_of_the_cost_and_a_warm_cache_is_named():
    compiled = arm("on", 0.02, 10, "warm", x=1)
    metrics = compiled.metrics | {"paused_s": 6, "paused/compilation_s": 6}
    text = payback(arm("off", 0.03, x=0), replace(compiled, metrics=metrics))
    assert "it costs 10.0 s" in text
    assert "a first run takes longer" in text


@pytest.mark.parametrize(
    ("repeats", "words"),
    [
        ([(30, "cold"), (4, "warm"), (6, "warm")], "on (1 cold in 30.0 s, 2 warm in 5.0 s)"),
        ([(30, None), (5, None)], "on (1 probably cold in 30.0 s, 1 probably warm in 5.0 s)"),
        ([(4, "warm"), (6, "warm")], None),
        ([(1, None), (0.4, None)], None),
    ],
)
def test_a_cold_and_a_warm_cache_are_not_averaged_without_a_word(repeats, words):
    compiled = [arm("on", 0.02, *repeat, x=1) for repeat in repeats]
    warnings = compare([[arm("off", 0.03, x=0), *compiled]], 0.02).warnings
    for lines in (warnings, table.remarks(compare([compiled], 0.02))):
        said = [line for line in lines if "compiler cache" in line]
        assert [words in line for line in said] == ([True] if words else [])
