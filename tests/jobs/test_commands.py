"""The commands that configs give. The golden files are what the shell scripts ran."""

import json
import re
import shlex
from pathlib import Path

import pytest

from mltrace.jobs import programs
from tests.helpers import FIXTURES, PYTHON

DATA = "/path/to/data"
PHASE2 = "/path/to/lf_asr/artifacts/phase2"
SHARED = [f"paths.code={DATA}/Qwen3-ASR-official", f"paths.model={DATA}/qwen3_asr_weights"]
RECIPES = {
    "train_smoke": [
        f"paths.output={DATA}/qwen3-asr-phase2-smoke",
        f"paths.buckets={PHASE2}/buckets",
    ],
    "train_series": [
        f"paths.output={DATA}/qwen3-asr-phase2-bench",
        f"paths.train_file={PHASE2}/train.parquet",
    ],
}


def dry_run(ws, job, *args):
    """(cwd, environment, argv) of each command."""
    commands = []
    for line in ws.mltrace(job, "dry_run=true", *args).stdout.splitlines():
        if words := shlex.split(line, comments=True):
            assert [words[0], *words[2:4]] == ["cd", "&&", "env"]
            start = next(n for n, word in enumerate(words) if n > 3 and "=" not in word)
            commands.append(
                (words[1], dict(w.split("=", 1) for w in words[4:start]), words[start:])
            )
    assert not (ws.path / "outputs").exists()
    assert not (ws.path / "mlflow.db").exists()
    return commands


def unordered(args):
    return args[:3], sorted(zip(args[3::2], args[4::2], strict=True))


def recipe(ws, name):
    ws.write("project/finetuning/qwen3_asr_sft_phase2.py", "")
    return [f"experiment={name}", "paths.project=project", *SHARED, *RECIPES[name]]


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_give_the_scripts_commands(ws, name):
    ws.env["PYTHONPATH"] = "/inherited"
    golden = (FIXTURES / "golden" / f"{name}.jsonl").read_text().splitlines()
    commands = dry_run(ws, "train", *recipe(ws, name))
    for (cwd, env, argv), expected in zip(commands, map(json.loads, golden), strict=True):
        assert cwd == str(ws.path / "project")
        assert env == {"PYTHONUNBUFFERED": "1", **expected["env"]}
        assert argv[:3] == [PYTHON, "-m", "torch.distributed.run"]
        assert unordered(argv[3:]) == unordered(expected["args"])


def flag_groups(words):
    """Each program in order, with its flags in any order."""
    groups = re.split(r" (?=--)", shlex.join(words))
    return [groups[0], *sorted(groups[1:])]


def test_the_serving_recipe_gives_the_scripts_commands(ws):
    ws.replay_ncu()
    for program in ("sglang", "python"):
        ws.write(f"env/bin/{program}", "").chmod(0o755)
    paths = [f"paths.{name}=/path/to/{name}" for name in ("root", "model", "media_bin")]
    commands = dry_run(ws, "serve", "experiment=h3_flash_ncu", f"paths.env={ws.path}/env", *paths)
    golden = (FIXTURES / "golden" / "serve_under_ncu.jsonl").read_text()
    golden = golden.replace("/path/to/env", f"{ws.path}/env").replace("/ncu/server", "/report")
    # The script's own folder for outputs would make sglang refuse the client's perf dumps.
    golden = golden.replace("@OUT@/outputs", "@OUT@")
    # The script listens on all interfaces, though its clients are local.
    golden = golden.replace("0.0.0.0", "127.0.0.1")
    for (_, env, argv), expected in zip(
        commands, map(json.loads, golden.splitlines()), strict=True
    ):
        if expected["part"] == "client":
            assert argv == [f"{ws.path}/env/bin/python", *expected["args"]]
            continue
        assert env == {"PATH": f"/path/to/media_bin:{ws.env['PATH']}", **expected["env"]}
        ours, theirs = argv[1:], [*expected["args"], "--strict-ports"]
        at = ours.index(f"{ws.path}/env/bin/sglang")
        for part in (slice(at), slice(at, None)):
            assert flag_groups(ours[part]) == flag_groups(theirs[part])


