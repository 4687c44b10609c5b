"""A small client that sends warm-up requests, then measured ones, and writes a JSON line for each.

It needs only the standard library. For arrival rates and real data sets, use a benchmark tool.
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

APIS = ["attention", "completions", "chat", "video"]
# The default of --tokens, by the server's device.
# On an H100, 41,856 tokens launch flash attention with the grid (327, 1, 28).
ATTENTION_TOKENS = {"cuda": [1024, 2048, 41856], "cpu": [128, 256]}
POLL_S = 0.2
# The fields of a chat's chunk that hold generated tokens.
OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
# The server is on this machine, so any proxy in the environment is ignored.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--api", choices=APIS, required=True)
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
    """Yield the server-sent events of a response. Not every server ends them with [DONE]."""
    for line in response:
        field, _, data = line.partition(b":")
        if field == b"data" and data.strip() != b"[DONE]":
            yield json.loads(data)


def http_error_text(error: urllib.error.HTTPError) -> str:
    return f"HTTP {error.code}: {error.read(300).decode(errors='replace')}"


class Driver:
    """Sends requests.

    Each value of --api has a method of the same name. It takes the request's name, sends the
    request, and returns what it measured.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.numbers = itertools.count(1)
        self.perf_dump_refused = False
        if args.api in ("completions", "video") and isinstance(args.body.get("prompt"), str):
            # If it stayed in the body, it would replace each request's numbered prompt.
            args.prompt = args.body.pop("prompt")
        if args.api == "attention" and not args.tokens:
            args.tokens = ATTENTION_TOKENS[self.call("/info")["device"]]
        if args.api in ("completions", "chat") and not (args.model or "model" in args.body):
            models = self.call("/v1/models")["data"]
            if not models:
                sys.exit("The server lists no model. Set client.args.model.")
            args.model = models[0]["id"]

    def open(self, path: str, body: Record | None = None) -> HTTPResponse:
        """Send a POST if there is a body, and otherwise a GET. --body is added to every body."""
        headers = {"Content-Type": "application/json"}
        if self.args.api_key:
            headers["Authorization"] = f"Bearer {self.args.api_key}"
        data = None if body is None else json.dumps(body | self.args.body).encode()
        request = urllib.request.Request(self.args.url + path, data, headers)
        response: HTTPResponse = OPENER.open(request, timeout=self.args.timeout_s)
        return response

    def call(self, path: str, body: Record | None = None) -> Any:
        """Send a request, and return the JSON of its response."""
        with self.open(path, body) as response:
            return json.load(response)

    def attention(self, _name: str) -> Record:
        answers = [self.call("/attention", {"tokens": tokens}) for tokens in self.args.tokens]
        if not all(answer["finite"] for answer in answers):
            raise ValueError("the output is not finite")
        return {"compute_ms": sum(answer["compute_ms"] for answer in answers)}

    def prompt(self) -> str:
        """Return the prompt, with a new number in front.

        If two prompts started alike, the server's cache would skip the prefill or text encoding.
        """
        return f"{next(self.numbers)} {self.args.prompt}"

    def completions(self, _name: str) -> Record:
        return self.stream("/v1/completions", {"prompt": self.prompt()})

    def chat(self, _name: str) -> Record:
        messages = [{"role": "user", "content": self.prompt()}]
        return self.stream("/v1/chat/completions", {"messages": messages})

    def stream(self, path: str, body: Record) -> Record:
        """Stream a completion, and return its time to the first token and its token rate."""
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
                    # A chat's first chunk has only the role, and does not count as a token.
                    delta = choice.get("delta") or {}
                    if choice.get("text") or any(map(delta.get, OUTPUT_FIELDS)):
                        arrivals.append(time.perf_counter())
        if not finished:
            raise ValueError("the stream ended before the answer did")
        record: Record = {"ttft_ms": 1000 * (arrivals[0] - start)} if arrivals else {}
        # A chunk can hold several tokens, so only the server's count is reliable.
        tokens = usage.get("completion_tokens")
        if tokens:
            record |= {"output_tokens": tokens, "input_tokens": usage.get("prompt_tokens")}
            # The rate assumes that the first chunk held one token. It is left out if the chunks are
            # so large that this would make it more than 5% too high.
            if len(arrivals) > 1 and tokens / len(arrivals) - 1 <= 0.05 * (tokens - 1):
                record["tokens_per_s"] = (tokens - 1) / (arrivals[-1] - arrivals[0])
        return record

    def submit_video(self, name: str) -> Any:
        """Start a video job, and ask the server to dump the times of its stages to a file.

        sglang refuses a dump outside its --output-path. Videos are then timed without one.
        """
        body = {"prompt": self.prompt()} | ({"model": self.args.model} if self.args.model else {})
        if not self.perf_dump_refused:
            dump = self.args.out / "perf" / f"{name}.json"
            try:
                return self.call("/v1/videos", body | {"perf_dump_path": str(dump)})
            except urllib.error.HTTPError as error:
                reason = http_error_text(error)
                if error.code != 400 or "perf_dump_path" not in reason:
                    raise ValueError(reason) from error
                self.perf_dump_refused = True
        return self.call("/v1/videos", body)

    def video(self, name: str) -> Record:
        """Start a video job, and poll until it has ended."""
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
        """Send and time one request. If it fails, its record has an "error" and no latency."""
        record: Record = {"name": name, "warmup": name.startswith("warmup")}
        start = time.perf_counter()
        try:
            record |= getattr(self, self.args.api)(name)
            record["latency_ms"] = 1000 * (time.perf_counter() - start)
        except urllib.error.HTTPError as error:
            record["error"] = http_error_text(error)
        except (OSError, HTTPException, ValueError, KeyError) as error:
            record["error"] = f"{type(error).__name__}: {error}"
        return record


def main() -> None:
    args = argument_parser().parse_args()
    driver = Driver(args)
    results = args.out / "results.jsonl"
    with results.open("w") as file, ThreadPoolExecutor(args.concurrency) as pool:

        def save(record: Record) -> Record:
            """Write a record to the results and to the log. Exit if its request failed."""
            for stream in (file, sys.stdout):
                print(json.dumps(record), file=stream, flush=True)
            if "error" in record:
                pool.shutdown(wait=False, cancel_futures=True)
                sys.exit(f"{record['name']} failed: {record['error']}")
            return record

        for n in range(args.warmup):
            save(driver.request(f"warmup_{n}"))
        start = time.perf_counter()
        names = [f"request_{n}" for n in range(args.requests)]
        records = [save(record) for record in pool.map(driver.request, names)]
        seconds = time.perf_counter() - start
        summary = {"completed": len(records), "duration": seconds}
        summary["request_throughput"] = len(records) / seconds
        if records and all("output_tokens" in record for record in records):
            summary["output_throughput"] = sum(r["output_tokens"] for r in records) / seconds
        save(summary)


if __name__ == "__main__":
    main()
