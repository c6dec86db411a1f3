"""A judge on loopback that is a program. Run as a script, it is a sweep's service."""

import json
import sys
import threading
import zlib
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.workers.provider import Handler, Provider, completion


def case(request):
    return json.loads(request["messages"][-1]["content"])


def label(request):
    return request["messages"][0]["content"].rpartition("\n")[2].removesuffix(": N")


def verdict(request, score):
    return completion(f"My reasons.\n{label(request)}: {score}")


def by_checksum(request):
    """Any two replies are likely to differ, even a miniature's."""
    return verdict(request, zlib.crc32(json.dumps(case(request)["reply"]).encode()) % 11)


class ListingHandler(Handler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": name} for name in self.server.models]}).encode())

    def do_POST(self):
        assert self.path == "/v1/chat/completions"
        super().do_POST()


class StandIn(Provider):
    def __init__(self, port=0):
        ThreadingHTTPServer.__init__(self, ("127.0.0.1", port), ListingHandler)
        self.script, self.requests, self.closing = [], [], threading.Event()
        self.otherwise, self.models = by_checksum, ["listed"]

    def args(self, **changes):
        """Each call costs $0.0003."""
        url = f"http://127.0.0.1:{self.server_port}"
        return {"url": url, "rubric": "Is it kind?", "price_in": 2, "price_out": 10} | changes


@contextmanager
def running_judge():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


if __name__ == "__main__":
    StandIn(int(sys.argv[1])).serve_forever()
