"""A server's questions to the user, as waits of the call.

A server that needs input ends the call with its requests and a state that only it can read. Both go
into the note of a `Suspend`, so the answer may come after a restart. The requests are put one at a
time, and when all are answered the call is repeated with the answers and the state.
"""

from contextlib import suppress
from typing import Any

from mcp import types

from bareloop import Deny, Suspend
from bareloop.conversation.text import valid_unicode
from bareloop.tools.corrections import unquote
from bareloop.tools.raw_schemas import reader_for

Note = dict[str, Any]

_YES_OR_NO = {"y": True, "yes": True, "n": False, "no": False}


def note_of(result: types.InputRequiredResult) -> Note:
    requests = []
    for key, request in (result.input_requests or {}).items():
        if not isinstance(request, types.ElicitRequest):
            raise ValueError(f"the server asks for {request.method}, which bareloop does not offer")
        requests.append([key, request.params.model_dump(mode="json", by_alias=True)])
    return {"requests": requests, "responses": {}, "state": result.request_state}


def ask(server: str, note: Note, problem: str = "") -> Suspend:
    """The wait for the first request that has no answer yet."""
    _, request = note["requests"][0]
    lines = [problem, f"The MCP server {server!r} asks: {request['message']}", request.get("url")]
    schema = request.get("requestedSchema", {})
    for name, field in schema.get("properties", {}).items():
        choices = field.get("enum") or [each.get("const") for each in field.get("oneOf", ())]
        kind = " | ".join(map(str, choices)) or field.get("type", "text")
        optional = "" if name in schema.get("required", ()) else ", optional"
        about = field.get("description") or field.get("title") or ""
        lines.append(f"  {name} ({kind}{optional}) {about}".rstrip())
    return Suspend(question=valid_unicode("\n".join(filter(None, lines))), note=note)


def answered(note: Note, answer: object) -> Note:
    """The note once its first request has this answer. A `ValueError` says why it does not fit."""
    (key, request), *rest = note["requests"]
    response: dict[str, Any] = {"action": "accept"}
    schema = request.get("requestedSchema")
    fields = schema.get("properties", {}) if schema else {}
    kinds = [field.get("type") for field in fields.values()]
    is_refusal = answer is None or answer is False or isinstance(answer, Deny)
    if isinstance(answer, str) and kinds != ["string"]:
        answer = _YES_OR_NO.get(answer.strip().lower(), answer if fields else False)
    if is_refusal or (answer is False and kinds != ["boolean"]):
        response = {"action": "decline"}
    elif schema is not None:
        response["content"] = _form(schema, answer)
    return note | {"requests": rest, "responses": note["responses"] | {key: response}}


def _form(schema: dict[str, Any], answer: object) -> Any:
    """The fields, from a dict, its JSON, the value of the only field, or True for the defaults."""
    fields = schema.get("properties", {})
    only = next(iter(fields)) if len(fields) == 1 else None
    kind = fields[only].get("type") if only else None
    if isinstance(answer, str) and kind != "string":
        with suppress(ValueError):
            answer = unquote(answer)
    if answer is True and kind != "boolean":
        answer = {}
    if not isinstance(answer, dict):
        if only is None:
            raise ValueError(f"give a JSON object with the fields {list(fields)}")
        answer = {only: answer}
    form = {name: field["default"] for name, field in fields.items() if "default" in field} | answer
    return reader_for({**schema, "additionalProperties": False}, "the server's question").read(form)