def test_the_llm_preset_is_passive_and_on_loopback(ws):
    preset = ("server=sglang_llm", "paths.model=m", "paths.sglang=/bin/true", "replicas=2")
    _, _, (_, env, argv), _ = dry_run(ws, "serve", *preset)
    assert env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] == "0"
    assert " ".join(argv).endswith("--host 127.0.0.1 --port 30010 --nccl-port 30015")


def test_replicas_of_different_sizes_share_no_gpu(ws):
    ws.replay_gpus(gpus=8)
    sizes = ("replicas.a.gpus=2", "replicas.b.gpus=1", "replicas.c.gpus=4")
    servers = dry_run(ws, "serve", "profiler=none", *sizes)[::2]
    assert [env["CUDA_VISIBLE_DEVICES"] for _, env, _ in servers] == ["0,1", "2", "3,4,5,6"]


def test_only_the_last_arm_of_the_series_may_run_out_of_memory(ws):
    shown = ws.mltrace("train", *recipe(ws, "train_series"), "--cfg", "job").stdout
    assert ["allow:\n- oom" in arm for arm in shown.split("---\n")] == [False] * 4 + [True]
    assert len(dry_run(ws, "train", *recipe(ws, "train_series"), "arm=glob(*ro)")) == 2


def test_the_profile_recipe_passes_its_arguments_on(ws):
    ((cwd, _, argv),) = dry_run(
        ws,
        "run",
        "experiment=profile_command",
        "paths.project=.",
        "--",
        "--max-steps=20",
        "--devices=1",
    )
    assert cwd == str(ws.path)
    assert argv == ["bash", "scripts/run_stage1_smoke.sh", "--max-steps=20", "--devices=1"]


def test_flags_reach_the_script_as_they_were_typed(ws):
    ws.write("a b.py", "")
    settings = [
        "args.version=1.10",
        "args.bf16=[]",
        "args.sizes=[1e-4,2]",
        "args.x-y=true",
        "lr=null",
    ]
    settings += ["args.note='$(rm x); \"q\"'", "args.batch_size=null", "args.micro=${bs}", "bs=4"]
    ((_, env, argv),) = dry_run(ws, "train", "script='a b.py'", "env.N=007", *settings)
    assert env["N"] == "007"
    assert argv[5:] == [
        *("a b.py", "--max_steps", "100", "--log_steps", "10", "--version", "1.10", "--bf16"),
        *("--sizes", "1e-4", "2", "--x-y", "true", "--note", '$(rm x); "q"', "--micro", "4"),
    ]


def test_a_training_sees_only_the_gpus_that_are_measured(ws):
    ws.replay_gpus(gpus=8)
    for setting, visible in (("nproc=2", "0,1"), ("gpus=[6,3]", "6,3")):
        ((_, env, argv),) = dry_run(ws, "train", setting)
        assert (env["CUDA_VISIBLE_DEVICES"], argv[4]) == (visible, "--nproc_per_node=2")


