"""A small client that sends warm-up requests, then measured ones, and writes a JSON line for each.

With --seconds it holds one stage of load instead, in which a failed request is only a result.
For arrival rates and real data sets, mltrace uses aiperf. The API key comes from SERVER_API_KEY.
"""

import argparse
import itertools
import json
import os
import random
import signal
import ssl
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from mltrace.features.serving.load.completions import Field, error_text, measure_answer
from mltrace.features.serving.results import Record
from mltrace.record.secrets.redact import Redactor, find_secrets

APIS = ["attention", "completions", "chat", "video"]
# The default of --tokens, by the server's device.
# On an H100, 41,856 tokens launch flash attention with the grid (327, 1, 28).
ATTENTION_TOKENS = {"cuda": [1024, 2048, 41856], "cpu": [128, 256]}
POLL_S = 0.2
# Only this much of a refusal is read. It is far more than is kept, so that secrets are whole.
MAX_REFUSAL_BYTES = 1 << 16
# In a stage, a stream waits this long after a failed request, so as not to flood the server.
RETRY_S = 0.1
# In a stage, the main thread sleeps for this long at a time, to see how late it wakes up.
TICK_S = 0.05
# Common tokenizers have one token for each of these words.
WORDS = """time year people way day man thing life child world school state family group country
hand part place case week work night point home water room area money story fact month book"""


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--api", choices=APIS, required=True)
    parser.add_argument("--url", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--prompt", default="Once upon a time, a lighthouse keeper")
    parser.add_argument("--prompt_words", type=int, help="send this many random words instead")
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, nargs="+", help="attention: the lengths of a request")
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="keep sending requests for this long")
    parser.add_argument("--first_number", type=int, default=1, help="in front of the first prompt")
    parser.add_argument("--body", type=json.loads, default={}, help="JSON to add to each request")
    parser.add_argument("--timeout_s", type=float, default=3600, help="long, for ncu's replays")
    return parser


def http_error_text(error: urllib.error.HTTPError) -> str:
    try:
        text = error.read(MAX_REFUSAL_BYTES).decode(errors="replace")
    except (OSError, HTTPException):
        # An overloaded server may drop the connection before it has sent its explanation.
        text = error.reason
    return f"HTTP {error.code}: {text}"


