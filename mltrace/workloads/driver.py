"""A small client: sends warm-up requests, then measured ones, and writes a JSON line for each.

It needs only the standard library. For load with arrival rates and data sets, use a benchmark.
"""

import argparse
import itertools
import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# On an H100, 41,856 tokens launch flash attention with the grid (327, 1, 28).
ATTENTION_TOKENS = {"cuda": [1024, 2048, 41856], "cpu": [128, 256]}
POLL_S = 0.2
OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
# The server is on this machine: no proxy.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--api", choices=["attention", "completions", "chat", "video"], required=True
    )
    parser.add_argument("--url", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--prompt", default="Once upon a time, a lighthouse keeper")
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, nargs="+", help="attention: the lengths of a request")
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--body", type=json.loads, default={}, help="JSON to add to each request")
    parser.add_argument("--api_key", default=os.environ.get("SERVER_API_KEY"))
    parser.add_argument("--timeout_s", type=float, default=3600, help="long, for ncu's replays")
    return parser


def events(response: HTTPResponse) -> Iterator[Record]:
    """Server-sent events. Not every server ends with [DONE]."""
    for line in response:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)


def describe(error: urllib.error.HTTPError) -> str:
    return f"HTTP {error.code}: {error.read(300).decode(errors='replace')}"


class Driver:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.numbers = itertools.count(1)
        self.perf_dump_refused = False
        if args.api in ("completions", "video") and isinstance(args.body.get("prompt"), str):
            # Left in the body, it would replace each request's own prompt.
            args.prompt = args.body.pop("prompt")
        if args.api == "attention" and not args.tokens:
            args.tokens = ATTENTION_TOKENS[self.call("/info")["device"]]
        if args.api in ("completions", "chat") and not (args.model or "model" in args.body):
            models = self.call("/v1/models")["data"]
            if not models:
                sys.exit("The server lists no model. Set client.args.model.")
            args.model = models[0]["id"]

    def open(self, path: str, body: Record | None = None) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        if self.args.api_key:
            headers["Authorization"] = f"Bearer {self.args.api_key}"
        data = None if body is None else json.dumps(body | self.args.body).encode()
        request = urllib.request.Request(self.args.url + path, data, headers)
        response: HTTPResponse = OPENER.open(request, timeout=self.args.timeout_s)
        return response

    def call(self, path: str, body: Record | None = None) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def attention(self, _name: str) -> Record:
        answers = [self.call("/attention", {"tokens": tokens}) for tokens in self.args.tokens]
        if not all(answer["finite"] for answer in answers):
            raise ValueError("the output is not finite")
        return {"compute_ms": sum(answer["compute_ms"] for answer in answers)}

    def prompt(self) -> str:
        """Each begins with its own number, or a cache would spare its prefill or text encoding."""
        return f"{next(self.numbers)} {self.args.prompt}"

    def completions(self, _name: str) -> Record:
        return self.stream("/v1/completions", {"prompt": self.prompt()})

    def chat(self, _name: str) -> Record:
        messages = [{"role": "user", "content": self.prompt()}]
        return self.stream("/v1/chat/completions", {"messages": messages})

    def stream(self, path: str, body: Record) -> Record:
        body |= {"model": self.args.model, "max_tokens": self.args.max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: Record = {}
        arrivals, finished = [], False
        start = time.perf_counter()
        with self.open(path, body) as response:
            for event in events(response):
                if event.get("error"):
                    raise ValueError(event["error"])
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    # A chat's first chunk has only the role: it is no token.
                    delta = choice.get("delta") or {}
                    if choice.get("text") or any(map(delta.get, OUTPUT_FIELDS)):
                        arrivals.append(time.perf_counter())
        if not finished:
            raise ValueError("the stream ended before the answer did")
        record: Record = {"ttft_ms": 1000 * (arrivals[0] - start)} if arrivals else {}
        # A chunk can hold several tokens, so only the server's count will do.
        if tokens := usage.get("completion_tokens"):
            record |= {"output_tokens": tokens, "input_tokens": usage.get("prompt_tokens")}
            # The rate takes the first chunk for one token. That must not err by more than 5%.
            if len(arrivals) > 1 and tokens / len(arrivals) - 1 <= 0.05 * (tokens - 1):
                record["tokens_per_s"] = (tokens - 1) / (arrivals[-1] - arrivals[0])
        return record

    def submit_video(self, name: str) -> Any:
        """sglang refuses a perf dump outside its --output-path. The video is timed without one."""
        body = {"prompt": self.prompt()} | ({"model": self.args.model} if self.args.model else {})
        if not self.perf_dump_refused:
            dump = self.args.out / "perf" / f"{name}.json"
            try:
                return self.call("/v1/videos", body | {"perf_dump_path": str(dump)})
            except urllib.error.HTTPError as error:
                reason = describe(error)
                if error.code != 400 or "perf_dump_path" not in reason:
                    raise ValueError(reason) from error
                self.perf_dump_refused = True
        return self.call("/v1/videos", body)

    def video(self, name: str) -> Record:
        job = self.submit_video(name)
        deadline = time.monotonic() + self.args.timeout_s
        while job["status"] not in ("completed", "failed") and time.monotonic() < deadline:
            time.sleep(POLL_S)
            job = self.call(f"/v1/videos/{job['id']}")
        if job["status"] != "completed":
            raise ValueError(job.get("error") or f"the video is {job['status']}")
        record = {key: job.get(key) for key in ("inference_time_s", "peak_memory_mb")}
        return record | ({"perf_dump_refused": True} if self.perf_dump_refused else {})

    def request(self, name: str) -> Record:
        record: Record = {"name": name, "warmup": name.startswith("warmup")}
        start = time.perf_counter()
        try:
            record |= getattr(self, self.args.api)(name)
            record["latency_ms"] = 1000 * (time.perf_counter() - start)
        except urllib.error.HTTPError as error:
            record["error"] = describe(error)
        except (OSError, HTTPException, ValueError, KeyError) as error:
            record["error"] = f"{type(error).__name__}: {error}"
        return record


def main() -> None:
    args = argument_parser().parse_args()
    driver = Driver(args)
    with (
        (args.out / "results.jsonl").open("w") as file,
        ThreadPoolExecutor(args.concurrency) as pool,
    ):

        def keep(record: Record) -> Record:
            for stream in (file, sys.stdout):
                print(json.dumps(record), file=stream, flush=True)
            if "error" in record:
                pool.shutdown(wait=False, cancel_futures=True)
                sys.exit(f"{record['name']} failed: {record['error']}")
            return record

        for n in range(args.warmup):
            keep(driver.request(f"warmup_{n}"))
        start = time.perf_counter()
        names = [f"request_{n}" for n in range(args.requests)]
        records = [keep(record) for record in pool.map(driver.request, names)]
        seconds = time.perf_counter() - start
        summary = {"completed": len(records), "duration": seconds}
        summary["request_throughput"] = len(records) / seconds
        if records and all("output_tokens" in record for record in records):
            summary["output_throughput"] = sum(r["output_tokens"] for r in records) / seconds
        keep(summary)


if __name__ == "__main__":
    main()
