"""Folders as the five scripts write them, from output recorded on an H100."""

import json
import lzma
import shutil
import subprocess

from tests.helpers import FIXTURES, PYTHON, STANDINS

OLD = FIXTURES / "old"
TRAINED = FIXTURES / "logs" / "h100_hf5_bs16.log"
OUT_OF_MEMORY = FIXTURES / "logs" / "h100_hf5_oom.log"
MONITOR_FILE = OLD / "E1_bs16_nocompile_gpu_trace.csv"
API_KEY = "Zq81xKw7Lm42"
MODEL = "Qwen3-235B-A22B-FP8"
LAUNCH = (
    f"FULL_PROFILE_LAUNCH_ECHO host=node7 gpu=1 model={MODEL} operator=FlashInfer_attention "
    "TP_workers=4,8 batch_sizes=1,2,4,8,16,32,64,96,128 kv_sizes=2048:2175 "
    "true_mixed_prefill_chunk=2048 block=16\n"
)


def put(path, content):
    """`content` is text, or a file to copy, unpacked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif content.suffix == ".xz":
        path.write_bytes(lzma.decompress(content.read_bytes()))
    else:
        shutil.copyfile(content, path)
    return path


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return [(p, p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths]


def series(folder):
    for path in OLD.glob("E?_*"):
        put(folder / path.name, path)
    put(folder / "E1_bs16_nocompile.log", TRAINED)
    put(folder / "E5_bs256_nocompile.log", OUT_OF_MEMORY)
    return folder


def smoke(folder, log=TRAINED):
    put(folder / "logs" / "smoke.log", log)
    put(folder / "logs" / "gpu_trace.csv", MONITOR_FILE.read_text() * 2)
    return folder


def profile(folder, log=TRAINED):
    put(folder / "gpu_profile_20261225_090717.csv", OLD / "gpu_profile.csv")
    put(folder / "training_profile_20261225_090718.txt", log)
    return folder


def attention(folder, complete=True):
    flags = (
        f"--device h20 --models {MODEL} --max_seq_len 2176 --num_tensor_parallel_workers 4 8 "
        "--batch_size_list 1 2 4 8 16 32 64 96 128 "
        "--decode_kv_cache_size_list 2048 2064 2080 2096 2112 2128 2144 2160 2175 "
        "--true_mixed_prefill_batch_sizes 1 2 4 7 --true_mixed_prefill_chunk_sizes 2048 "
        "--true_mixed_decode_batch_sizes 1 2 4 8 16 32 64 96 124 127 "
        "--true_mixed_decode_kv_cache_sizes 2048 2112 2175"
    )
    command = [PYTHON, STANDINS / "frontier.py", "--output_dir", folder / "profiles"]
    subprocess.run([*command, *flags.split()], check=True)
    failed = f"{LAUNCH}START_UTC=2026-07-15T08:00:00Z\nRuntimeError: CUDA out of memory\n"
    last = (
        f"{LAUNCH}START_UTC=2026-07-16T10:00:00Z\n0, A100, 9 MiB, 0 %\n1, NVIDIA H20, 0 MiB, 0 %\n"
    )
    if complete:
        last += "END_UTC=2026-07-16T10:06:40Z\nT0_FULL_ATTENTION_PROFILE_COMPLETE\n"
    put(folder / "logs" / "profile.log", failed + last)
    put(folder / "provenance" / "source.sha256", f"{'0' * 64}  run.sh\n")
    return folder


def _dmon():
    """The recorded GPU as GPUs 2 and 3; 0 and 1 draw 77 W and stay idle."""
    lines = (OLD / "nvidia-dmon.log").read_text().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    idle = ["77", *rows[0][4:]]
    samples = ([*r[:2], str(n), *(r[3:] if n > 1 else idle)] for r in rows for n in range(4))
    return "\n".join([*lines[:2], *map("  ".join, samples)]) + "\n"


def serving(folder, ending="clients completed; stopping services"):
    """Two replicas. The second has only its CSV."""
    ncu = FIXTURES / "ncu"
    log = ""
    for number, (cache, capture) in enumerate({"all": "cold", "none": "warm"}.items()):
        own, gpus = (
            folder / "instances" / f"replica_{number}_F3_{cache}",
            (2 * number, 2 * number + 1),
        )
        put(
            own / "command.txt",
            f"env CUDA_VISIBLE_DEVICES={gpus[0]}\\,{gpus[1]} ncu --kernel-name regex:flash_fwd "
            f"--launch-skip 3734 --cache-control {cache} /bin/sglang serve --tp-size 2 "
            f"--log-requests --port 300{number + 1}0 --api-key {API_KEY} \n",
        )
        said = (ncu / f"flash_327_{capture}.log").read_text()
        stop = "Traceback (most recent call last):\nKeyboardInterrupt\n"
        put(own / "server.log", f"using {API_KEY}\n{said}{stop}")
        put(own / "client.log", "done\n")
        requests = ({"warmup": n == 0, "latency_s": 9.0 - 2 * n} for n in range(2))
        put(own / "results.jsonl", "".join(json.dumps(one) + "\n" for one in requests))
        put(own / "outputs" / "video.mp4", "\0")
        put(own / "ncu" / "details.csv", ncu / f"flash_327_{capture}.details.csv.xz")
        log += f"[2026-12-25 09:00:0{number}] start replica={number} scenario=F3 port=1\n"
    first = folder / "instances" / "replica_0_F3_all"
    put(first / "ncu" / "server.ncu-rep", ncu / "flash_327_cold.ncu-rep.xz")
    put(folder / "run.log", f"{log}[2026-12-25 09:08:30] {ending}\n")
    header, card = (OLD / "gpus.csv").read_text().splitlines()
    cards = "".join(f"{n}{card[1:]}\n" for n in range(4))
    put(folder / "metadata" / "gpus.csv", f"{header}\n{cards}")
    put(folder / "metadata" / "date.txt", "2026-12-25T08:59:58,123456789+08:00\n")
    put(folder / "metadata" / "topology.txt", OLD / "topology.txt")
    put(folder / "metadata" / "ncu-version.txt", ncu / "version.txt")
    put(folder / "system" / "nvidia-dmon.log", _dmon())
    return folder
