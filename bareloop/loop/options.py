"""The options of a turn: checking them, storing them, and getting them back when it goes on.

What is data goes into the journal, as a `TurnConfigured`. Plugins, an output type and a client are
code, so only the loop that was given them has them. After a restart, the stored schema stands in
for the output type, and the turn refuses to go on until its guarding plugins are given again.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from attrs import evolve, field, frozen

from bareloop.conversation.records import TurnAccount, TurnConfigured
from bareloop.conversation.waits import json_copy
from bareloop.errors import ConfigError
from bareloop.plugins import Plugin, checked, guard_names, overrides
from bareloop.protocols import ApiClient, ToolSpec
from bareloop.support import require_attribute, require_number
from bareloop.tools.answers import schema_to_store
from bareloop.tools.context import find_provided, read_state
from bareloop.tools.definition import Tool
from bareloop.tools.toolset import ToolChoice, ToolSet

_NAMED = "tool:"


@frozen(kw_only=True)
class Options:
    """Those of the latest turn, and `stored` is the part that its journal has."""

    stored: TurnConfigured = field(default=TurnConfigured())
    plugins: Sequence[Plugin] = ()
    output_type: Any = None
    client: ApiClient | None = None

    def updated(
        self,
        account: TurnAccount,
        *,
        timeout: float | None,
        plugins: Iterable[Plugin],
        client: ApiClient | None,
        output_type: object = None,
        metadata: Mapping[str, Any] | None = None,
        tools: Iterable[ToolSpec] = (),
        scheduled: datetime | None = None,
        stores_guards: bool = False,
    ) -> "Options":
        """These options, with those that were given in their place."""
        changes: dict[str, Any] = {"scheduled": scheduled} if scheduled else {}
        require_number("timeout", timeout, optional=True)
        if timeout is not None:
            changes["timeout"] = account.elapsed + timeout if timeout < math.inf else None
        if output_type is not None:
            changes["output_schema"] = schema_to_store(output_type)
        if metadata is not None:
            if not isinstance(metadata, Mapping) or not all(isinstance(k, str) for k in metadata):
                raise ConfigError('metadata is a dict with string keys, such as {"tenant": "ann"}')
            changes["metadata"] = json_copy({**metadata}, "a turn's metadata")
        if specs := _specs_as_json(tools):
            changes["tools"] = specs
        plugins = checked(plugins)
        if stores_guards and (guards := guard_names(plugins)):
            changes["guards"] = tuple(dict.fromkeys([*self.stored.guards, *guards]))
        if client is not None:
            require_attribute("client", client, "send", "the result of open_client")
        return Options(
            stored=evolve(self.stored, **changes) if changes else self.stored,
            plugins=self.plugins_with(plugins),
            output_type=self.output_type if output_type is None else output_type,
            client=client or self.client,
        )

    @property
    def type_of_answer(self) -> Any:
        """The output type, or else the stored schema of one."""
        if self.output_type is None and self.stored.output_schema is not None:
            return self.stored.output_schema
        return self.output_type

    def plugins_with(self, given: Sequence[Plugin]) -> list[Plugin]:
        """The turn's plugins, with those that were given again in place of the earlier ones.

        An adapter, such as the bridge's, serves the caller that gave it and no later one.
        """
        again = {type(each) for each in given}
        lasting = [each for each in self.plugins if each.is_guard or not overrides(each, "wrap")]
        return [*[each for each in lasting if type(each) not in again], *given]

    def missing_guards(self, plugins: Iterable[Plugin]) -> list[str]:
        present = {type(each).__name__ for each in plugins}
        return [name for name in self.stored.guards if name not in present]

    def choosing(self, choice: ToolChoice, round: int) -> "Options":
        name = _NAMED + choice.name if isinstance(choice, ToolSpec) else choice
        return evolve(self, stored=evolve(self.stored, tool_choice=name, choice_round=round))

    def choice_in(self, round: int, tools: Mapping[str, Tool]) -> ToolChoice:
        """A forced call holds for one round, or the model could never give its answer."""
        choice = self.stored.tool_choice
        if choice == "none":
            return "none"
        if choice == "auto" or round != self.stored.choice_round or not tools:
            return "auto"
        if choice == "required":
            return "required"
        named = tools.get(choice.removeprefix(_NAMED))
        return named.spec if named else "auto"


def _specs_as_json(tools: Iterable[ToolSpec]) -> tuple[dict[str, Any], ...]:
    specs = list(tools) if isinstance(tools, Iterable) else [None]
    if not all(isinstance(spec, ToolSpec) for spec in specs):
        raise ConfigError(
            "a turn's tools are ToolSpecs; one with a function goes in BareLoop(tools=)"
        )
    return tuple([json_copy(spec.as_json(), f"the tool {spec.name}") for spec in specs if spec])


class TurnTools:
    """The loop's tools, which may change between rounds, with its plugins' and the turn's own."""

    def __init__(
        self, own: ToolSet, plugins: Iterable[Plugin], external: Iterable[Mapping[str, Any]]
    ) -> None:
        self._own = own
        # An inner agent may have a plugin of a kind that it also inherits. Its own comes later.
        brought = {tool.name: tool for plugin in plugins for tool in plugin.extra_tools()}
        self._extra = [*brought.values(), *[Tool.from_schema(function=None, **x) for x in external]]
        self._checked: tuple[object, ToolSet] | None = None

    def current(self) -> ToolSet:
        return ToolSet([*self._own, *self._extra]) if self._extra else self._own

    def checked(self, states: Mapping[str, Any], provide: Sequence[object]) -> Mapping[str, Tool]:
        """The tools by name, or a `ConfigError` if one of them could not be given what it takes."""
        if self._checked is None or self._checked[0] is not self._own.by_name:
            tools = self.current()
            _check_needs(tools, states, provide)
            self._checked = self._own.by_name, tools
        return self._checked[1].by_name


def _check_needs(tools: ToolSet, states: Mapping[str, Any], provide: Sequence[object]) -> None:
    by_name: dict[str, type] = {}
    for cls in {cls: None for tool in tools for cls in tool.states}:
        if (other := by_name.setdefault(cls.__name__, cls)) is not cls:
            raise ConfigError(
                f"two states are named {cls.__name__}, in {other.__module__} and {cls.__module__}; "
                "a state is stored under the name of its class, so rename one"
            )
        read_state(cls, states)
    for cls in {cls: None for tool in tools for cls in tool.provided}:
        find_provided(cls, provide)
