"""An editor written with the official SDK: `sdk_editor.py COMMAND...` prints what it saw."""

import asyncio
import json
import os
import sys

import acp
from acp import schema

seen = []
streaming = asyncio.Event()


def text(words):
    return schema.TextContentBlock(type="text", text=words)


class Editor:
    async def session_update(self, session_id, update, **_):
        words = getattr(getattr(update, "content", None), "text", None)
        seen.append([update.session_update, words or update.status])
        if words == "Once upon":
            streaming.set()

    async def request_permission(self, session_id, tool_call, options, **_):
        seen.append(["asked", tool_call.title])
        (option,) = [each.option_id for each in options if each.kind == "allow_once"]
        outcome = schema.AllowedOutcome(outcome="selected", option_id=option)
        return schema.RequestPermissionResponse(outcome=outcome)


async def main():
    async with acp.spawn_agent_process(Editor(), *sys.argv[1:], env=os.environ) as (agent, _):
        hello = await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        seen.append([hello.agent_info.name, hello.agent_capabilities.load_session])
        session = (await agent.new_session(cwd=os.getcwd(), mcp_servers=[])).session_id
        answer = await agent.prompt(session_id=session, prompt=[text("Write")])
        seen.append(["answer", answer.stop_reason])
        turn = asyncio.create_task(agent.prompt(session_id=session, prompt=[text("Tell")]))
        await streaming.wait()
        await agent.cancel(session_id=session)
        seen.append(["answer", (await turn).stop_reason])
        await agent.load_session(cwd=os.getcwd(), session_id=session, mcp_servers=[])
        await agent.close_session(session_id=session)
    print(json.dumps(seen))


asyncio.run(main())
