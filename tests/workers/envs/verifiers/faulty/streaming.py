"""For one task it streams with the client of verifiers' own programs, which cannot be installed without a network."""

import verifiers.v1 as vf
from bridge_harness import ChatHarness, opening
from openai import AsyncOpenAI
from verifiers.v1.harnesses.utils.core import chat

__all__ = ["StreamingHarness"]


class StreamingHarness(ChatHarness):
    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **more):
        if trace.task.data.prompt != "streams":
            return await super().launch(ctx, trace, runtime, endpoint, secret, mcp_urls, data, **more)
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            completion = await chat(client, ctx.model, opening(data), [])
        trace.record_metric("heard", completion.choices[0].message.content == "Yes")
        return vf.ProgramResult(0, "", "")
