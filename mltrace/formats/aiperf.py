"""Read aiperf's profile_export.jsonl, which has a line for each request."""

from mltrace.formats.serving import Record, read_records

# The built-in client's name for each of aiperf's metrics. The times are in milliseconds in both.
_FIELDS = {
    "request_latency": "latency_ms",
    "time_to_first_token": "ttft_ms",
    "inter_token_latency": "itl_ms",
    "usage_prompt_tokens": "input_tokens",
    "usage_completion_tokens": "output_tokens",
}


def _request(line: Record) -> Record:
    times, error = line["metadata"], line.get("error")
    request: Record = {"start": times["request_start_ns"] / 1e9}
    if times.get("credit_issued_ns"):
        # aiperf issues a credit at the moment when a request is due.
        request["lag_ms"] = (times["request_start_ns"] - times["credit_issued_ns"]) / 1e6
    if error:
        kind = f"HTTP {error['code']}" if error.get("code") else error.get("type")
        return request | {"error": f"{kind}: {error.get('message', '')[:300]}"}
    metrics = line["metrics"]
    return request | {
        ours: metrics[key]["value"] for key, ours in _FIELDS.items() if key in metrics
    }


def read_requests(text: str) -> list[Record]:
    """Return the requests as the built-in client records them, without aiperf's own warm-up."""
    lines, _ = read_records(text)
    return [_request(line) for line in lines if line["metadata"]["benchmark_phase"] != "warmup"]
