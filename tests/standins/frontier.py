"""Stands in for Frontier's attention profiler, as frontier/profiling/attention/main.py.

It plans its grid from its flags as Frontier does, and fills it with the times of one real shape.
FRONTIER_FAULT is "hangs" (and ignores TERM), or "drops", "blanks" or "repeats" a decode row.
"""

import argparse
import csv
import os
import signal
import time
from itertools import product
from pathlib import Path

FAULT = os.environ.get("FRONTIER_FAULT")
LISTS = ["batch_size_list", "decode_kv_cache_size_list", "num_tensor_parallel_workers"]
MIXED = [
    "prefill_batch_sizes",
    "prefill_chunk_sizes",
    "decode_batch_sizes",
    "decode_kv_cache_sizes",
]

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in (*LISTS, *(f"true_mixed_{name}" for name in MIXED)):
    parser.add_argument(f"--{name}", type=int, nargs="+", default=[])
for name in ("output_dir", "device", "models"):
    parser.add_argument(f"--{name}")
parser.add_argument("--max_seq_len", type=int)
args, _ = parser.parse_known_args()

if FAULT == "hangs":
    signal.signal(signal.SIGTERM, lambda *_: print("got TERM"))
    Path("pid").write_text(str(os.getpid()))
    time.sleep(300)

standard, mixed = [], []
for tp in args.num_tensor_parallel_workers:
    # Frontier times both phases in every row, whether they ran or not.
    row = {"time_stats.attn_prefill.median": 0.174, "time_stats.attn_decode.median": 0.033}
    row |= {"num_tensor_parallel_workers": tp, "is_prefill": True, "is_mixed_batch": False}
    row |= {"batch_size": 1, "prefill_chunk_size": 0, "kv_cache_size": 0}
    lengths = [n for n in (*range(32, 1025, 32), *range(1088, 4097, 64)) if n < args.max_seq_len]
    standard += [row | {"prefill_chunk_size": n} for n in (args.max_seq_len, *lengths)]
    for kv, batch in product(args.decode_kv_cache_size_list, args.batch_size_list):
        standard.append(row | {"batch_size": batch, "kv_cache_size": kv, "is_prefill": False})
    for prefills, chunk, decodes, kv in product(*(vars(args)[f"true_mixed_{n}"] for n in MIXED)):
        if prefills + decodes <= 128:
            lists = {
                "prefill_seq_lens": [chunk] * prefills,
                "decode_kv_cache_sizes": [kv] * decodes,
            }
            lists["prefill_kv_cache_sizes"] = [0] * prefills
            mixed.append(row | lists | {"is_true_mixed_batch": True})

last = standard.pop()
blank = last | {"time_stats.attn_decode.median": ""}
standard += {"drops": [], "blanks": [blank], "repeats": [last, last]}.get(FAULT, [last])
folder = Path(args.output_dir, "compute", args.device, args.models)
folder.mkdir(parents=True)
for name, rows in {"": standard, "_true_mixed": mixed, "_combined": standard + mixed}.items():
    with (folder / f"attention{name}.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, rows[-1])
        table.writeheader()
        table.writerows(rows)
