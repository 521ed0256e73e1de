"""A scripted OpenAI-compatible server on loopback, to test an agent without a model."""

import http.server
import json
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from rpo.llm.options import LLM

Request = dict[str, Any]  # The body, or a GET's `path` and `query`, with the `authorization`.


class RawResponse(NamedTuple):
    """A response of any `status` and `body`. It asks the client to retry at once."""

    status: int
    body: str


def completion(text: str | None, finish_reason: str = "stop", **fields: Any) -> RawResponse:
    """Returns a chat completion, with other top-level `fields` such as `usage`."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return RawResponse(200, json.dumps({"choices": [choice]} | fields))


class ScriptedServer(http.server.ThreadingHTTPServer):
    """Answers with `script(request)`, and records the `requests`. A token is a word.

    `models` is its list at /v1/models. While that is empty, it reports no identity.
    """

    request_queue_size = 1024

    def __init__(self, script: Callable[[Request], str | RawResponse]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = script, list[Request]()
        self.models: list[dict[str, Any]] = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def llm(self, model: str = "scripted", **options: Any) -> LLM:
        return LLM(model, self.url, **options)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *arguments: Any) -> None:
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: ScriptedServer

    def do_POST(self) -> None:
        self._handle_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def do_GET(self) -> None:
        parts = urlsplit(self.path)
        if parts.path == "/v1/models":
            self._write_response(RawResponse(200, json.dumps({"data": self.server.models})))
        elif parts.path == "/props":  # llama.cpp's, which the client requests with its model list.
            self._write_response(RawResponse(404, ""))
        else:
            self._handle_request({"path": parts.path, "query": dict(parse_qsl(parts.query))})

    def _handle_request(self, request: Request) -> None:
        request["authorization"] = self.headers["Authorization"]
        self.server.requests.append(request)
        reply = self.server.script(request)
        if isinstance(reply, str):
            prompt_tokens = sum(len(message["content"].split()) for message in request["messages"])
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(reply.split())}
            reply = completion(reply, usage=usage)
        self._write_response(reply)

    def _write_response(self, reply: RawResponse) -> None:
        body = reply.body.encode()
        try:
            self.send_response(reply.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # The client has timed out.
            self.close_connection = True

    def log_message(self, *arguments: Any) -> None:
        pass
