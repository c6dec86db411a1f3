"""Serves one report on loopback, made anew as its sweeps go on. It serves no file, and changes nothing."""

import contextlib
import hashlib
import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer

from orchestrator.errors import UsageError
from orchestrator.records import Manifest
from orchestrator.report.page import Content, content_of, page_of

# Any port, for `ssh -L`. Another name is a web page whose own name has been pointed at this machine.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE | re.ASCII)
_LEAST_REST_SECONDS = 1.0
# So a large page takes at most a fifth of one core from the sweep.
_REST_PER_SECOND_OF_WORK = 4
Subjects = Callable[[], list[Manifest | Path]]


class LiveReport:
    """Made only when a page asks, so it costs nothing while nobody reads."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects, self._lock = subjects, threading.Lock()
        self._make(subjects())

    def current(self) -> tuple[Content, str]:
        """The content, made anew if it is out of date, and its version."""
        with self._lock:
            if time.monotonic() >= self._fresh_until:
                subjects = self._subjects()
                # Metrics and other runs' files grow while the manifests stay the same.
                if subjects != self._shown or any(isinstance(s, Path) or s["status"] == "running" for s in subjects):
                    self._make(subjects)
            return self._content, self._version

    def _make(self, subjects: list[Manifest | Path]) -> None:
        started = time.monotonic()
        self._content, self._shown = content_of(subjects), subjects
        self._version = f'"{hashlib.sha256(self._content.html.encode()).hexdigest()}"'
        ended = time.monotonic()
        self._fresh_until = ended + max(_LEAST_REST_SECONDS, _REST_PER_SECOND_OF_WORK * (ended - started))


class ReportServer(ThreadingHTTPServer):
    def __init__(self, report: LiveReport, port: int) -> None:
        self.report = report
        super().__init__(("127.0.0.1", port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own asks DNS for the machine's name.

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The tab was closed.
            super().handle()

    def do_GET(self) -> None:
        if not _LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            return self._send(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1.")
        if (path := self.path.partition("?")[0]) not in ("/", "/content"):
            return self._send(HTTPStatus.NOT_FOUND, "Only the report is served here, at /.")
        try:
            content, version = self.server.report.current()
        except (UsageError, OSError) as error:
            return self._send(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if path == "/":
            return self._send(HTTPStatus.OK, page_of(content, version), "text/html")
        if self.headers.get("If-None-Match") == version:
            return self._send(HTTPStatus.NOT_MODIFIED, "", version=version)
        return self._send(HTTPStatus.OK, content.html, version=version)

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain", version: str | None = None) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "Content-Security-Policy": "frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
        }
        for name, value in (headers | ({"ETag": version} if version else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """A line every two seconds would bury the address."""
