"""Use mltrace's public interface, and collect the names that it shows.

`record.py` runs these functions on the release, and the tests run them on the current code.
"""

import json
import logging
import lzma
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import yaml

import mltrace
from mltrace.cli import main
from tests.helpers import FIXTURES, OFFLINE, PYTHON, STANDINS, commit_all, free_port, wait_for

JOBS = ("train", "serve", "attention", "run")
RUN_SWEEP = ("run", "-m", "name=shell", "vars.bs=16,32", "gpus=1", "samples_per_step=${vars.bs}")
RUN_COMMAND = ("--", "sh", "job.sh")
TRAIN_SWEEP = ("train", "-m", "name=trainer", "script=train.py", "bs=8", "gpus=1")
ATTENTION = (
    *("attention", "name=attention", "gpus=0", "tp=[8]", "grid.prefill_lengths=[8,16]"),
    *("grid.decode_batches=[1,2]", "grid.decode_kv_lengths=[16]", "grid.mixed.prefill_batches=[1]"),
    *("grid.mixed.prefill_lengths=[8]", "grid.mixed.decode_batches=[1]"),
    *("grid.mixed.decode_kv_lengths=[16]", "timing.repeats=2"),
)
BAD_USAGE = (
    *("", "nonsense", "train no_such_key=1", "serve --no-such-flag", "attention tp=x", "run"),
    *("sync no_such_folder", "compare no_such_run", "verify no_such_run", "reproduce no_such_run"),
    *("import no_such_folder", "inspect no_such_file", "ui --port x", "doctor --no-such-flag"),
)
RECIPE_FILES = (
    *("finetuning/qwen3_asr_sft_phase2.py", "bin/python", "bin/sglang", "pyproject.toml"),
    *("frontier/profiling/attention/main.py", "data/config/models/Qwen3-235B-A22B-FP8.json"),
)
MODEL = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "hidden_size": 4096}
SHELL_JOB = """\
for step in 1 2 3 4 5 6 7 8; do
  echo "[train] step=$step loss=0.$((10 - step))"
  sleep 0.05
done
"""
TRAINER = """\
for step in (10, 20, 30):
    print(f"[train] step={step} loss={1 / step}")
    print(f"[profile] step={step} data=3ms fwd: 12 ms")
print("[eval] step=30 loss=0.5")
"""
# Files for `mltrace inspect`, with the lines and fields that no fixture has.
WRITTEN_FILES = {
    "prefill.log": "[10:00:01 TP0] Prefill batch. #new-seq: 2, #new-token: 96, #running-req: 0, "
    "input throughput (token/s): 51.5\n",
    "diffusion.log": "[12-26 05:00:00] [DenoisingStage] average time per step: 0.4000 seconds\n"
    "[12-26 05:00:00] [DenoisingStage] finished in 2.0000 seconds\n",
    "perf.json": '{"total_duration_ms": 25, '
    '"steps": [{"name": "DenoisingStage", "duration_ms": 20}], '
    '"denoise_steps_ms": [{"step": 0, "duration_ms": 12}, {"step": 1, "duration_ms": 4}]}',
    "attention.csv": "time_stats.attn_decode.median,time_stats.attn_prefill.median,"
    "num_tensor_parallel_workers,batch_size,prefill_chunk_size,kv_cache_size,is_prefill,"
    "attn_decode.bandwidth_pct\n0.02,,8,1,0,16,False,18.5\n",
    "requests.jsonl": '{"latency_ms": 20.5, "ttft_ms": 3, "tokens_per_s": 80}\n' * 100,
}
# The keys below these two are the paths and variables of one machine.
DEPENDS_ON_MACHINE = re.compile(r"provenance\.json (env|inputs)\.")
# A short job yields these names only if its timing allows. Recordings and files cover them.
DEPENDS_ON_TIMING = re.compile(
    r"(gpu|host|system)/|mltrace\.finding\.|client/.*tokens_per_s"
    r"|(startup|warmup|steady|paused|step_time|samples_per)_s$|input_wait_pct"
    r"|timeline\.json |findings\[\]|roofline_pct"
)


@contextmanager
def _captured(descriptor, redirect):
    """Capture a standard stream, both as a Python object and as a file descriptor."""
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile("a+", buffering=1) as file, redirect(file):
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)


def call(folder, *args, status=0):
    """Run mltrace in this process, which saves the seconds that its imports take."""
    with _captured(1, redirect_stdout) as out, _captured(2, redirect_stderr) as err:
        try:
            with chdir(folder), mock.patch.dict(os.environ):
                code = main(list(map(str, args)))
        except SystemExit as stop:
            code = stop.code
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(args, code, out.read(), err.read())
    # Opening a store may silence logging.
    logging.disable(logging.NOTSET)
    assert code == status, f"{args}\n{done.stdout}\n{done.stderr}"
    return done


