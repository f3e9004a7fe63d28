"""A JSON server on loopback, whose answers a test gives."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HALF = {"message": {"role": "assistant", "content": "The answer is"}}
FAILED_COMPLETIONS = [
    ({"error": {"code": 429, "message": "slow down"}}, "slow down"),
    ({"error": {"code": "overloaded", "message": "too busy"}}, "too busy"),
    ({"error": "no worker"}, "no worker"),
    ({"object": "error", "code": 503, "message": "loading"}, "loading"),
    ({"choices": [_HALF | {"finish_reason": "abort"}]}, "finish_reason abort"),
    ({"choices": [_HALF | {"finish_reason": "error"}]}, "finish_reason error"),
    ({"error": None, "choices": [_HALF | {"error": {"code": 502, "message": "lost"}}]}, "lost"),
]
"""What model APIs send with status 200, and the words that the error should have."""


@contextmanager
def answering(answer, port=0):
    """`answer(path, body, headers)` returns a status, a reply and any headers. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *more = answer(
                self.path, json.loads(sent) if sent else None, self.headers
            )
            self.send_response(status)
            for header in dict(*more).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
