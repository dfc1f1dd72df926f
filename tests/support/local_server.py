"""HTTP servers on this machine that last for one test."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

JUDGE_KEY = "not-a-real-key-123"


class _Handler(BaseHTTPRequestHandler):
    def respond(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def _running(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server, f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serving(answer):
    """Serve `answer(path)`, which returns (status, headers, body). Yield the address and a list of requested paths."""
    paths = []

    class Handler(_Handler):
        def do_GET(self):
            paths.append(self.path)
            self.respond(*answer(self.path))

        do_HEAD = do_GET

    with _running(Handler) as (_, address):
        yield address, paths


class _JudgeHandler(_Handler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        answer = self.server.answer(request)
        if not isinstance(answer, tuple):
            answer = 200, {"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}
        status, body = answer
        headers = {"Content-Type": "application/json", "retry-after-ms": 1, "Location": "/moved"}
        self.respond(status, headers, (body if isinstance(body, str) else json.dumps(body)).encode())


def last_message(request):
    return request["messages"][-1]["content"]


@pytest.fixture
def judge_server(tmp_path, monkeypatch):
    """An OpenAI-compatible endpoint at `.url`, which lists its `.requests`.

    `.answer(request)` returns the reply's text, or (status, body). By default it echoes the last message.
    """
    pytest.importorskip("openai")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CPL_JUDGE_KEY", JUDGE_KEY)
    with _running(_JudgeHandler) as (server, address):
        server.requests, server.answer, server.url = [], last_message, f"{address}/v1"
        yield server
