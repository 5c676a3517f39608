"""One conversation of the chat: what a prompt and each command do to it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from attrs import evolve

from bareloop import (
    BareLoop,
    ConfigError,
    Event,
    EventStream,
    Message,
    Plugin,
    Prompt,
    Role,
    Store,
    Summarizer,
    TurnCancelled,
    TurnEnded,
    TurnStarted,
    Usage,
    estimate_tokens,
)
from bareloop.cli import attachments, saved
from bareloop.cli.editor import Editor
from bareloop.cli.screen import Narrator
from bareloop.cli.setup import Setup
from bareloop.cli.text import one_line

if TYPE_CHECKING:
    from bareloop.integrations.workspace import Ask

_REPLAYED_TURNS = 3


@asynccontextmanager
async def open_dialogue(
    setup: Setup,
    store: Store | None,
    session_id: str | None,
    editor: Editor,
    ask: "Ask",
    watchers: list[Plugin],
) -> AsyncIterator["Dialogue"]:
    async with AsyncExitStack() as stack:
        name = saved.new_session_id() if session_id is None else session_id
        journal = await stack.enter_async_context(store.open(name)) if store else None
        loop = await stack.enter_async_context(setup.open_loop(journal=journal, ask=ask))
        dialogue = Dialogue(setup, store, loop, editor, ask)
        loop.plugins += [*watchers, dialogue]
        await dialogue.load()
        yield dialogue


class Dialogue(Plugin):
    inheritable = False

    def __init__(
        self,
        setup: Setup,
        store: Store | None,
        loop: BareLoop,
        editor: Editor,
        ask: "Ask",
    ) -> None:
        self.loop = loop
        #: Whether `loop.cancel` is what stops the work in hand.
        self.in_turn = False
        #: Whether the latest prompt entered the history.
        self.has_taken_prompt = False
        self._setup = setup
        self._store = store
        self._editor = editor
        self._ask = ask
        self._turn_usage = self._usage = Usage()

    async def load(self) -> None:
        if self._store and self.loop.history:
            self._usage = (await self._store.read(self.loop.session_id)).usage
            await self._remember()

    def greet(self, narrator: Narrator) -> None:
        loop, options, say = self.loop, self._setup.options, self._editor.say
        facts = [
            options.model,
            options.workspace and f"in {options.workspace.resolve()}",
            f"session {loop.session_id}" if self._store else "not saved",
            len(loop.tools) and f"{len(loop.tools)} tool{'s' * (len(loop.tools) > 1)}",
        ]
        say("note", " · ".join(["bareloop", *(str(each) for each in facts if each), "/help"]))
        starts = [index for index, message in enumerate(loop.history) if _is_prompt(message)]
        if len(starts) > _REPLAYED_TURNS:
            say("note", f"[the last {_REPLAYED_TURNS} turns of {len(starts)}]")
        narrator.replay(loop.history[min(starts[-_REPLAYED_TURNS:], default=0) :])
        if loop.status == "unfinished":
            say("warning", "the last turn is unfinished; /retry goes on with it")

    async def obey(self, command: str, argument: str) -> None:
        match command:
            case "":
                await self._prompt(argument)
            case "/retry":
                await self._retry()
            case "/rewind":
                await self._rewind(argument or "1")
            case "/model":
                await self._model(argument)
            case "/compact":
                await self._compact()
            case "/usage":
                self._show_usage()

    def event(self, event: Event) -> None:
        if isinstance(event, TurnStarted):
            self.has_taken_prompt = True
        elif isinstance(event, TurnEnded):
            self._turn_usage = event.usage
            self._usage += event.usage

    async def _prompt(self, text: str) -> None:
        self.has_taken_prompt = False
        files, missing = attachments.mentions(text, self._setup.options.workspace)
        parts = attachments.read_all(files)
        for name in missing:
            self._editor.say("warning", f"@{name} is not a file, so it stays text")
        for file in files:
            self._editor.say("note", f"attached {file}")
        if not self.loop.history:
            await self._remember(title=one_line(text, 100))
        await self._turn([text, *parts])
        if self.loop.pending:
            await self._retry()

    async def _retry(self) -> None:
        while True:
            if self.loop.pending:
                await self._ask_about_pending()
            try:
                await self._turn(None)
            except ConfigError:
                if self.loop.status == "idle":
                    raise ConfigError("there is nothing to retry; /rewind drops a turn") from None
                raise
            if not self.loop.pending:
                return

    async def _ask_about_pending(self) -> None:
        """Whoever suspended a call wanted a person to decide, so nothing is allowed beforehand."""
        from bareloop.integrations.workspace import Permissions

        for call in self.loop.pending:
            once = Permissions(
                self.loop.tools,
                ask=lambda question: self._ask(evolve(question, always=None)),
                guarded=[call.name],
            )
            await self.loop.resolve(call.id, await once.approve(call))

    async def _turn(self, prompt: Prompt | None) -> None:
        notes = []
        try:
            events: EventStream[None]
            async with self.loop.turn_stream(prompt) as events:
                self.in_turn = True
                await events.collect()
        except TurnCancelled as stopped:
            notes.append(f"stopped ({stopped.reason})" if stopped.reason else "stopped")
        finally:
            self.in_turn = False
        turn, total = self._turn_usage, self._usage.input_tokens + self._usage.output_tokens
        if turn.input_tokens or turn.output_tokens:
            notes += [f"tokens: {_tokens(turn)}", f"{total:,} so far"]
        if notes:
            self._editor.say("note", " · ".join(notes))

    async def _rewind(self, count: str) -> None:
        said = self.loop.history
        if self._store and said:  # It also has the turns that a summary stands for.
            said = (await self._store.read(self.loop.session_id)).messages
        prompts = list(filter(_is_prompt, said))
        if not prompts:
            raise ConfigError("there is no turn to rewind")
        if count not in map(str, range(1, len(prompts) + 1)):
            raise ConfigError(f"/rewind takes a number of turns from 1 to {len(prompts)}")
        dropped = prompts[-int(count) :]
        if len(dropped) > 1 and dropped[0].turn_id is None:
            raise ConfigError("these turns can only be dropped one at a time")
        await self.loop.rewind(to=dropped[0].turn_id)
        self._editor.offer(dropped[0].text)  # First, so that it is there for whoever reads on.
        for message in dropped:
            self._editor.say("note", f"dropped the turn: {one_line(message.text, 60)}")

    async def _model(self, name: str) -> None:
        if name:
            await self._setup.switch_model(self.loop, name)
            if self.loop.history:
                await self._remember()
        self._editor.say("note", f"model: {self._setup.options.model}")

    async def _compact(self) -> None:
        if self.loop.pending:
            raise ConfigError("a call waits for your answer; /retry asks about it")
        usual = self.loop.compactor
        ample = 2 * estimate_tokens(self.loop.history) + 8000  # For a window that is not known.
        self.loop.compactor = usual or Summarizer(context_window=ample)
        try:
            done = await self.loop.compact()
        finally:
            self.loop.compactor = usual
        if done is None:
            self._editor.say("note", "there is nothing to compact yet")

    def _show_usage(self) -> None:
        size, window = estimate_tokens(self.loop.history), self._setup.context_window
        room = f"of a window of {window:,}" if window else "and the window is not known"
        self._editor.say(
            "note",
            f"last turn: {_tokens(self._turn_usage)}\n"
            f"conversation: {_tokens(self._usage)}\n"
            f"history: about {size:,} tokens besides the system prompt and tools, {room}",
        )

    async def _remember(self, **more: str) -> None:
        if self._store:
            await self._store.annotate(self.loop.session_id, saved.remembered(self._setup) | more)


def _is_prompt(message: Message) -> bool:
    return message.role is Role.USER and message.source is None


def _tokens(usage: Usage) -> str:
    least = "" if usage.complete else "at least "
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{least}{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"
