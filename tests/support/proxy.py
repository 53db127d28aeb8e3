"""Stands between a client and one of the test servers, to record requests and to spoil some of them."""

import http.client
import http.server
import re
import threading
from contextlib import contextmanager, suppress

import pytest

from shardckpt.storage import urls

LOSE_THE_REPLY = "lose the reply"
_LISTING = re.compile(r"list-type=2|comp=list|^GET /storage/v1/b/[^/]+/o\?")


class Proxy(http.server.ThreadingHTTPServer):
    """`interfere(line, headers)` gives None, LOSE_THE_REPLY, or the (status, headers, body) to answer with."""

    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.lines, self.uploaded = upstream_port, [], 0
        self.interfere = lambda line, headers: None

    @property
    def listings(self):
        return list(filter(_LISTING.search, self.lines))

    def once(self, pattern, *outcomes):
        """The next requests that match get these in turn. The list that is returned has those that are left."""
        left = list(outcomes)
        self.interfere = lambda line, _: left.pop(0) if left and re.search(pattern, line) else None
        return left


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        proxy, line = self.server, f"{self.command} {self.path}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.lines.append(line)
        proxy.uploaded += len(body)
        outcome = proxy.interfere(line, self.headers)
        status, headers, content = outcome if isinstance(outcome, tuple) else self.forward(body)
        if outcome == LOSE_THE_REPLY:
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        connection.request(self.command, self.path, body or None, dict(self.headers))
        with connection.getresponse() as reply:
            headers = {name.title(): value for name, value in reply.getheaders()}
            content = reply.read()
        connection.close()
        return reply.status, {k: v for k, v in headers.items() if k not in ("Transfer-Encoding", "Connection")}, content

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def connecting_with(environment):
    """Within the block, this process connects to the clouds anew, with these variables. None unsets one."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
        patch.setattr(urls, "_bucket_storage", urls.cache(urls._bucket_storage.__wrapped__))
        yield


@contextmanager
def in_front_of(server):
    with Proxy(server.port) as proxy, connecting_with(server.environment_for(proxy.server_port)):
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
