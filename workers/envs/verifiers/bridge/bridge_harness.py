"""A chat loop with the environment's tools and no others, like verifiers' `null` harness but in this process."""

# mypy: disable-error-code="import-not-found, misc"

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]

Json = dict[str, Any]


def opening(data: Any) -> list[Json]:
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *map(message_to_wire, data.prompt or ())]


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        async with AsyncExitStack() as stack:
            http = aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout())
            await stack.enter_async_context(http)
            servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            tools, dispatch, connections = await connect_mcp({"mcpServers": servers}, stack)

            async def post(url: str, body: Json) -> Any:
                async with http.post(url, json=body) as response:
                    # verifiers knows whether that is a stop or a failure.
                    if not response.ok:
                        raise RuntimeError(await response.text())
                    return await response.json()

            async def answer(call: Json) -> Json:
                name, arguments = call["function"]["name"], _parsed(call["function"]["arguments"])
                result = {"role": "tool", "tool_call_id": call["id"], "name": name}
                if tool_interception_url:
                    asked = {"tool_call_id": call["id"], "name": name, "arguments": arguments}
                    verdict = await post(tool_interception_url, asked)
                    if verdict["action"] == "stop":
                        raise RuntimeError(verdict["reason"])
                    if verdict["action"] == "deny":
                        return dict(verdict["message"])
                if name not in dispatch:
                    return result | {"content": f"error: unknown tool {name!r}"}
                if not isinstance(arguments, dict):
                    return result | {"content": "error: the arguments must be a JSON object"}
                return result | {"content": await call_mcp(connections, dispatch, name, arguments)}

            messages = opening(data)
            while True:
                request = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                reply = (await post(f"{endpoint}/chat/completions", request))["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(0, "", "")
                messages += [reply, *[bound_tool_message(await answer(call)) for call in reply["tool_calls"]]]


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments
