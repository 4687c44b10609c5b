"""Read an inference server's queue and cache from its Prometheus metrics."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

# mltrace's name for each metric of sglang and vLLM that it reads.
_NAMES = {
    "sglang:num_queue_reqs": "queued",
    "sglang:num_running_reqs": "running",
    "sglang:token_usage": "kv_usage_pct",
    "sglang:cached_tokens_total": "cache_hits",
    "sglang:prompt_tokens_total": "cache_queries",
    "sglang:num_retracted_requests_total": "preemptions",
    "vllm:num_requests_waiting": "queued",
    "vllm:num_requests_running": "running",
    "vllm:kv_cache_usage_perc": "kv_usage_pct",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:prefix_cache_queries_total": "cache_queries",
    "vllm:num_preemptions_total": "preemptions",
}


def read_server_metrics(text: str) -> dict[str, float]:
    """Return the known metrics: the fullest engine's KV usage, and the others summed."""
    # Most of a page is histograms, and parsing them would take CPU time from the client.
    wanted = [line for line in text.splitlines() if line.startswith(tuple(_NAMES))]
    values = defaultdict(list)
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            # The ranks of one tensor-parallel or pipeline-parallel engine serve the same requests.
            is_first = all(sample.labels.get(key, "0") == "0" for key in ("tp_rank", "pp_rank"))
            if sample.name in _NAMES and is_first:
                values[_NAMES[sample.name]].append(sample.value)
    return {k: 100 * max(v) if k == "kv_usage_pct" else sum(v) for k, v in values.items()}
