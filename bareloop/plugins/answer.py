"""The built-in plugin behind `output_type`."""

from typing import Any

from attrs import evolve

from bareloop.output import TurnOutput
from bareloop.plugins.plugin import Plugin
from bareloop.protocols import Ask, Reply, Request, TurnLink
from bareloop.tools.answers import answer_schema, parse_answer


class TypedAnswer(Plugin):
    def __init__(self, turn: TurnLink) -> None:
        self._turn = turn
        self._schema = answer_schema(turn.output_type)

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(evolve(request, output_schema=self._schema))

    async def review(self, output: TurnOutput[Any]) -> str | None:
        try:
            self._turn.value = parse_answer(output.text, self._turn.output_type)
        except ValueError as problem:
            return f"Your answer is invalid: {problem}\nAnswer again, with only the JSON object."
        return None
