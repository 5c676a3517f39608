"""One chat: how it stands, and what a browser can do to it, in whichever protocol it asks.

What has happened comes from the store's turns, and what is about to from the runner's line. The
line is always read first, since a turn moves from there to the journal.

A prompt's turn has the id of its message. An edited message keeps its id, but a turn's id is never
used again, so each new version has the id `ID~DIGEST`, with the digest of the one before. All
versions of a message are thus found without reading the chat.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import trio
from attrs import evolve, frozen
from starlette.exceptions import HTTPException

from bareloop import (
    ApiError,
    ConfigError,
    Deny,
    File,
    LoopError,
    Message,
    Outcome,
    Role,
    Runner,
    SessionError,
    StopReason,
    Store,
    SubmittedTurn,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from bareloop.conversation.past import PastCall, PastTurn, Step
from bareloop.conversation.waits import PendingCall
from bareloop.integrations.web.access import Visitor
from bareloop.integrations.web.content import (
    Json,
    checked_prompt,
    digest,
    explain,
    logger,
    message_id,
    present,
    sentence,
    visible_parts,
    visible_text,
)
from bareloop.runner.core import QueuedTurn
from bareloop.runner.requests import RequestRefused
from bareloop.stores.reader import Head

PAGE_TURNS = 20

_TITLE_CHARS = 80
_STOPS_WITHIN = 30
_WILL_BE_DROPPED = (
    "Edit this message or try it again. If you send another, the unanswered ones are removed."
)
_STATUSES: dict[StopReason | None, str] = {
    StopReason.CANCELLED: "stopped",
    StopReason.STOPPED: "stopped",
    StopReason.MAX_TOKENS: "cut",
    StopReason.REFUSAL: "filtered",
    StopReason.CONTENT_FILTER: "filtered",
    StopReason.LIMIT: "error",
    StopReason.ERROR: "error",
    StopReason.SUSPENDED: "stopped",  # Its calls no longer wait.
    StopReason.TOOL_CALL: "stopped",
    None: "stopped",
}


@frozen
class Policy:
    """The options of `create_app` that say what a page may see and do."""

    ai_sdk: int
    allow_edits: bool
    page_tools: frozenset[str]
    show_tool_errors: bool


@frozen
class ChatCall:
    """A stored call at any depth. Its `id` joins those of the calls above it and its own with "/".

    `approval_ids` name its waits to a browser. They depend on the turn, because a call's id may
    come again after a rewind, and an old yes must not fit the new call.
    """

    id: str
    past: PastCall
    #: The reply of the outermost agent that it comes under.
    step: Step
    approval_ids: list[str]
    #: Its open wait.
    pending: PendingCall | None
    #: It is to a tool that the page runs.
    is_the_pages: bool

    @property
    def is_inner(self) -> bool:
        return self.id != self.past.call.id

    @property
    def approval_id(self) -> str:
        return next(reversed(self.approval_ids), f"approval-{digest(self.id)}")

    @property
    def wait_id(self) -> str:
        return self.pending.id if self.pending else self.id

    @property
    def question_and_deadline(self) -> Json:
        wait = self.pending
        return (
            present(question=wait.question, until=wait.until and wait.until.isoformat())
            if wait
            else {}
        )

    @property
    def has_asked(self) -> bool:
        """Whether it has waited for anything that a browser may give."""
        return any(self._wanted_in(each.pending) for each in self.past.waits)

    @property
    def may_have_acted(self) -> bool:
        if (result := self.past.result) is None:
            has_slept = any(each.pending.kind == "tool" for each in self.past.waits)
            return self.past.state == "running" or has_slept
        return result.outcome not in (Outcome.DENIED, Outcome.NOT_STARTED)

    @property
    def result(self) -> ToolResult:
        assert self.past.result is not None
        return evolve(self.past.result, call_id=self.id)

    @property
    def asks_for(self) -> Literal["approval", "question", "result"] | None:
        """What it wants from a browser now."""
        return self._wanted_in(self.pending) if self.pending else None

    @property
    def asks_user(self) -> bool:
        return self.asks_for in ("approval", "question")

    def _wanted_in(self, wait: PendingCall) -> Literal["approval", "question", "result"] | None:
        if wait.kind == "external":
            return "result" if self.is_the_pages else None
        if wait.kind == "tool":  # Without a question, it waits for a time or for the server's code.
            return "question" if wait.question else None
        return "approval"


@frozen
class ChatState:
    """Some of a chat's turns, and the runner's line. `head` is None if the chat has no record."""

    head: Head | None
    turns: list[PastTurn]
    line: list[QueuedTurn]

    @property
    def version(self) -> str:
        """Changes whenever a record is written or the line changes."""
        return digest(self.head and self.head.position, [each.turn_id for each in self.line])

    @property
    def queued(self) -> list[QueuedTurn]:
        """The prompts that are in line and not yet in the journal."""
        begun = {each.turn_id for each in self.turns}
        return [each for each in self.line if each.prompt and each.turn_id not in begun]

    @property
    def active(self) -> str | None:
        """The id of the turn that runs, or else of the one that is about to."""
        if self.turns and self.status_of(self.turns[-1]) == "running":
            return id_of(self.turns[-1])
        return next((it.turn_id for it in self.queued if it.state in ("begun", "ready")), None)

    def status_of(self, turn: PastTurn) -> str:
        if self.head and self._is_last(turn):
            in_line = {id for each in self.line for id in (each.turn_id, each.asked_in) if id}
            is_open = turn.ending is None
            if in_line & set(turn.turn_ids) or (is_open and self.head.status == "running"):
                return "running"
            if self.head.pending or is_open:
                return "waiting" if self.head.pending else "unfinished"
        if status := _STATUSES.get(turn.ending.stop_reason if turn.ending else None):
            return status
        last = next(reversed(replies_of(turn)), None)
        return "empty" if last is None or last.calls else "done"

    def error_of(self, turn: PastTurn) -> str | None:
        if self.status_of(turn) != "error" or turn.ending is None:
            return None
        is_in_the_way = self._is_last(turn) and _was_refused(turn)
        return explain(turn.ending.error) + (f" {_WILL_BE_DROPPED}" if is_in_the_way else "")

    def _is_last(self, turn: PastTurn) -> bool:
        return self.head is not None and turn.number == self.head.turns - 1 and not turn.rewound


@frozen
class Asked:
    """The turn of a prompt, and the earlier prompts that had to make way for it."""

    turn_id: str
    dropped: Sequence[Message] = ()


@frozen
class NewPrompt:
    """A message from a browser, with the tools that its page offers to run."""

    id: str
    parts: Sequence[Any]
    tools: Sequence[ToolSpec] = ()
    #: The id of the AG-UI run that brought it.
    run_id: str | None = None


@frozen
class WebChat:
    """A conversation, for one request. `lock` orders the changes that this process makes to it."""

    runner: Runner
    id: str
    visitor: Visitor
    policy: Policy
    lock: trio.Lock

    # Reading

    async def read(self, *, limit: int | None = 1, before: int | None = None) -> ChatState:
        """The last `limit` turns, or all. Those that an edit in line will drop are left out."""
        line = await self.runner.queued(self.id)
        try:
            page = await self.runner.store.reader.page(self.id, before=before, limit=limit)
        except ConfigError:  # A chat exists from its first prompt on.
            return ChatState(None, [], line)
        dropped = {each.rewind_to for each in line if each.rewind_to and not each.at}
        turns = itertools.takewhile(lambda turn: turn.turn_id not in dropped, page.turns)
        return ChatState(page.head, list(turns), line)

    async def turn(self, turn_id: str) -> PastTurn | None:
        with contextlib.suppress(ConfigError):
            return await self.runner.store.reader.turn(self.id, turn_id)
        return None

    async def search(
        self, id: str, *, stop_at: str | None = None, before: int | None = None
    ) -> PastTurn | None:
        """The stored turn of the message with this id.

        Earlier releases named versions at random. Those are looked for backwards, from the turn
        numbered `before` to the message `stop_at`.
        """
        if found := (await self._versions(id, []))[0]:
            return found
        limit = 1
        while turns := (await self.read(limit=limit, before=before)).turns:
            for turn in reversed(turns):
                if (known := message_id(id_of(turn))) in (id, stop_at):
                    return turn if known == id else None
            before, limit = turns[0].number, 100
        return None

    async def recent(self, fits: Callable[[PastTurn], bool]) -> PastTurn | None:
        """Only the last turn has open waits, but an answer may be repeated, or come late."""
        for limit in 1, PAGE_TURNS:
            if found := next(filter(fits, reversed((await self.read(limit=limit)).turns)), None):
                return found
        return None

    async def find_wait(self, approval_id: object) -> tuple[PastTurn, ChatCall] | None:
        def calls_in(turn: PastTurn) -> list[ChatCall]:
            return [each for each in self.calls_of(turn) if approval_id in each.approval_ids]

        turn = await self.recent(lambda each: bool(calls_in(each)))
        return (turn, calls_in(turn)[-1]) if turn else None

    async def awaited_results(self) -> list[ChatCall]:
        turns = (await self.read()).turns
        return [call for turn in turns for call in self.calls_of(turn) if call.asks_for == "result"]

    def calls_of(self, turn: PastTurn) -> list[ChatCall]:
        """Every call in the turn's tree, each followed by those of its agent."""
        pending = {each.path: each for each in turn.history.pending}
        offered = {*self.policy.page_tools, *notes_of(turn).get("tools", ())}

        def walk(calls: list[PastCall], step: Step, above: tuple[str, ...]) -> Iterator[ChatCall]:
            for call in calls:
                id = "/".join(path := (*above, call.call.id))
                ids = [f"approval-{digest(turn.turn_id, id, n)}" for n in range(len(call.waits))]
                wait = pending.get(path) if call.state == "waiting" else None
                is_external = any(each.record.external for each in call.waits)
                yield ChatCall(id, call, step, ids, wait, is_external and call.call.name in offered)
                for inner in call.agent:
                    yield from walk(inner.calls, step, path)

        return [each for step in turn.steps for each in walk(step.calls, step, ())]

    def failure_of(self, result: ToolResult, *, is_the_pages: bool = False) -> str | None:
        """What to show for a call that gave no output."""
        is_verbatim = is_the_pages or self.policy.show_tool_errors
        match result.outcome:
            case Outcome.OK:
                return None
            case Outcome.NOT_STARTED:
                return "The tool was not run."
            case Outcome.DENIED:
                return result.text
            case Outcome.INTERRUPTED if not is_verbatim:
                return "The tool was interrupted. It may have had its effect."
        return result.text if is_verbatim else "The tool failed."

    # Prompts

    async def ask(self, prompt: NewPrompt, results: Mapping[str, Any] | None = None) -> Asked:
        """Add a prompt, after the `results` of calls that wait. A repeat gives the same turn."""
        message = checked_prompt(prompt.parts)
        async with self.lock:
            state = await self.read()
            stored, queued, turn_id = await self._versions(prompt.id, state.line)
            if queued:  # The runner compares the two.
                return await self._submit(queued.turn_id, prompt)
            if stored and visible_parts(stored.prompt) != visible_parts(message):
                raise HTTPException(409, "The chat has another message with this id.")
            if stored:
                return Asked(id_of(stored))
            if state.head is None:
                await self.visitor.claim(self.id)
            if not (state.turns and _was_refused(state.turns[-1])) or state.active:
                return await self._submit(turn_id, prompt, answers=results or None)
            # The model would refuse every later request for what these hold.
            latest = reversed((await self.read(limit=PAGE_TURNS)).turns)
            dropped = list(itertools.takewhile(lambda turn: not turn.steps, latest))
            await self._submit(turn_id, prompt, rewind_to=dropped[-1].turn_id)
            return Asked(turn_id, [each.prompt for each in dropped])

    async def ask_again(
        self, prompt: NewPrompt, *, is_edit: bool = True, seen: object = None
    ) -> Asked:
        """Drop a message and all after it, and ask it again: as it was, or as `prompt` has it.

        `seen` is the chat's version, or the id of its last prompt, as far as the browser knows.
        """
        checked_prompt(prompt.parts)
        async with self.lock:
            state = await self.read()
            prompts = [*map(id_of, state.turns), *(it.turn_id for it in state.queued if not it.at)]
            is_behind = seen not in (None, state.version, *map(message_id, prompts[-1:]))
            # A message that was never taken drops nothing.
            if is_behind and (seen != prompt.id or await self.search(prompt.id)):
                raise HTTPException(409, "The chat has changed since. Look at it, and try again.")
            stored = await self.search(prompt.id)
            line = [each for each in state.line if each.state != "scheduled"]

            def is_rival(it: QueuedTurn) -> bool:
                """Another edit, or this message itself if it is still in line."""
                return bool(it.rewind_to) if stored else message_id(it.turn_id) == prompt.id

            # A rival is cancelled first, with all behind it, as it changes what there is to drop.
            ahead = list(itertools.takewhile(lambda it: not is_rival(it), line))
            if line[len(ahead) :]:
                await self._cancel(line[len(ahead) :], "an earlier message was asked again")
                stored = await self.search(prompt.id)
            turn_id = (await self._versions(prompt.id, state.line))[2]
            if stored is None:  # It was in line, and the turns ahead stay. Or it was never taken.
                if state.head is None:
                    await self.visitor.claim(self.id)
                return await self._submit(turn_id, prompt)
            prompt = prompt if is_edit else evolve(prompt, parts=stored.prompt.parts)
            asked = await self._submit(turn_id, prompt, replaces=stored, rewind_to=stored.turn_id)
            await self._cancel(ahead, "an earlier message was asked again")
            title = state.head and state.head.metadata.get("title")
            if stored.number == 0 and title == _default_title(stored.prompt):
                title = _default_title(checked_prompt(prompt.parts))
                await self.runner.store.annotate(self.id, {"title": title})
            return asked

    async def _versions(
        self, id: str, line: Sequence[QueuedTurn]
    ) -> tuple[PastTurn | None, QueuedTurn | None, str]:
        """A message's turn in the journal, its turn in line, and the id for its next version."""
        turn_id, stored, queued = id, None, None
        in_line = {each.turn_id: each for each in line}
        while True:
            if past := await self.turn(turn_id):
                stored = stored if past.rewound else past
            elif turn_id in in_line:
                queued = in_line[turn_id]
            elif not await self.runner.find(self.id, turn_id).has_ended():
                return stored, queued, turn_id
            turn_id = f"{id}~{digest(turn_id)}"

    async def _submit(
        self, turn_id: str, prompt: NewPrompt, replaces: PastTurn | None = None, **options: Any
    ) -> Asked:
        metadata = dict(replaces.options.metadata) if replaces else {}
        notes = {"tools": [each.name for each in prompt.tools], "run": prompt.run_id}
        metadata["web"] = {name: value for name, value in notes.items() if value}
        if not metadata["web"]:
            del metadata["web"]
        parts: Any = checked_prompt(prompt.parts).parts
        try:
            await self.runner.submit(
                self.id, parts, turn_id=turn_id, tools=prompt.tools, metadata=metadata, **options
            )
        except RequestRefused as error:
            if error.code == "too_large":
                raise HTTPException(413, "This message is too large. Attach less.") from None
            logger.warning("a prompt for %r was refused: %s", self.id, error)
            raise HTTPException(409, "The chat has another message with this id.") from None
        except SessionError as error:
            if error.kind != "busy":
                raise
            text = "Too many messages are waiting in this chat. Wait for an answer, or stop it."
            raise HTTPException(429, text) from None
        return Asked(turn_id)

    # Answers to calls

    def verdict(self, call: ChatCall, approval_id: object, given: Mapping[str, Any]) -> Any:
        """The answer that `given` stands for: `approved`, `reason`, `editedInput` and `answer`.

        Only `true` is a yes. The stored arguments run, unless an edit is given as such. An answer
        to an earlier wait of the call gives None.
        """
        if approval_id != call.approval_id or not call.asks_user:
            return None
        reason, edited = given.get("reason"), given.get("editedInput")
        reason = reason.strip() if isinstance(reason, str) else ""
        if given.get("approved") is not True:
            return Deny(reason) if reason else Deny()
        if call.asks_for == "question":
            return (reason or True) if given.get("answer") is None else given["answer"]
        if edited is None:
            return True
        if not self.policy.allow_edits:
            raise HTTPException(403, "This server does not let a call's arguments be edited.")
        if not isinstance(edited, dict):
            raise HTTPException(400, "Edited arguments must be a JSON object.")
        return ToolCall(call.wait_id, call.past.call.name, json.dumps(edited, ensure_ascii=False))

    async def answer(
        self, call: ChatCall, answer: Any, *, check: bool = True
    ) -> SubmittedTurn | None:
        """Answer a call's open wait. None if it has none, or if another answer came first."""
        if answer is None or call.pending is None or call.asks_for is None:
            return None
        try:
            turn = await self.runner.resolve(
                self.id, call.pending.id, answer, by=self.visitor.name, check=check
            )
        except ConfigError as error:
            if isinstance(error, RequestRefused) and error.code == "no_such_wait":
                return None
            raise HTTPException(400, sentence(error)) from None
        return turn if turn.is_new else None

    # The chat as a whole

    async def stop(self, turn_id: str | None) -> bool:
        """Stop that turn, or else the active one. Returns whether there was one."""
        state = await self.read()
        waiting = [id_of(each) for each in state.turns if state.status_of(each) == "waiting"]
        stoppable = [state.active, *waiting] if turn_id else [state.active]
        if (turn_id := turn_id or state.active) is None or turn_id not in stoppable:
            return False
        await self._stop(turn_id, "the user pressed Stop")
        return True

    async def rename(self, title: object) -> None:
        if not (isinstance(title, str) and 0 < len(title := " ".join(title.split())) <= 200):
            raise HTTPException(400, "A title has 1 to 200 characters.")
        if (await self.read()).head is None:
            raise HTTPException(404, "There is no such chat.")
        await self.runner.store.annotate(self.id, {"title": title})

    async def delete(self) -> None:
        with trio.move_on_after(_STOPS_WITHIN):
            while True:
                await self._cancel(await self.runner.queued(self.id), "the chat was deleted")
                try:
                    await self.runner.store.delete(self.id)
                    return
                except SessionError as error:
                    if error.kind != "owned":
                        raise
                await trio.sleep(0.1)
        raise HTTPException(409, "This chat is still in use, so it was not deleted. Try again.")

    async def _cancel(self, line: Sequence[QueuedTurn], reason: str) -> None:
        for each in reversed(line):  # The first goes last, so that no other begins in its place.
            await self._stop(each.turn_id, reason)

    async def _stop(self, turn_id: str, reason: str) -> None:
        """The cancel holds at once. The wait is so that whoever reads next sees the turn ended."""
        turn = self.runner.find(self.id, turn_id)
        if await turn.cancel(reason):
            with trio.move_on_after(_STOPS_WITHIN), contextlib.suppress(LoopError):
                await turn.final_output()