class Driver:
    """Sends requests.

    Each value of --api has a method of the same name. It takes the request's name, sends the
    request, and returns what it measured.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.api_key = os.environ.get("SERVER_API_KEY")
        self.redactor = Redactor(find_secrets([dict(os.environ), args.body]))
        # A stage must not repeat the prompts of the stages before it.
        self.numbers = itertools.count(
            random.randrange(10**8) if args.seconds else args.first_number
        )
        # A proxy would be measured with the server, so any in the environment is ignored.
        handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
        if args.url.startswith("https:"):
            # Otherwise each request would load the certificates again.
            handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
        self.opener = urllib.request.build_opener(*handlers)
        self.perf_dump_refused = False
        if args.api in ("completions", "video") and isinstance(args.body.get("prompt"), str):
            # If it stayed in the body, it would replace each request's numbered prompt.
            args.prompt = args.body.pop("prompt")
        if isinstance(args.body.get("stream_options"), dict):
            args.body["stream_options"].setdefault("include_usage", True)
        if args.api == "attention" and not args.tokens:
            args.tokens = ATTENTION_TOKENS[self.call("/info")["device"]]
        if args.api in ("completions", "chat") and not (args.model or "model" in args.body):
            try:
                models = self.call("/v1/models")["data"]
            except OSError as error:
                advice = "Check the URL and SERVER_API_KEY, or set client.args.model."
                sys.exit(f"The server did not list its models ({error}). {advice}")
            if not models:
                sys.exit("The server lists no model. Set client.args.model.")
            args.model = models[0]["id"]

    def open(self, path: str, body: Record | None = None) -> HTTPResponse:
        """Send a POST if there is a body, and otherwise a GET. --body is added to every body."""
        headers = {"Content-Type": "application/json"}
        data = None if body is None else json.dumps(body | self.args.body).encode()
        request = urllib.request.Request(self.args.url + path, data, headers)
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        response: HTTPResponse = self.opener.open(request, timeout=self.args.timeout_s)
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
        if self.args.prompt_words:
            return " ".join(random.choices(WORDS.split(), k=self.args.prompt_words))
        return f"{next(self.numbers)} {self.args.prompt}"

    def completions(self, _name: str) -> Record:
        return self.stream("/v1/completions", {"prompt": self.prompt()})

    def chat(self, _name: str) -> Record:
        messages = [{"role": "user", "content": self.prompt()}]
        return self.stream("/v1/chat/completions", {"messages": messages})

    def fields(self, response: HTTPResponse, start: float) -> Iterator[Field]:
        """Yield the lines of a response as they arrive, until a stage's time limit."""
        for line in response:
            if line.startswith((b"{", b"[")):
                # The server did not stream its answer.
                line = b"data:" + line + response.read()
            seconds = time.perf_counter() - start
            if self.args.seconds and seconds > self.args.timeout_s:
                raise TimeoutError("timed out")
            name, _, value = line.decode(errors="replace").partition(":")
            yield Field(seconds, name, value.strip())

    def stream(self, path: str, body: Record) -> Record:
        """Stream a completion, and return its time to the first token and between its tokens."""
        body |= {"model": self.args.model, "max_tokens": self.args.max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        with self.open(path, body) as response:
            record = measure_answer(self.fields(response, start))
        if not self.args.seconds and (itl_ms := record.pop("itl_ms", None)):
            record["tokens_per_s"] = 1000 / itl_ms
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
            record["error"] = error_text(http_error_text(error), self.redactor)
        except (OSError, HTTPException, ValueError, KeyError) as error:
            record["error"] = error_text(f"{type(error).__name__}: {error}", self.redactor)
        return record


def run_stream(driver: Driver, start: float, end: float) -> list[Record]:
    """Send one request after another, between two times of the monotonic clock."""
    records = []
    time.sleep(max(start - time.monotonic(), 0))
    while time.monotonic() < end:
        record = {"start": time.time()} | driver.request(f"request_{next(driver.numbers)}")
        del record["name"], record["warmup"]
        records.append(record)
        if "error" in record:
            time.sleep(RETRY_S)
    return records


def run_stage(driver: Driver, results: Path) -> None:
    """Hold the concurrency, and let the last requests end. The last line describes the client."""
    count, seconds = driver.args.concurrency, driver.args.seconds
    unix_start, start, cpu_start_s = time.time(), time.monotonic(), time.process_time()
    end = start + seconds
    lags_s: list[float] = []
    # Streams that all connected at the same instant would overflow the server's backlog.
    ramp_s = min(count / 500, seconds / 10)
    with ThreadPoolExecutor(count) as pool:
        starts = [start + ramp_s * n / count for n in range(count)]
        streams = [pool.submit(run_stream, driver, first, end) for first in starts]
        while time.monotonic() < end or not lags_s:
            due = time.monotonic() + TICK_S
            time.sleep(TICK_S)
            lags_s.append(time.monotonic() - due)
        cpu_pct = 100 * (time.process_time() - cpu_start_s) / (time.monotonic() - start)
    lag_ms = 1000 * sum(lags_s) / len(lags_s)
    records = sorted((r for stream in streams for r in stream.result()), key=lambda r: r["start"])
    records.append({"start": unix_start, "client_cpu_pct": cpu_pct, "client_lag_ms": lag_ms})
    results.write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    args = argument_parser().parse_args()
    driver = Driver(args)
    results = args.out / "results.jsonl"
    if args.seconds:
        # Otherwise Ctrl-C would wait for every stream to end.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        run_stage(driver, results)
        return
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