def fields(value, prefix=""):
    """Return the dotted path of every key. The items of a list share the path `NAME[]`."""
    found = set()
    if isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.{key}" if prefix else str(key)
            found |= {path} | fields(item, path)
    elif isinstance(value, list):
        for item in value:
            found |= fields(item, f"{prefix}[]")
    return found


def flags(folder, command):
    """Return the flags and their choices from the help of a command, such as `mltrace sync`."""
    text = call(folder, *command.split()[1:], "--help").stdout
    options = text.partition("keys and their defaults")[0]
    declarations = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", options, re.MULTILINE))
    choices = ",".join(re.findall(r"\{(.*?)\}", declarations))
    return {*re.findall(r"(?<!\S)--?[a-z][\w-]*", declarations), *filter(None, choices.split(","))}


def config_keys(folder, line):
    """Return the keys of a job's resolved config. The recipes' paths all lead to `folder`."""
    for name in RECIPE_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o755)
        (folder / name).write_text(json.dumps(MODEL) if name.endswith(".json") else "")
    text = call(folder, *line.split(), "--cfg", "job").stdout
    return set().union(*map(fields, yaml.safe_load_all(text)))


def unpacked(name, folder):
    """Copy a fixture into the folder, and decompress it if it ends in .xz."""
    source = FIXTURES / name
    target = folder / source.name.removesuffix(".xz")
    data = source.read_bytes()
    target.write_bytes(lzma.decompress(data) if source.suffix == ".xz" else data)
    return target


def inspected(folder, name):
    """Return the JSON fields that `inspect` gives for a file, and its format and outcome."""
    if name in WRITTEN_FILES:
        path = folder / name
        path.write_text(WRITTEN_FILES[name])
    else:
        path = unpacked(name, folder)
    summary = json.loads(call(folder, "inspect", path, "--json").stdout)
    values = {f"{key}={summary[key]}" for key in ("format", "outcome") if summary.get(key)}
    return fields(summary) | values


def fields_of_results(folder):
    """Return the fields that `inspect` and `compare` give for attention and serving results."""
    names = set()
    for name in ("attention_combined.csv", "results.jsonl"):
        (path,) = folder.glob(f"outputs/*/artifacts/*/{name}")
        names |= fields({name: json.loads(call(folder, "inspect", path, "--json").stdout)})
        # A run is compared with itself to get the changes of each shape or counter.
        compared = call(folder, "compare", "--json", path.parents[2], path.parents[2]).stdout
        names |= {f"compare {field}" for field in fields(json.loads(compared))}
    return {name for name in names if not DEPENDS_ON_TIMING.search(name)}


def keep_python_path(ws):
    """Restore the PYTHONPATH that the stand-ins replaced: record.py selects the release by it."""
    if inherited := os.environ.get("PYTHONPATH"):
        ws.env["PYTHONPATH"] += os.pathsep + inherited


def commit_reproducibly(folder):
    """Make a repository whose commit has the same hash every time."""
    date = "2026-01-01T00:00:00Z"
    fixed = {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date, "GIT_CONFIG_GLOBAL": os.devnull}
    with mock.patch.dict(os.environ, fixed):
        commit_all(folder)


def make_project(ws):
    """Write a repository with an uncommitted change."""
    ws.write(".gitignore", "/bin/\n/outputs/\n/mlruns/\n/pids\n*mlflow.db*\n")
    ws.write("job.sh", "")
    ws.write("train.py", TRAINER)
    ws.write("server.py", "import os, runpy\nrunpy.run_path(os.environ['SERVER'], {}, '__main__')")
    commit_reproducibly(ws.path)
    ws.write("job.sh", SHELL_JOB)
    ws.replay_ncu()
    ws.env["SERVER"] = str(STANDINS / "server.py")
    keep_python_path(ws)


def run_job(ws, job, *settings):
    """Run one kind of job from the copy of the entrypoints that the release shipped."""
    serve = (
        *("serve", "name=server", f"server.command={PYTHON} server.py ${{ports.http}}", "gpus=1"),
        *(f"ports.http={free_port()}", "client.api=completions", "profiler.grid=[327,1,28]"),
        "profiler.kernel=pytorch_flash::flash_fwd_kernel",
    )
    lines = {"run": RUN_SWEEP, "train": TRAIN_SWEEP, "serve": serve, "attention": ATTENTION}
    command = RUN_COMMAND if job == "run" else ()
    entrypoint = FIXTURES / "release_1" / "entrypoints" / f"{job}.py"
    return ws.mltrace(*lines[job][1:], *settings, *command, program=(PYTHON, entrypoint))


def read_json(path):
    return json.loads(path.read_text())


def run_folders(folder):
    return sorted(path.parent for path in folder.glob("outputs/*/mltrace.json"))


