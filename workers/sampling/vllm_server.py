"""A vLLM server that someone else runs, and that can read the stage's folder."""

import json
import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from workers.stage.errors import StageError

HOW_TO_SERVE = (
    "Start the server with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora --max-lora-rank RANK "
    "--logprobs-mode processed_logprobs --generation-config vllm"
)
_REPLY_SECONDS = 3600
_ADMINISTRATION_SECONDS = 120


class Server:
    def __init__(self, url: str, owner: str, max_length: int, batch_size: int | None) -> None:
        """The names of this client's adapters start with `owner`."""
        self._url, self._owner, self._max_length = url, owner, max_length
        self._pool = ThreadPoolExecutor(batch_size or 128)
        self._base = ""
        self._adapter: str | None = None

    def start(self) -> None:
        try:
            models = self._ask("models")["data"]
            base = next(model for model in models if not model.get("parent"))
        except (KeyError, TypeError, StopIteration):
            raise StageError(f"{self._url} serves no model. {HOW_TO_SERVE}") from None
        if (limit := base.get("max_model_len")) and limit < self._max_length:
            raise StageError(
                f"the vLLM server at {self._url} takes {limit} tokens, and max_length is {self._max_length}. "
                "Lower max_length, or raise the server's --max-model-len."
            )
        self._base = base["id"]
        for model in models:
            if model["id"].startswith(self._owner):  # Left by an attempt that was killed.
                self._unload(model["id"])

    def load(self, name: str, folder: Path) -> None:
        self._ask("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        old, self._adapter = self._adapter, name
        if old:
            self._unload(old)

    def sample(self, prompts: list[list[int]], parameters: list[dict[str, Any]]) -> list[tuple[list[int], list[float]]]:
        def complete(prompt: list[int], own: dict[str, Any]) -> tuple[list[int], list[float]]:
            body = {"model": self._adapter or self._base, "prompt": prompt, **own}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            (choice,) = self._ask("completions", body, _REPLY_SECONDS)["choices"]
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        return list(self._pool.map(complete, prompts, parameters))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._adapter:
            with suppress(StageError):
                self._unload(self._adapter)

    def _unload(self, name: str) -> None:
        self._ask("unload_lora_adapter", {"lora_name": name})

    def _ask(self, route: str, body: dict[str, Any] | None = None, seconds: float = _ADMINISTRATION_SECONDS) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/v1/{route}", data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as response:
                text = response.read()
            return None if route.endswith("lora_adapter") else json.loads(text)
        except urllib.error.HTTPError as error:
            cause = f"{error.code} {error.read(500).decode(errors='replace')}"
        except (OSError, HTTPException, ValueError) as error:
            cause = str(error)
        raise StageError(
            f"the vLLM server at {self._url} failed on /v1/{route}: {cause}\n{HOW_TO_SERVE}\n"
            "It must see the stage's folder at the same path. If it wants a key, set VLLM_API_KEY."
        )
