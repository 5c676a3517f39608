"""From options to loops: the client, the tools, and who may do what."""

import argparse
import contextlib
import itertools
import json
import os
import sys
import traceback
import types
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import trio

from bareloop import (
    BareLoop,
    ConfigError,
    Journal,
    Limits,
    ModelClient,
    Recall,
    StreamHandler,
    Summarizer,
    Tool,
    open_client,
)
from bareloop.adapters import estimate_text, open_plain_nursery
from bareloop.cli import config
from bareloop.cli.config import Layer
from bareloop.cli.text import describe, warn_if_slow

if TYPE_CHECKING:
    from bareloop.integrations.mcp import McpTools
    from bareloop.integrations.workspace import Ask, Workspace

# MCP tools that would take more than this share of the window are left for the model to find.
_MCP_SHARE = 0.1
_USUAL_WINDOW = 100_000


class Setup:
    """One client and one set of tools, for any number of loops.

    Making it checks the options and runs the tool files, so do that before `trio.run`. Flags come
    before the `stored` options of a conversation, and those before the user's defaults. A `script`
    fails on a broken MCP server, where others go on without it.
    """

    def __init__(
        self, args: argparse.Namespace, stored: Layer | None = None, *, script: bool = False
    ) -> None:
        flags, stored, defaults = config.given(vars(args)), stored or {}, config.read_config()
        if args.store:
            flags["no_store"] = False
        elif not flags.get("no_store"):
            flags.pop("no_store", None)
        if flags.get("no_workspace"):
            flags["workspace"] = None
        workspace = {**defaults, **stored, **flags}.get("workspace")
        defaults = config.trusted_config(workspace, defaults)
        environment = config.given({"model": os.environ.get("BARELOOP_MODEL") or None})
        merged = config.merge(flags, stored, environment, defaults)
        if merged.get("base_url") and not merged["model"]:
            raise ConfigError("--base-url needs a model too, such as --model openai-chat:NAME")
        merged["model"] = merged["model"] or "local:"

        #: The options in force, by the names of the flags.
        self.options = argparse.Namespace(**{**vars(args), "no_store": False, **merged})
        # Whether the model was chosen for this conversation, rather than a default.
        self._model_is_chosen = bool(args.model or stored.get("model_is_chosen"))
        files = [*(self.options.tools or ()), *(self.options.mcp or ())]
        # What the tool and MCP files held at the start, by absolute path.
        self._digests = {os.path.abspath(each): config.digest(each) for each in files}
        # Where each file's servers start, so that no other folder's `server.py` is run.
        self._mcp_folders = {
            str(file): stored.get("mcp_folders", {}).get(str(file))
            or (os.getcwd() if args.mcp else str(file.parent))
            for file in map(Path, map(os.path.abspath, self.options.mcp or ()))
        }
        #: What the user should be told about the MCP servers. In a script it has been logged.
        self.problems: list[str] = []
        self._args = args
        self._script = script
        self._earlier = [defaults]
        self._tools = [each for path in self.options.tools or () for each in load_tools(path)]
        self._workspace = self._make_workspace(workspace)
        self._served: list[McpTools] = []
        self._client_scope = trio.CancelScope()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        """Open the client and start the MCP servers."""
        async with open_plain_nursery() as self._nursery, AsyncExitStack() as stack:
            stack.callback(self._nursery.cancel_scope.cancel)
            await self._connect(self.options)
            for file, folder in self._mcp_folders.items():
                from bareloop.integrations.mcp import open_mcp

                hint = warn_if_slow(f"waiting for the MCP servers of {file}")
                with hint if os.isatty(2) else nullcontext():
                    served = await stack.enter_async_context(
                        open_mcp(file, skip_broken=not self._script, cwd=folder)
                    )
                self._served.append(served)
                self.problems += served.problems
            if self._workspace:
                await stack.enter_async_context(self._workspace.open())
            yield self

    def make_loop(self, journal: Journal | None = None, *, ask: "Ask | None" = None) -> BareLoop:
        """A conversation, inside `open`. Its background commands end with `open`'s block.

        `ask` gets the calls that --allow does not cover. Without it they are denied.
        """
        return self._make_loop(journal, ask, self.options.workspace, self._workspace, ())

    @asynccontextmanager
    async def open_loop(
        self,
        *,
        journal: Journal | None = None,
        ask: "Ask | None" = None,
        workspace: Path | None = None,
        mcp: Iterable["McpTools"] = (),
    ) -> AsyncIterator[BareLoop]:
        """Like `make_loop`, but its background commands end with this block.

        `workspace` replaces the option's, and `mcp` adds servers to those of the option.
        """
        own = self._make_workspace(root := workspace or self.options.workspace)
        async with AsyncExitStack() as stack:
            if own:
                await stack.enter_async_context(own.open())
            yield self._make_loop(journal, ask, root, own, mcp)

    async def switch_model(self, loop: BareLoop, model: str) -> None:
        """Change the model of this loop and of later ones. If that fails, nothing changes."""
        if ":" not in model:
            model = f"{config.provider(self.options.model)}:{model}"
        earlier = [config.given(vars(self.options)), *self._earlier]
        merged = config.merge({"model": model}, *earlier)
        changed = ("model", "base_url", "api_key_env", "reasoning", "context_window")
        options = argparse.Namespace(
            **{**vars(self.options), **{name: merged.get(name) for name in changed}}
        )
        await self._connect(options)
        self.options, self._earlier, self._model_is_chosen = options, earlier, True
        loop.client, loop.compactor = self._client, self._compactor()

    def remembered(self) -> dict[str, Any]:
        """The metadata that lets a conversation be resumed with this setup."""
        return config.remembered(
            self.options,
            model_is_chosen=self._model_is_chosen,
            digests=self._digests,
            mcp_folders=self._mcp_folders,
        )

    @property
    def context_window(self) -> int | None:
        window: int | None = self.options.context_window or self._client.context_window
        return window

    async def _connect(self, options: argparse.Namespace) -> None:
        async def hold(task_status: trio.TaskStatus[ModelClient]) -> None:
            with scope:
                async with open_client(
                    options.model,
                    base_url=options.base_url,
                    api_key=_key(options),
                    max_tokens=options.max_tokens,
                    reasoning=options.reasoning,
                ) as client:
                    task_status.started(client)
                    await trio.sleep_forever()

        scope = trio.CancelScope()
        self._client: ModelClient = await self._nursery.start(hold)
        self._client_scope.cancel()
        self._client_scope = scope

    def _compactor(self) -> Summarizer | None:
        given = self.options.context_window
        return Summarizer(context_window=given) if self.context_window else None

    def _make_workspace(self, root: Path | None) -> "Workspace | None":
        if root is None:
            return None
        from bareloop.integrations.workspace import Workspace

        options, grants = self.options, self._grants(root)
        # Commands get no variable that looks like a secret, but the key's may have any name.
        env = {options.api_key_env: ""} if options.api_key_env else {}
        for name in grants.pass_env or ():
            if name in os.environ:
                env[name] = os.environ[name]
            elif self._args.pass_env:  # A default may well be for another project.
                raise ConfigError(f"--pass-env names {_spell(name)}, which is not set")
        return Workspace(
            root,
            env=env,
            command_timeout=options.command_timeout or 300,
            sandbox=bool(grants.sandbox),
            secret_paths=[config.config_file(), config.data_folder()],
            protected=list(self._digests),  # A later run obeys these files.
        )

    def _grants(self, root: Path | None) -> argparse.Namespace:
        """An editor may open a folder that holds the user's defaults, which then grant nothing."""
        is_exposed = root != self.options.workspace and config.is_inside(config.config_file(), root)
        return self._args if is_exposed else self.options

    def _make_loop(
        self,
        journal: Journal | None,
        ask: "Ask | None",
        root: Path | None,
        workspace: "Workspace | None",
        more: Iterable["McpTools"],
    ) -> BareLoop:
        options, served = self.options, [*self._served, *more]
        system = [
            workspace.system_prompt() if workspace else "",
            *dict.fromkeys(each.instructions for each in served),
            options.system,
        ]
        schemas = json.dumps([each.spec.as_json() for server in served for each in server])
        if estimate_text(schemas) > (self.context_window or _USUAL_WINDOW) * _MCP_SHARE:
            for server in served:
                server.defer()
        loop = BareLoop(
            self._client,
            system="\n\n".join(filter(None, system)),
            tools=self._tools,
            stream_handler=StreamHandler(),
            stream=options.stream is not False,
            limits=Limits(rounds=options.max_rounds) if options.max_rounds else Limits(),
            compactor=self._compactor(),
            journal=journal,
        )
        for each in itertools.chain(workspace.tools if workspace else (), *served):
            # A tools file's come first, and an editor may list a server that --mcp has too.
            if each.name not in loop.tools:
                loop.tools.add(each)
        for server in served:
            server.keep_current(loop.tools)
        # Recall helps where results are large or get compacted. A model that has no other tools
        # may not take any.
        is_long = workspace or served or (self._tools and loop.compactor)
        if is_long and not any(each.name in loop.tools for each in Recall().extra_tools()):
            loop.plugins.append(Recall())
        if loop.tools or served:
            from bareloop.integrations.workspace import Permissions

            grants = self._grants(root)
            trusted = {each.name for each in self._tools if each.effect is None}
            if grants.guard_mcp is False:
                trusted.update(*(server.changing for server in served))
            loop.approve = Permissions(
                loop.tools,
                ask=ask,
                allow=None if grants.allow == "none" else grants.allow,
                trusted=trusted,
                commands=grants.allow_command or (),
            ).approve
        return loop


