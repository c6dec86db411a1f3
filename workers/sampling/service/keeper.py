"""Gives the service its own copy of each adapter.

vLLM reads an evicted adapter from disk again when a request needs it, and dies if it is gone. A stage's folder may go
at any time, with requests still in the engine, and would take every other stage's sampler with it.
"""

import asyncio
import json
import os
import shutil
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from workers.sampling.service.asgi import App, Receive, Scope, Send, forward, read_body, refuse

FOLDER_VARIABLE = "WORKERS_SERVE_ADAPTERS"
_FILES = ("adapter_config.json", "adapter_model.safetensors")
_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@dataclass
class _Copy:
    folder: Path
    requests: int = 0
    """Those that the engine may still hold. One that did not end well counts for good: vLLM aborts it later."""
    unloaded: bool = False


class AdapterKeeper:
    def __init__(self, app: App) -> None:
        self._app, self._folder = app, Path(os.environ[FOLDER_VARIABLE])
        self._copies: dict[str, _Copy] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif scope["path"].rstrip("/") == "/adapters":  # A second way to load, which would make no copy.
            await refuse(send, 404, f"load adapters with {_LOAD}")
        elif (body := await read_body(receive)) is not None:
            await self._post(scope, body, receive, send)

    async def _post(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        fields = _fields(body)
        if scope["path"] == _LOAD:
            await self._load(scope, fields, receive, send)
            return
        unloads = scope["path"] == _UNLOAD
        name = str(fields.get("lora_name" if unloads else "model"))
        pass_on = partial(forward, self._app, scope, body, receive, send)
        if (copy := self._copies.get(name)) is None:
            await pass_on()
            return
        if unloads:
            copy.unloaded |= await pass_on()
        else:
            copy.requests += 1
            if await pass_on():
                copy.requests -= 1
        if copy.unloaded and self._copies.get(name) is copy:
            del self._copies[name]
        if copy.unloaded and not copy.requests:
            await asyncio.to_thread(shutil.rmtree, copy.folder, ignore_errors=True)

    async def _load(self, scope: Scope, fields: dict[str, Any], receive: Receive, send: Send) -> None:
        name, path = fields.get("lora_name"), fields.get("lora_path")
        if not (isinstance(name, str) and isinstance(path, str)):
            await refuse(send, 400, "give the adapter's lora_name and lora_path")
            return
        if name in self._copies:
            await refuse(send, 400, f"{name} is loaded already. Give each version of an adapter a new name")
            return
        # Known before vLLM knows it, so that no request for it goes uncounted.
        copy = self._copies[name] = _Copy(self._folder / uuid.uuid4().hex)
        failed = False

        async def note_failure(message: Any) -> None:
            nonlocal failed
            failed |= message.get("status", 200) != 200
            await send(message)

        try:
            await asyncio.to_thread(_link_or_copy, Path(path), copy.folder)
        except (OSError, ValueError) as error:
            await refuse(note_failure, 400, f"the service cannot take the adapter in {path}: {error}")
        else:
            body = json.dumps(fields | {"lora_path": str(copy.folder)}).encode()
            await forward(self._app, scope, body, receive, note_failure)
        if failed:
            self._copies.pop(name, None)
            await asyncio.to_thread(shutil.rmtree, copy.folder, ignore_errors=True)


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _link_or_copy(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name in _FILES:
        file = (source / name).resolve(strict=True)
        try:
            os.link(file, folder / name)
        except OSError:
            shutil.copyfile(file, folder / name)
