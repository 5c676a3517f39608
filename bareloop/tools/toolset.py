"""A loop's tools, by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from bareloop.errors import ConfigError
from bareloop.protocols import ToolSpec
from bareloop.tools.definition import Tool, tool

ToolChoice = Literal["auto", "none", "required"] | ToolSpec


class ToolSet:
    """Changes take effect at the next round. Plain functions are passed through `@tool`.

    If `tools` has a method `keep_current`, as the tools of an MCP server do, it is given this set,
    so that it can add and remove tools later.
    """

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]] = ()) -> None:
        if not isinstance(tools, Iterable):
            raise ConfigError(f"tools is a list of tools, not {tools!r}")
        # Replaced and never mutated, so a round can keep the one that it began with.
        self.by_name: Mapping[str, Tool] = {}
        for each in tools:
            self.add(each)
        if keep_current := getattr(tools, "keep_current", None):
            keep_current(self)

    def add(self, new: Tool | Callable[..., Any], /) -> None:
        new = new if isinstance(new, Tool) else tool(new)
        if new.needs_instance:
            raise ConfigError(f"{new.name} is a method: take it from an instance, not the class")
        if new.name in self.by_name:
            raise ConfigError(f"two tools are named {new.name!r}; rename one with @tool(name=...)")
        self.by_name = {**self.by_name, new.name: new}

    def remove(self, name: str, /) -> None:
        if name not in self.by_name:
            raise ConfigError(f"no tool is named {name!r}; there are {list(self.by_name)}")
        self.by_name = {key: each for key, each in self.by_name.items() if key != name}

    def choose(self, choice: str | Tool | None) -> ToolChoice:
        if choice is None or choice == "auto":
            return "auto"
        if choice == "none":
            return "none"
        if choice == "required" and self.by_name:
            return "required"
        name = choice.name if isinstance(choice, Tool) else choice
        if isinstance(name, str) and name in self.by_name:
            return self.by_name[name].spec
        raise ConfigError(
            f"tool_choice={name!r} cannot be met: give 'auto' or 'none', or 'required' or a name "
            f"for the loop's tools, which are {list(self.by_name)}"
        )

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.by_name.values())

    def __len__(self) -> int:
        return len(self.by_name)
