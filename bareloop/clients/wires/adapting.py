"""Other ways to ask for what a provider will not take as it is."""

from itertools import zip_longest

from attrs import evolve

from bareloop.clients.wires.data import dumps
from bareloop.clients.wires.memory import Memo
from bareloop.conversation.messages import Message, Role
from bareloop.protocols import Request, ToolSpec

_STAND_IN = ToolSpec("no_tools", "No tool is available now.", {"type": "object", "properties": {}})


def is_forced(request: Request) -> bool:
    return request.tool_choice not in ("auto", "none")


class Orders:
    """Asks in words for a call that the model cannot be forced to make.

    An order keeps its place in later requests, because both the provider's cache and the reasoning
    that answered it are bound to it.
    """

    def __init__(self) -> None:
        self._after: Memo[Message | None] = Memo()

    def added_to(self, request: Request) -> Request:
        given, choice, known = request.messages, request.tool_choice, self._after.values
        if given and is_forced(request):
            tool = (
                f"the tool {choice.name}" if isinstance(choice, ToolSpec) else "one of your tools"
            )
            self._after.put(given[-1], Message(Role.USER, f"Call {tool} now, before you answer."))
            request = evolve(request, tool_choice="auto")
        elif given and id(given[-1]) in known:
            self._after.put(given[-1], None)
        if known.keys().isdisjoint(map(id, given)):
            return request
        messages = []
        for message, following in zip_longest(given, given[1:]):
            messages.append(message)
            stands = following is None or following.role is Role.ASSISTANT
            if stands and (order := known.get(id(message))):
                messages.append(order)
        return evolve(request, messages=tuple(messages))


def with_stand_in(request: Request) -> Request:
    """Some hosts of Claude refuse a history with calls in it unless a tool is declared."""
    tool = Role.TOOL
    if request.tools or not any(message.role is tool for message in request.messages):
        return request
    return evolve(request, tools=(_STAND_IN,), tool_choice="none")


def instructed(request: Request) -> str:
    """The system prompt, with the output schema spelt out for a model that is not held to it."""
    instruction = (
        "Give your final answer as one JSON object and nothing else. It must fit this schema:\n"
        + dumps(request.output_schema)
    )
    return f"{request.system}\n\n{instruction}" if request.system else instruction
