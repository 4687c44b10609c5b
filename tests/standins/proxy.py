"""A loopback proxy in front of an MLflow server, which makes the faults of a network."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy:
    """`fault(request)` returns None, an HTTP status, "hang" or "drop" (the reply, once stored).

    A dict is sent as the reply, for a request that MLflow's own server does not know.
    """

    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.fault = lambda request: None
        self.requests = []
        self.port = 0
        self._server = None
        self._ending = threading.Event()
        self.up()
        self.uri = f"http://127.0.0.1:{self.port}"

    def up(self):
        self._ending = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.proxy = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def down(self):
        if self._server:
            self._ending.set()
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def hang(self):
        self._ending.wait(120)


class _Handler(BaseHTTPRequestHandler):
    def _relay(self):
        proxy = self.server.proxy
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(self.path)
        fault = proxy.fault(self)
        if fault == "hang":
            proxy.hang()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif isinstance(fault, dict):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(fault).encode())
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
            upstream.request(self.command, self.path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
            upstream.close()
            if fault != "drop":
                self.send_response(reply.status)
                self.send_header("Content-Type", reply.getheader("Content-Type", "text/plain"))
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _relay

    def log_message(self, *args):
        pass
