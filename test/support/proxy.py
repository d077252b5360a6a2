"""A proxy before a test's server, which counts calls and can fail them."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextlib.contextmanager
def proxy(target):
    """`intercept(number, body)` sees each POST. It may give a status, "drop" or an editor."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.connections.add(self.client_address)
            server.keys.add(self.headers.get("Authorization"))
            verdict = None
            if body:
                server.calls.append(body)
                verdict = server.intercept(len(server.calls), body)
            if verdict == "drop":
                self.close_connection = True
                return
            status, content = verdict, b"{}"
            if not isinstance(verdict, int):
                reply = client.request(self.command, self.path, content=body)
                status, content = reply.status_code, (verdict or bytes)(reply.content)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = relay

        def log_message(self, *args):
            pass

    headers = {"Content-Type": "application/json", "Connection": "close"}
    with (
        httpx.Client(base_url=target, headers=headers, timeout=300) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.calls, server.connections, server.keys = [], set(), set()
        server.intercept, server.block_on_close = lambda number, body: None, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
