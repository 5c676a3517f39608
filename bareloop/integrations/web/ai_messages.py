"""The AI SDK's UI messages: reading what a page posts, and writing the stored conversation."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator

from bareloop import File, Image, Message, Outcome, Reasoning, Role, Text, ToolCall, ToolResult
from bareloop.integrations.web.actions import Actions, Answer
from bareloop.integrations.web.chat import Call, Exchange, answer_id, message_id, read_chat
from bareloop.integrations.web.content import (
    Json,
    as_text,
    attachment,
    checked_message_id,
    checked_prompt,
    checked_tools,
    encoded,
    input_of,
    objects,
    present,
    sources_of,
)
from bareloop.integrations.web.telling import Send, Teller
from bareloop.integrations.web.wording import Refused, explain, failure_of

_STALE = "This chat has no such call. Reload it."


async def act(body: Json, actions: Actions, teller: Teller) -> Callable[[Send], Awaitable[None]]:
    """Do what the last message asks for, and give the function that tells what comes of it."""
    messages = [body["message"]] if "message" in body else body.get("messages")
    last = next(reversed(objects(messages, "messages")), {})
    trigger = body.get("trigger") or "submit-message"
    if trigger not in ("submit-message", "regenerate-message"):
        raise Refused(400, "trigger must be submit-message or regenerate-message.")
    if last.get("role") not in ("user", "assistant"):
        raise Refused(400, "messages must end with a user message, or with the answer to a call.")
    parts = objects(last.get("parts"), "A message's parts")
    if last["role"] == "assistant":
        return await _answer(last.get("id"), parts, actions, teller)
    id, tools = checked_message_id(last.get("id")), checked_tools(body.get("tools"))
    prompt = checked_prompt(filter(None, map(_content, parts)))
    if trigger == "regenerate-message" or body.get("messageId") == id:
        turn = await actions.ask_again(id, prompt, tools, edit=trigger == "submit-message")
    else:
        turn = await actions.ask(id, prompt, tools)
    return functools.partial(teller.tell_turn, turn)


def _content(part: Json) -> str | Image | File | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "url": str(url)}:
            return attachment(url, part.get("mediaType"), part.get("filename"))
        case {"type": str(kind)} if kind.startswith("data-"):  # The page's own, not the model's.
            return None
    raise Refused(400, "A user message's part is a text with `text`, or a file with a `url`.")


async def _answer(
    id: object, parts: list[Json], actions: Actions, teller: Teller
) -> Callable[[Send], Awaitable[None]]:
    chat = await read_chat(actions.runner, actions.session_id)
    exchange = next((each for each in chat.exchanges if answer_id(each.turn_id) == id), None)
    named = [(str(each["toolCallId"]), each) for each in parts if "toolCallId" in each]
    shown = dict(named)
    rounds = reversed(exchange.rounds if exchange else [])
    calls = next((each for each in rounds if named and named[-1][0] in each), None)
    if exchange is None or calls is None:
        raise Refused(409, _STALE)
    answers: list[tuple[Call, Answer]] = []
    for call in calls.values():
        match part := shown.get(call.call.id, {}):
            case {"state": "approval-responded", "approval": dict(given)}:
                if given.get("id") != call.approval_id:
                    raise Refused(409, _STALE)
                verdict = map(given.get, ("approved", "reason", "editedInput"))
                answers.append((call, actions.verdict(call, *verdict)))
            case {"state": "output-available" | "output-error"} if not call.external:
                if call.pending:
                    raise Refused(400, "This tool runs on the server. Approve or deny its call.")
            case {"state": "output-available"}:
                answers.append((call, ToolResult(call.call.id, as_text(part.get("output")))))
            case {"state": "output-error"}:
                text = as_text(part.get("errorText"))
                answers.append((call, ToolResult(call.call.id, text, Outcome.ERROR)))
    if not answers:
        raise Refused(400, "The last message holds neither a prompt nor the answer to a call.")
    done = [key for key, part in shown.items() if str(part.get("state")).startswith("output-")]
    teller.resume(exchange, answers[0][0].reply, done)
    return functools.partial(teller.tell_rest, await actions.answer(answers))


def ui_messages(exchanges: Iterable[Exchange], *, tool_errors: bool) -> Iterator[Json]:
    for exchange in exchanges:
        prompt = exchange.prompt.parts
        yield {
            "id": message_id(exchange.turn_id),
            "role": "user",
            "parts": [
                {"type": "text", "text": each.text} if isinstance(each, Text) else file_part(each)
                for each in prompt
                if isinstance(each, Text | Image | File)
            ],
        }
        parts = [part for step in exchange.steps for part in _parts(*step, tool_errors)]
        last = next(reversed(exchange.replies), None)
        if last is None or (last.tool_calls and exchange.state not in ("waiting", "running")):
            parts.append({"type": "step-start"})  # Or a page would post its results for ever.
        error = explain(exchange.error) if exchange.state == "error" else None
        yield {
            "id": answer_id(exchange.turn_id),
            "role": "assistant",
            "metadata": present(status=exchange.state, error=error),
            "parts": parts,
        }


def _parts(entry: Message, calls: dict[str, Call], tool_errors: bool) -> Iterator[Json]:
    if entry.role is Role.USER:
        yield steering_part(entry.text)
        return
    parts: list[Json] = [{"type": "step-start"}]
    for part in entry.parts:
        if isinstance(part, ToolCall):
            parts.append(_tool_part(calls[part.id], tool_errors))
        elif isinstance(part, Text | Reasoning) and part.text:
            kind = "text" if isinstance(part, Text) else "reasoning"
            if parts[-1]["type"] != kind:
                parts.append({"type": kind, "text": "", "state": "done"})
            parts[-1]["text"] += part.text
    yield from parts
    yield from enclosures(entry)
    for call in calls.values():
        if call.result:
            yield from files_of(call.result.parts)


def _tool_part(each: Call, tool_errors: bool) -> Json:
    call, result = each.call, each.result
    part = {"type": f"tool-{call.name}", "toolCallId": call.id, "input": input_of(call)}
    part["providerExecuted"] = not each.external
    if result is None:
        if each.pending and not each.external:
            return part | {"state": "approval-requested", "approval": {"id": each.approval_id}}
        return part | {"state": "input-available"}
    if result.outcome is Outcome.DENIED:
        approval = {"id": each.approval_id, "approved": False}
        return part | {"state": "output-denied", "approval": approval}
    if failure := failure_of(result, verbatim=tool_errors or each.external):
        return part | {"state": "output-error", "errorText": failure}
    return part | {"state": "output-available", "output": result.text}


def steering_part(text: str) -> Json:
    return {"type": "data-steering", "data": {"text": text}}


def file_part(part: Image | File) -> Json:
    media_type = part.media_type or "image/*"
    url = part.url or f"data:{media_type};base64,{encoded(part)}"
    name = part.name if isinstance(part, File) else None
    return present(type="file", mediaType=media_type, url=url, filename=name)


def files_of(parts: Iterable[object]) -> Iterator[Json]:
    for part in parts:
        if isinstance(part, Image | File):
            # In a stream, a file has no name.
            yield {key: value for key, value in file_part(part).items() if key != "filename"}


def enclosures(reply: Message) -> Iterator[Json]:
    """A reply's images and sources, which are alike as parts and as events."""
    yield from files_of(reply.parts)
    for each in sources_of(reply):
        if each.url:
            yield present(type="source-url", sourceId=each.url, url=each.url, title=each.title)
        else:
            name = "Source" if each.document is None else f"Document {each.document + 1}"
            title = each.title or name
            yield present(
                type="source-document", sourceId=title, title=title, mediaType="text/plain"
            )