def _key(options: argparse.Namespace) -> str | None:
    """None leaves it to the provider's usual variable, and "" sends none."""
    name: str | None = options.api_key_env
    if name and not os.environ.get(name):
        raise ConfigError(f"--api-key-env names {_spell(name)}, which is not set or is empty")
    return name and os.environ[name]


def _spell(variable: str) -> str:
    """A name that is not in capitals may be the secret itself."""
    return f"${variable}" if variable.isupper() else "a variable"


def load_tools(path: Path) -> list[Tool]:
    """Run a Python file, and collect the tools at its top level, alone or in lists."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the tools file {path}: {error.strerror}") from None
    if b"\0" in source:
        raise ConfigError(f"{path} is not Python source in UTF-8; if it is UTF-16, save it again")

    found: dict[Tool, None] = {}
    for value in vars(_run(path, source)).values():
        values = value if isinstance(value, list | tuple) else [value]
        found.update((each, None) for each in values if isinstance(each, Tool))
    if not found:
        raise ConfigError(
            f"{path} has no tools; write `from bareloop import tool` and put @tool on a function"
        )
    return list(found)


def _run(path: Path, source: bytes) -> types.ModuleType:
    # A name of its own, so that a file called json.py does not replace the real module.
    module = types.ModuleType(f"bareloop_tools_{len(sys.modules)}")
    module.__file__ = filename = str(path.absolute())
    sys.modules[module.__name__] = module
    sys.path.append(str(path.absolute().parent))
    try:
        with _lend_streams():
            exec(compile(source, filename, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == filename]
        problem = describe(error)
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], f"{type(error).__name__}: {error.msg}"
        where = f"{path}, line {lines[-1]}" if lines and lines[-1] else path
        raise ConfigError(f"{where}: {problem}") from error
    return module


class _Stderr:
    """Whatever `sys.stderr` is when it is used, unless `pinned` to a stream."""

    def __init__(self) -> None:
        self.pinned: Any = sys.stderr

    def __getattr__(self, name: str) -> Any:
        stream = self.pinned or sys.stderr
        return getattr(sys.__stderr__ if stream is self else stream, name)

    def isatty(self) -> bool:
        return False  # Colours would only be spelled out.


@contextlib.contextmanager
def _lend_streams() -> Iterator[None]:
    """A file may keep a stream, as `logging.basicConfig` does. It must not be the terminal."""
    stream: Any = sys.stderr and _Stderr()
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        yield
    if stream:
        stream.pinned = None
