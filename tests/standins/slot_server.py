"""A streaming server whose capacity is known: `--slots` requests at a time, each of a fixed length.

Others wait in a queue, or get HTTP 429 if `--queue` are waiting already. /metrics has vLLM's names.
"""

import argparse
import asyncio
import json
import os
import ssl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--slots", type=int, default=4)
parser.add_argument("--queue", type=int, default=100_000)
parser.add_argument("--prefill_ms", type=float, default=40)
parser.add_argument("--token_ms", type=float, default=10)
parser.add_argument("--dies_above", type=int, default=100_000, help="requests in flight")
parser.add_argument("--certificate", help="a file with the certificate and its key, for TLS")
args = parser.parse_args()
KEY = os.environ.get("REQUIRED_API_KEY")
slots = asyncio.Semaphore(args.slots)
counts = {"waiting": 0, "running": 0}


def reply(writer, status, text):
    head = f"HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len(text)}\r\n\r\n"
    writer.write((head + text).encode())


def send(writer, text):
    writer.write(f"{len(text):x}\r\n{text}\r\n".encode())


async def generate(writer, path, body):
    loop, is_chat = asyncio.get_running_loop(), "chat" in path
    tokens = body.get("max_tokens") or body["max_completion_tokens"]
    prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
    usage = {"prompt_tokens": len(str(prompt).split()), "completion_tokens": tokens}
    kind = {"object": "chat.completion.chunk" if is_chat else "text_completion"}
    token = {"delta": {"content": " word"}} if is_chat else {"text": " word"}
    start = loop.time()
    writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/event-stream\r\n")
    writer.write(b"Transfer-Encoding: chunked\r\n\r\n")
    for n in range(tokens):
        await asyncio.sleep(start + (args.prefill_ms + n * args.token_ms) / 1000 - loop.time())
        if writer.is_closing():
            return
        choice = token | {"index": 0, "finish_reason": "length" if n == tokens - 1 else None}
        send(writer, f"data: {json.dumps(kind | {'choices': [choice]})}\n\n")
    send(writer, f"data: {json.dumps(kind | {'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n")
    send(writer, "")


async def complete(writer, path, body):
    in_flight = sum(counts.values())
    if in_flight >= args.dies_above:
        print("RuntimeError: the scheduler crashed", flush=True)
        os._exit(9)
    if in_flight >= args.slots + args.queue:
        reply(writer, 429, "too many requests")
        return
    counts["waiting"] += 1
    async with slots:
        counts["waiting"] -= 1
        counts["running"] += 1
        await generate(writer, path, body)
        counts["running"] -= 1


async def handle(reader, writer):
    try:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    except asyncio.IncompleteReadError:
        writer.close()
        return
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    path = first.split()[1]
    if KEY and path != "/health" and headers.get("authorization") != f"Bearer {KEY}":
        reply(writer, 401, f"{headers.get('authorization')} is not valid")
    elif body:
        await complete(writer, path, json.loads(body))
    elif path == "/metrics":
        gauges = (f'vllm:num_requests_{key}{{engine="0"}} {n}\n' for key, n in counts.items())
        reply(writer, 200, "".join(gauges))
    else:
        reply(writer, 200, json.dumps({"data": [{"id": "slots"}]}))
    writer.close()


async def main():
    tls = None
    if args.certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(args.certificate)
    server = await asyncio.start_server(handle, "127.0.0.1", args.port, ssl=tls, backlog=2048)
    await server.serve_forever()


asyncio.run(main())