@pytest.mark.parametrize(
    ("folder", "flags"), [("conf", []), ("my recipes", ["--config-dir", "my recipes"])]
)
def test_recipes_of_the_users_own(ws, folder, flags):
    sweep = "hydra: {mode: MULTIRUN, sweeper: {params: {arm: 'glob(my_*)'}}}"
    ws.write(f"{folder}/experiment/mine.yaml", f"# @package _global_\nsteps: 7\n{sweep}")
    for bs in (2, 3):
        ws.write(f"{folder}/arm/my_{bs}.yaml", f"# @package _global_\nbs: {bs}")
    commands = dry_run(ws, "train", *flags, "experiment=mine")
    assert [argv[6:10] for _, _, argv in commands] == [
        ["--batch_size", bs, "--max_steps", "7"] for bs in "23"
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train stepz=3", "There is no key 'stepz'. Did you mean steps?"),
        ("train +stepz=3", "There is no key 'stepz'"),
        ("train telemetry.rate=3", "There is no key 'telemetry.rate'"),
        ("train bs=abc", "bs: Value 'abc'"),
        ("train -m bs=16,abc", "bs: Value 'abc'"),
        ("train -m bs=16,0", "bs=0 makes no sense"),
        ("train bs=16,32", "Add -m"),
        ("train 'bs=[1'", "Cannot parse bs=[1"),
        ("train bs", "'bs' is not KEY=VALUE"),
        ("train --bs 3", "Unrecognized arguments: --bs"),
        ("train script=absent.py", "script=absent.py is not a file"),
        ("train python=/absent/python", "python=/absent/python is not an interpreter"),
        ("train python=/bin/false", "has no torch"),
        ("train cwd=absent", "cwd=absent is not a folder"),
        ("train nproc=3", "more processes than the job's 2 GPUs"),
        ("train gpus=3", "2 are visible"),
        ("train lr=nan", "lr=nan makes no sense"),
        ("train args.heads=3", "A width of 128 cannot have 3 heads"),
        ("train compile=fast", "compile=fast is unknown"),
        ("train args.layerz=3", "The built-in trainer has no args.layerz"),
        ("train args.text=absent.txt", "args.text=absent.txt is not a file"),
        ("train allow=[omm]", "'omm' is unknown"),
        ("train 'patterns.x=(a'", "patterns.x is not a regular expression"),
        ("train experiment=absent", "Choose from: broken, h3_flash_ncu"),
        ("train experiment=train_smoke", "Add: paths.buckets=... paths.code=..."),
        ("train experiment=broken", "not valid YAML"),
        ("train experiment=lm_large", "has the name of a file that ships"),
        ("train 'name=${absent}'", "name: Interpolation key 'absent' not found"),
        ("train tracking.uri=./mlruns", "is not a store"),
        ("serve replicas=3", "3 replicas need more GPUs than the 2 visible"),
        ("serve replicas=2 port_stride=0", "would both take port 30000"),
        ("serve replicas.a.prots.http=1", "There is no key 'prots'"),
        ("serve ports.http=70000", "is not a port"),
        ("serve client.api=grpc", "client.api=grpc is unknown"),
        ("serve client.args.request=3", "The built-in client has no client.args.request"),
        ("serve server.command=absent-server", "'absent-server' is not an executable"),
        ("serve server=sglang_llm", "Add: paths.model=..."),
        ("attention tp=3", "64 query heads and 4 KV heads do not split 3 ways"),
        ("attention model=gpt9", "model=gpt9 is neither a preset nor a file"),
        ("attention model=conf/experiment/broken.yaml", "Cannot read the model's"),
        ("attention backend=flashinfer", "has no flashinfer"),
        ("attention backend=cudnn gpus=0", "backend=cudnn is unknown without a GPU"),
        ("attention grid.decode_batches=[0,1]", "Give whole numbers from 1"),
        ("attention gpus=2", "times one shard on one GPU"),
        ("attention tp=[]", "The grid has no shape"),
        ("train profiler.survey=true", "Add profiler=ncu"),
        ("serve server.command=true profiler.cache_control=none", "Name the kernel"),
        ("serve client.args.concurrency=0", "client.args.concurrency=0 makes no sense"),
        ("train compare.metric=train/score", "has no known direction"),
        ("compare", "There is nothing to compare"),
        ("compare absent", "There is no"),
        ("compare conf", "conf holds no run"),
        ("inspect absent", "No such file"),
        ("inspect conf/experiment/broken.yaml", "it is no monitor file, trace, ncu report"),
        ("run", "There is no command"),
        ("run -- absent-program", "'absent-program' is not an executable"),
        ("sync absent", "absent is not a folder"),
        ("ui", "Run a job in this folder first"),
    ],
)
def test_bad_input_is_one_line_before_anything_starts(ws, args, message):
    ws.replay_gpus(gpus=2)
    ws.write("conf/experiment/broken.yaml", "a: [")
    ws.write("conf/experiment/lm_large.yaml", "")
    done = ws.mltrace(*shlex.split(args), status=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert [path.name for path in ws.path.iterdir()] == ["conf"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python3 -m pkg.train --config setup.py", "pkg.train"),
        ("env A=1 python -X dev -umpkg.train -m 3", "pkg.train"),
        ("bash -c 'cd x && python -m bench'", "bench"),
        ("python -m torch.distributed.run --nproc 2 -m pkg.train", "pkg.train"),
        ("torchrun --standalone --module pkg.train", "pkg.train"),
        ("python -m torch.distributed.run setup.py -m big", "setup.py"),
        ("python setup.py -m big", "setup.py"),
        ("sort -m big", "sort"),
    ],
)
def test_a_run_is_named_after_its_module(line, name):
    argv = shlex.split(line)
    script = Path("setup.py") if "setup.py" in argv else None
    assert programs.name_of(argv, script, argv[0]) == name
