"""Serve a GPT-2 with random weights, to measure capacity and energy on a host without model files.

    mltrace serve 'server.command=python benchmarks/gpt2_server.py --port ${ports.http}' \
        load.concurrency=[1,8,32,96] slo.ttft_ms=500

It streams /v1/completions, runs one batch at a time, and shows its queue under vLLM's names.
"""

import argparse
import json
import os
import queue
import threading
import time
import traceback
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--max_batch", type=int, default=32)
parser.add_argument("--layers", type=int, default=12)
args = parser.parse_args()
GATHER_S = 0.02
CONFIG = GPT2Config(n_layer=args.layers, attn_implementation="eager")
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = GPT2LMHeadModel(CONFIG).to(DEVICE, DTYPE).eval()
waiting, running = [], []


class Request:
    def __init__(self, prompt, max_tokens):
        # Each word is one token.
        self.ids = [zlib.crc32(word.encode()) % CONFIG.vocab_size for word in prompt.split()]
        self.shape = (len(self.ids), max_tokens)
        self.tokens = queue.SimpleQueue()


@torch.inference_mode()
def generate(batch):
    ids, cache = torch.tensor([request.ids for request in batch], device=DEVICE), None
    for _ in range(batch[0].shape[1]):
        output = model.transformer(ids, cache, use_cache=True)
        cache = output[1]
        ids = model.lm_head(output.last_hidden_state[:, -1:]).argmax(-1)
        for request, token in zip(batch, ids[:, 0].tolist(), strict=True):
            request.tokens.put(token)


def run_batches():
    """Batch the oldest request with others of its shape, so that none needs padding."""
    try:
        while True:
            time.sleep(GATHER_S)
            running[:] = [r for r in waiting[:] if r.shape == waiting[0].shape][: args.max_batch]
            for request in running:
                waiting.remove(request)
            if running:
                generate(running)
    except Exception:
        traceback.print_exc()
        os._exit(1)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def begin(self, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def event(self, content):
        self.wfile.write(
            f"data: {json.dumps({'object': 'text_completion'} | content)}\n\n".encode()
        )

    def do_GET(self):
        if self.path == "/metrics":
            self.begin("text/plain")
            self.wfile.write(f"vllm:num_requests_waiting {len(waiting)}\n".encode())
            self.wfile.write(f"vllm:num_requests_running {len(running)}\n".encode())
        else:
            self.begin("application/json")
            self.wfile.write(json.dumps({"data": [{"id": "random-gpt2"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(body["prompt"], body["max_tokens"])
        waiting.append(request)
        self.begin("text/event-stream")
        prompt_tokens, count = request.shape
        for n in range(1, count + 1):
            reason = "length" if n == count else None
            self.event(
                {"choices": [{"text": f" w{request.tokens.get()}", "finish_reason": reason}]}
            )
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        self.event({"choices": [], "usage": usage})


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


generate([Request("a b c", 2)])
print(f"{model.num_parameters():,} parameters on {DEVICE}")
threading.Thread(target=run_batches, daemon=True).start()
Server(("127.0.0.1", args.port), Handler).serve_forever()
