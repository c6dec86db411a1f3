"""OpenAI-compatible servers on loopback that stand in for specialists. They are programs, not models.

Each can work out the questions of the `quiz` generator, and errs on purpose: seldom in its field, mostly outside it.
"""

import json
import random
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from workers.data.generators.quiz import solve
from workers.envs.router.settings import STAND_IN, Worker

# How often a stand-in's confidence is high when it is right, and low when it is wrong.
_SELF_KNOWLEDGE = 0.7


@dataclass(frozen=True)
class Specialist:
    field: str
    skill: float
    """How often it is right in its field."""
    skill_elsewhere: float
    price: float
    """Made-up dollars for a million tokens."""

    @property
    def model(self) -> str:
        return f"{STAND_IN}-{self.field}"

    def reply(self, prompt: str) -> str:
        """The same question always gets the same answer, so asking again gains nothing."""
        if (solved := solve(prompt)) is None:
            return "I am a stand-in, and know only the quiz task.\nAnswer: unknown\nConfidence: low"
        draw = random.Random(f"{self.field} {solved.question}")
        right = draw.random() < (self.skill if solved.field == self.field else self.skill_elsewhere)
        answer = solved.answer if right else solved.answer + draw.randint(1, 9)
        confident = right == (draw.random() < _SELF_KNOWLEDGE)
        lines = ["I am a stand-in.", f"Answer: {answer}", f"Confidence: {'high' if confident else 'low'}"]
        if proposed := re.search(r"^Proposed answer: (.*)", prompt, re.MULTILINE):
            lines.append(f"Verdict: {'correct' if proposed[1].strip() == str(answer) else 'incorrect'}")
        return "\n".join(lines)


SPECIALISTS = (
    Specialist("math", 0.97, 0.2, 0.8),
    Specialist("words", 0.93, 0.1, 0.3),
    Specialist("units", 0.95, 0.15, 0.4),
)


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        model = {"id": self.server.specialist.model, "object": "model", "created": 0, "owned_by": STAND_IN}
        if self.path == "/v1/models":
            self.send(200, {"object": "list", "data": [model]})
        else:
            self._refuse(404, "serves /v1/models and /v1/chat/completions")

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            model, prompt = request["model"], "\n".join(message["content"] for message in request["messages"])
        except (ValueError, KeyError, TypeError):
            self._refuse(400, "takes a model, and messages whose content is text")
            return
        specialist = self.server.specialist
        if (self.path, model) != ("/v1/chat/completions", specialist.model):
            self._refuse(404, f"serves {specialist.model} at /v1/chat/completions")
            return
        text = specialist.reply(prompt)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(text.split())}
        about = {"id": STAND_IN, "object": "chat.completion", "created": 0, "model": model}
        self.send(200, about | {"choices": [choice], "usage": usage | {"total_tokens": sum(usage.values())}})

    def send(self, status: int, body: Any) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass

    def _refuse(self, status: int, what_it_does: str) -> None:
        self.send(status, {"error": {"message": f"This stand-in {what_it_does}."}})


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, specialist: Specialist, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.specialist = specialist


@contextmanager
def serving(first_port: int = 0) -> Iterator[dict[str, Worker]]:
    """A server for each specialist, on ports in a row. With 0, on any free ports."""
    workers = {}
    with ExitStack() as stack:
        for index, specialist in enumerate(SPECIALISTS):
            server = stack.enter_context(Server(specialist, first_port and first_port + index))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            workers[specialist.field] = Worker(
                model=specialist.model,
                provider=STAND_IN,
                base_url=f"http://127.0.0.1:{server.server_port}/v1",
                price_in=specialist.price,
                price_out=specialist.price,
            )
        yield workers
