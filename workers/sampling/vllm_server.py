"""A vLLM server that someone else runs, and that can read the stage's folder."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2

from workers.sampling.sampler import Generation
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

HOW_TO_SERVE = (
    "Start the server with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora --max-lora-rank RANK "
    "--logprobs-mode processed_logprobs --generation-config vllm"
)
_REPLY_SECONDS = 3600
_ADMINISTRATION_SECONDS = 120


class Server:
    def __init__(self, url: str, owner: str, max_length: int, batch_size: int | None) -> None:
        """The names of this client's adapters start with `owner`."""
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # A connection for each request: the server closes idle ones, and may do so just as one is reused.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            follow_redirects=True,
        )
        self._url, self._owner, self._max_length = url, owner, max_length
        self._pool = ThreadPoolExecutor(batch_size or 128)
        self._base = ""
        self._adapter: str | None = None

    def start(self) -> None:
        try:
            models = self._request("models")["data"]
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
        self._request("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        old, self._adapter = self._adapter, name
        if old:
            self._unload(old)

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        def complete(prompt: list[int], own: JsonObject) -> Generation:
            body = {"model": self._adapter or self._base, "prompt": prompt, **own}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            (choice,) = self._request("completions", body, _REPLY_SECONDS)["choices"]
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        return list(self._pool.map(complete, prompts, parameters))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._adapter:
            with suppress(StageError):
                self._unload(self._adapter)
        self._client.close()

    def _unload(self, name: str) -> None:
        self._request("unload_lora_adapter", {"lora_name": name})

    def _request(self, route: str, body: JsonObject | None = None, seconds: float = _ADMINISTRATION_SECONDS) -> Any:
        try:
            method = "GET" if body is None else "POST"
            response = self._client.request(method, f"{self._url}/v1/{route}", json=body, timeout=seconds)
            if response.is_success:
                return None if route.endswith("lora_adapter") else response.json()
            cause = f"{response.status_code} {response.text[:500]}"
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            cause = str(error) or type(error).__name__
        raise StageError(
            f"the vLLM server at {self._url} failed on /v1/{route}: {cause}\n{HOW_TO_SERVE}\n"
            "It must see the stage's folder at the same path. If it wants a key, set VLLM_API_KEY."
        )
