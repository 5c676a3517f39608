"""A loop's tools, by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bareloop.errors import ConfigError
from bareloop.tools.definition import Tool, tool


class ToolSet:
    """Changes take effect at the next round. Plain functions are passed through `@tool`."""

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]] = ()) -> None:
        if not isinstance(tools, Iterable):
            raise ConfigError(f"tools is a list of tools, not {tools!r}")
        # Replaced and never mutated, so a round can keep the one that it began with.
        self.by_name: Mapping[str, Tool] = {}
        for each in tools:
            self.add(each)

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

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.by_name.values())

    def __len__(self) -> int:
        return len(self.by_name)
