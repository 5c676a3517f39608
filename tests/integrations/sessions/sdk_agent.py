"""An agent written with the official SDK. It does what `model.py` does."""

import asyncio

import acp
from acp import schema


def text(words):
    return schema.TextContentBlock(type="text", text=words)


class Agent:
    def on_connect(self, editor):
        self.editor = editor
        self.prompts = []
        self.turn = None

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, cwd, **_):
        return schema.NewSessionResponse(session_id="sdk")

    async def prompt(self, session_id, prompt, **_):
        self.prompts.append(prompt[0].text)
        self.turn = asyncio.create_task(self.play(prompt[0].text))
        await asyncio.wait([self.turn])
        reason = "cancelled" if self.turn.cancelled() else self.turn.result() or "end_turn"
        return schema.PromptResponse(stop_reason=reason)

    async def cancel(self, session_id, **_):
        if self.turn:
            self.turn.cancel()

    async def update(self, kind, name, **fields):
        update = kind(session_update=name, **fields)
        await self.editor.session_update(session_id="sdk", update=update)

    async def say(self, *pieces):
        for piece in pieces:
            await self.update(schema.AgentMessageChunk, "agent_message_chunk", content=text(piece))

    async def announce(self, name, **arguments):
        self.call = {"tool_call_id": f"call_{len(self.prompts)}"}
        fields = {"title": name, "raw_input": arguments, **self.call}
        await self.update(schema.ToolCallStart, "tool_call", **fields)

    async def report(self, status, words=None):
        content = words and [schema.ContentToolCallContent(type="content", content=text(words))]
        fields = {"status": status, "content": content, **self.call}
        await self.update(schema.ToolCallProgress, "tool_call_update", **fields)

    async def play(self, prompt):
        match prompt:
            case "hello":
                await self.update(
                    schema.AgentThoughtChunk, "agent_thought_chunk", content=text("Hm")
                )
                await self.say("Hel", "lo")
            case "recall":
                await self.say(", ".join(self.prompts[-3:]))
            case "long":
                await self.say(*(f"{number} " for number in range(600)))
            case "cut":
                await self.say("Too lo")
                return "max_tokens"
            case "weather":
                await self.say("Checking.")
                await self.announce("weather", city="Lima")
                await self.report("in_progress")
                await self.report("completed", "17 C in Lima")
                await self.say("Done.")
            case "write":
                await self.announce("write_file", path="a.txt", content="a")
                options = [
                    schema.PermissionOption(option_id=kind, name=kind, kind=kind)
                    for kind in ("allow_once", "reject_once")
                ]
                answer = await self.editor.request_permission(
                    session_id="sdk", tool_call=schema.ToolCallUpdate(**self.call), options=options
                )
                await self.report("failed" if "reject" in answer.outcome.option_id else "completed")
                await self.say("Done.")
            case "hang":
                await self.announce("hang")
                await self.report("in_progress")
                await asyncio.Event().wait()
            case "stall":
                await self.say("Once upon")
                await asyncio.Event().wait()
            case "fail":
                raise acp.RequestError.invalid_params()


asyncio.run(acp.run_agent(Agent()))
