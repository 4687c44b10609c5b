"""A small attention service: an HTTP server, and a worker process that owns the GPU.

GET /health is 200 once the worker is ready, and does no GPU work. GET /info gives the device.
POST /attention with {"tokens": N} runs SDPA's flash back end on a [1, 28, N, 128] input.
POST /start_profile and /stop_profile profile the worker. They take sglang's arguments.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

HEADS, HEAD_SIZE = 28, 128


def start_profile(settings: dict[str, Any], running: ExitStack) -> None:
    """Start a profiler, which stops when `running` is closed."""
    import torch

    if settings.get("activities") == ["CUDA_PROFILER"]:
        if torch.cuda.is_available():
            running.enter_context(torch.cuda.profiler.profile())
        return
    folder = Path(settings.get("output_dir", "."))
    folder.mkdir(parents=True, exist_ok=True)
    profiler = torch.profiler.profile(record_shapes=bool(settings.get("record_shapes")))
    running.callback(profiler.export_chrome_trace, str(folder / "worker.trace.json.gz"))
    running.enter_context(profiler)


def work(requests: "Connection[Any, Any]") -> None:
    """Run the worker: send the device's name once ready, then answer requests until a None."""
    # Only the worker imports torch, so the HTTP server answers while the worker is still loading.
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    generator = torch.Generator(device).manual_seed(0)
    # This initialises CUDA before the worker says that it is ready.
    torch.zeros(1, device=device)
    requests.send(device)

    def attend(tokens: int) -> dict[str, object]:
        shape = (3, 1, HEADS, tokens, HEAD_SIZE)
        query, key, value = torch.randn(shape, device=device, dtype=dtype, generator=generator)
        start = time.perf_counter()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        # Reading the value waits for the GPU.
        finite = bool(output[0, 0, 0, 0].isfinite())
        return {"finite": finite, "compute_ms": 1000 * (time.perf_counter() - start)}

    profiler, steps_left = ExitStack(), 0
    for route, body in iter(requests.recv, None):
        answer = {}
        if route == "/attention":
            with torch.profiler.record_function(f"step[ATTENTION tokens={body['tokens']}]"):
                answer = attend(body["tokens"])
            steps_left -= 1
        if route != "/attention" or steps_left == 0:
            profiler.close()
        if route == "/start_profile":
            start_profile(body, profiler)
            steps_left = body.get("num_steps") or 0
        requests.send(answer)


class Server(ThreadingHTTPServer):
    worker: "Connection[Any, Any]"
    # None until the worker is ready.
    device: str | None = None
    # The worker takes one request at a time.
    worker_lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def reply(self, status: int, body: object) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self) -> None:
        if self.path in ("/health", "/info"):
            self.reply(200 if self.server.device else 503, {"device": self.server.device})
        else:
            self.reply(404, {"error": f"there is no {self.path}"})

    def do_POST(self) -> None:
        try:
            body = dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (ValueError, TypeError):
            body = {}
        tokens = body.get("tokens")
        is_attention = self.path == "/attention" and type(tokens) is int and tokens > 0
        if not (is_attention or self.path in ("/start_profile", "/stop_profile")):
            self.reply(400, {"error": 'POST {"tokens": N} to /attention'})
        elif not self.server.device:
            self.reply(503, {"error": "not ready"})
        else:
            with self.server.worker_lock:
                self.server.worker.send((self.path, body))
                self.reply(200, self.server.worker.recv())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        # Health checks would flood the log.
        if self.path != "/health":
            super().log_request(code, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    server = Server((args.host, args.port), Handler)
    server.worker, pipe = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(target=work, args=[pipe], daemon=True)
    worker.start()
    pipe.close()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # SIGTERM now raises KeyboardInterrupt, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server.device = server.worker.recv()
        print(f"Serving on {args.host}:{args.port}, with {server.device}", flush=True)
        worker.join()
    except EOFError:
        # The worker died before it was ready.
        worker.join()
    except KeyboardInterrupt:
        # Ask the worker to exit. If it were killed, a profiler could not finish its report.
        server.worker.send(None)
        worker.join(5)
        return
    sys.exit(f"The worker died with status {worker.exitcode}.")


if __name__ == "__main__":
    main()