def id_of(turn: PastTurn) -> str:
    """A turn that was given as `history=` may have no id."""
    return turn.turn_id or f"message-{turn.number}"


def replies_of(turn: PastTurn) -> list[Step]:
    return [step for step in turn.steps if step.message.role is Role.ASSISTANT]


def notes_of(turn: PastTurn) -> Json:
    """What we keep in a turn's metadata: the names of the page's `tools`, and the `run`."""
    notes = turn.options.metadata.get("web")
    return notes if isinstance(notes, dict) else {}


async def title_of(store: Store, session_id: str, metadata: Mapping[str, Any]) -> str:
    """A chat that has none gets the start of its first prompt, which is then kept."""
    if isinstance(title := metadata.get("title"), str):
        return title
    for first in (await store.reader.page(session_id, before=1, limit=1)).turns:
        await store.annotate(session_id, {"title": (title := _default_title(first.prompt))})
        return title
    return ""


def _default_title(prompt: Message) -> str:
    names = (each.name or "" for each in prompt.parts if isinstance(each, File))
    words = (visible_text(prompt) or " ".join(names))[:1000].split()
    return " ".join(words)[:_TITLE_CHARS]


def _was_refused(turn: PastTurn) -> bool:
    error = turn.ending and turn.ending.error
    is_refusal = isinstance(error, ApiError) and error.kind in ("bad_request", "context_overflow")
    return is_refusal and not turn.steps