def stored_run(client, folder):
    header = read_json(folder / "mltrace.json")
    experiment = client.get_experiment_by_name(header["experiment"])
    (run,) = client.search_runs([experiment.experiment_id], f"tags.`mltrace.id` = '{header['id']}'")
    return run


def outcome_and_status(stored):
    return f"{stored.data.tags['mltrace.outcome']}/{stored.info.status}"


def names_of_run(client, folder):
    """Return the names that a run has in MLflow and in its JSON files, each with its place."""
    stored = stored_run(client, folder)
    places = {
        "metric": stored.data.metrics,
        "tag": stored.data.tags,
        "param": stored.data.params,
        "outcome": [outcome_and_status(stored)],
        "artifact": [entry.path for entry in client.list_artifacts(stored.info.run_id)],
    }
    files = [folder / "mltrace.json", folder / "result.json", *folder.glob("artifacts/**/*.json")]
    for path in files:
        # The metrics and tags in these files are already listed above.
        places[path.name] = {
            field
            for field in fields(read_json(path))
            if not field.startswith(("metrics.", "tags.", "params."))
        }
    found = {f"{place} {name}" for place, names in places.items() for name in names}
    return {name for name in found if not DEPENDS_ON_MACHINE.match(name)}


def names_of_job(ws, job):
    """Return the names of a job's runs and of their sweep, unless they depend on timing."""
    names, client = set(), ws.client()
    for folder in run_folders(ws.path):
        header = read_json(folder / "mltrace.json")
        if header["kind"] == job:
            names |= names_of_run(client, folder)
            if header["sweep"]:
                sweep = folder.with_name(header["sweep"])
                names |= {f"sweep {name}" for name in names_of_run(client, sweep)}
    return {name for name in names if not DEPENDS_ON_TIMING.search(name)}


def names_from_evidence(ws):
    """Finalize runs that were recorded on an H100, import old results, and compare both."""
    outputs, old = ws.path / "outputs", ws.path / "old"
    for name in ("bs16", "bs240", "bs261", "bs32", "shared", "starved_profiled", "tiny"):
        shutil.copytree(FIXTURES / "h100_runs" / name, outputs / name)
    shutil.copytree(FIXTURES / "format_1" / "20261225-104257-af47fc", outputs / "killed")
    call(ws.path, "sync")

    old.mkdir()
    for trace in (FIXTURES / "old").glob("E?_*"):
        shutil.copy(trace, old)
    shutil.copy(FIXTURES / "logs" / "h100_hf5_bs16.log", old / "E1_bs16_nocompile.log")
    shutil.copy(FIXTURES / "logs" / "h100_hf5_oom.log", old / "E5_bs256_nocompile.log")
    call(ws.path, "import", old, "--interval", "5.2")

    client, names = ws.client(), {}
    for folder in run_folders(ws.path):
        header = read_json(folder / "mltrace.json")
        label = f"imported {header['kind']}" if "imported" in folder.name else folder.name
        names.setdefault(label, set()).update(names_of_run(client, folder))
    compared = call(ws.path, "compare", "--json", *(outputs / n for n in ("bs16", "bs32", "bs261")))
    names["compare --json"] = fields(json.loads(compared.stdout))
    as_csv = call(ws.path, "compare", "--csv", outputs / "bs16", outputs / "bs32")
    names["compare --csv"] = set(as_csv.stdout.splitlines()[0].split(","))
    names["load_runs"] = set(mltrace.load_runs(outputs / "bs16").columns)
    names["load_telemetry"] = set(mltrace.load_telemetry(outputs / "bs16").columns)
    return names


def job_endings(ws):
    """Return the exit status for each way in which a job can end, and the runs' outcomes."""
    lines = {
        "a command that exits with 7": ("--", "sh", "-c", 'test -d "$MLTRACE_RUN_DIR" && exit 7'),
        "an allowed failure": ("allow=[failed]", "--", "sh", "-c", "exit 7"),
        "a failed point of a sweep": ("-m", "vars.point=1", "--", "sh", "-c", "exit 7"),
        "a loss that is not finite": ("--", "echo", "[train] step=1 loss=nan"),
        "a profile without a report": ("profiler=ncu", "profiler.kernel=gemm", "--", "true"),
        "a timeout": ("timeout_s=0.1", "--", "sleep", "300"),
        "SIGTERM": ("--", "sh", "-c", "touch started; exec sleep 300"),
    }
    ws.replay_ncu()
    keep_python_path(ws)
    processes = {case: ws.fork("run", OFFLINE, *line) for case, line in lines.items()}
    wait_for((ws.path / "started").exists, "the job to start")
    processes["SIGTERM"].send_signal(signal.SIGTERM)
    statuses = {case: ws.finish(process, None).returncode for case, process in processes.items()}
    call(ws.path, "sync")
    stored = [stored_run(ws.client(), folder) for folder in run_folders(ws.path)]
    return {"exit statuses": statuses, "outcomes": sorted(set(map(outcome_and_status, stored)))}
