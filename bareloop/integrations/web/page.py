"""The routes of our own page, which are private to it.

The `view` is all that is stored or in line, ready to show, and the page's only source for the state
of a turn or a call. The `live` stream adds what is not stored, and says when the view has changed.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import trio
from attrs import Factory, define
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from bareloop import (
    AttemptDiscarded,
    ConfigError,
    Deny,
    Event,
    File,
    Image,
    LoopError,
    Message,
    MessageCompleted,
    Outcome,
    Reasoning,
    ReasoningDelta,
    Role,
    Text,
    TextDelta,
    ToolCall,
    ToolCallStarted,
    ToolProgress,
    ToolResult,
    TurnCancelled,
    TurnEnded,
)
from bareloop.conversation.past import PastTurn
from bareloop.integrations.web.ai_sdk import read_part
from bareloop.integrations.web.chat import (
    PAGE_TURNS,
    ChatCall,
    ChatState,
    NewPrompt,
    WebChat,
    id_of,
    replies_of,
    title_of,
)
from bareloop.integrations.web.content import (
    Json,
    checked_message_id,
    digest,
    explain,
    file_part,
    input_of,
    message_id,
    notice_of,
    objects,
    present,
    sentence,
    sources_of,
    visible_parts,
    visible_text,
)
from bareloop.integrations.web.encoder import agent_and_event
from bareloop.integrations.web.markdown import MarkdownStream, render
from bareloop.integrations.web.transport import SendFrames, Writer
from bareloop.runner.core import QueuedTurn
from bareloop.support import open_plain_nursery, run_in_thread_if_large

_FRAME_SECONDS = 0.04
_THINKING = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>|\Z)", re.S)
# Some chat templates open the block themselves, so the reply only closes it.
_UNOPENED = re.compile(r"(\A)((?:(?!```|<think>).)*?)^</think>$", re.S | re.M)


def number_in(query: QueryParams, name: str) -> int | None:
    if (text := query.get(name)) is not None and not re.fullmatch(r"[0-9]{1,9}", text):
        raise HTTPException(400, f"{name} must be a whole number.")
    return None if text is None else int(text)


# Actions


async def ask(chat: WebChat, body: Json) -> Json:
    """A new message. With `seen` it is an edit, which keeps the files, or else a regenerate."""
    id, text, seen = checked_message_id(body.get("id")), body.get("text"), body.get("seen")
    parts: list[Any] = [read_part(each) for each in objects(body.get("files", []), "files")]
    said = [text] if isinstance(text, str) and text.strip() else []
    if seen is None:
        asked = await chat.ask(NewPrompt(id, parts + said))
    elif old := await chat.search(id):
        files = [each for each in old.prompt.parts if not isinstance(each, Text)]
        edit = NewPrompt(id, old.prompt.parts if text is None else files + said)
        asked = await chat.ask_again(edit, seen=seen)
    else:
        raise HTTPException(409, "The chat no longer has this message.")
    gone = ", ".join(f"“{visible_text(each)[:60] or 'a file'}”" for each in asked.dropped)
    notice = gone and f"The model could not take what you sent before, so it was removed: {gone}."
    return {"turn": asked.turn_id, "notice": notice}


async def answer(chat: WebChat, body: Json) -> Json:
    turn = None
    if found := await chat.find_wait(id := body.get("id")):
        # An edit is not checked now, which could take as long as another call runs.
        turn = await chat.answer(found[1], chat.verdict(found[1], id, body), check=False)
    if turn is None:
        raise HTTPException(409, "Your answer was not used: that call had stopped waiting for one.")
    return {"turn": turn.turn_id}


# The view


async def view(chat: WebChat, query: QueryParams) -> Json | None:
    """The last turns, or those `before` a number. None if the view with that `tag` still holds.

    A page that names its last `turn`, with its `number` and how many of its `steps` are final, gets
    only what follows. It is told which of the turns that it `asked` or `answered` have ended.
    """
    before, number = number_in(query, "before"), number_in(query, "number")
    if query.get("tag") == (tag := await _tag(chat)):
        return None
    state = await chat.read(limit=PAGE_TURNS if number is None else 1, before=before)

    def continues() -> bool:
        return any((it.number, id_of(it)) == (number, query.get("turn")) for it in state.turns[:1])

    if number is not None and not continues():
        new = state.head.turns - number if state.head else 0
        state = await chat.read(limit=new) if 1 < new <= PAGE_TURNS else state
        state = state if continues() else await chat.read(limit=PAGE_TURNS)
    known = (number_in(query, "steps") or 0) if continues() else None
    turns = await run_in_thread_if_large(_turns, chat, state, known, large=bool(state.turns))

    stoppable = state.active
    for turn in state.turns[-1:]:
        # Stop is the only way out of such a wait. It is not meant for a prompt in line behind it.
        if state.status_of(turn) == "waiting" and not any(
            it.asks_user for it in chat.calls_of(turn)
        ):
            stoppable = id_of(turn)
    in_line = {each.turn_id for each in state.line}
    ended = {
        id: await _refusal(chat, id, is_answer=name == "answered")
        for name, id in query.multi_items()[:100]
        if name in ("asked", "answered") and 0 < len(id) <= 1000 and id not in in_line
    }
    return present(
        # A turn that no runner has in line may die without changing anything.
        tag=tag if state.line or not state.active else "",
        version=state.version,
        viewer=chat.visitor.tag,
        title=await title_of(chat.runner.store, chat.id, state.head.metadata) if state.head else "",
        continues=known is not None,
        turns=turns,
        queued=[_queued(each) for each in state.queued],
        stoppable=stoppable,
        ended=ended,
    )


async def _tag(chat: WebChat) -> str:
    """Idle pages ask for this all the time, so it reads no record."""
    line, stored = await chat.runner.queued(chat.id), None
    with contextlib.suppress(ConfigError):
        entry = await chat.runner.store.reader.find(chat.id)
        stored = entry.row, entry.length, entry.metadata
    return digest(stored, [(each.turn_id, each.state) for each in line], chat.visitor.tag)


async def _refusal(chat: WebChat, turn_id: str, *, is_answer: bool) -> str | None:
    """Why a prompt or an answer that was in line has left no trace in the chat."""
    turn = chat.runner.find(chat.id, turn_id)
    stored = None if is_answer else await chat.turn(turn_id)
    if (stored and (stored.steps or not stored.rewound)) or not await turn.has_ended():
        return None
    try:
        await turn.output()
    except LoopError as error:
        if is_answer:  # Edited arguments may not fit. Any other error shows in its turn.
            return sentence(error) if isinstance(error, ConfigError) else None
        if isinstance(error, TurnCancelled):
            return None if stored else "Your message was withdrawn before it was sent."
        return explain(error)
    return None


def _turns(chat: WebChat, state: ChatState, known_steps: int | None) -> list[Json]:
    turns = []
    for turn in state.turns:
        steps = _Steps(chat, turn, state)
        shown = present(
            number=turn.number,
            id=id_of(turn),
            messageId=message_id(id_of(turn)),
            prompt=_prompt(turn) if known_steps is None else None,
            steps=steps.of([turn], known_steps or 0),
            status=state.status_of(turn),
            error=state.error_of(turn),
            ran=[it.past.call.name for it in steps.calls.values() if it.may_have_acted],
        )
        turns.append(shown)
        known_steps = None
    return turns


def _prompt(turn: PastTurn) -> Json:
    files = [_file(each) for each in visible_parts(turn.prompt) if not isinstance(each, Text)]
    at = turn.options.scheduled
    return {"text": visible_text(turn.prompt), "files": files, "at": at and at.isoformat()}


def _queued(turn: QueuedTurn) -> Json:
    prompt = {
        "text": visible_text(turn.prompt) if turn.prompt else "",
        "files": [{"filename": name} for name in turn.attachments],
        "at": turn.at and turn.at.isoformat(),
    }
    status = "scheduled" if turn.state == "scheduled" else "queued"
    return {"id": turn.turn_id, "prompt": prompt, "steps": [], "status": status}


def _file(part: Image | File) -> Json:
    """The page shows only images, so a file's bytes stay here."""
    if isinstance(part, File) and not part.url:
        return present(type="file", filename=part.name)
    return file_part(part)


class _Steps:
    """Gives the steps of the agents in one turn, each as a list of parts."""

    def __init__(self, chat: WebChat, turn: PastTurn, state: ChatState) -> None:
        self.calls = {id(each.past): each for each in chat.calls_of(turn)}
        self._chat = chat
        self._is_abandoned = state.status_of(turn) == "unfinished"
        self._answers_in_line = {it.wait_id: it.answer for it in state.line if it.wait_id}

    def of(self, turns: Iterable[PastTurn], skipped: int = 0) -> list[list[Json]]:
        steps = []
        for step in [step for turn in turns for step in turn.steps][skipped:]:
            said = step.message
            if said.role is Role.USER:
                steps.append([{"type": "steering", "text": said.text}])
                continue
            calls, parts = iter(step.calls), []
            for kind, text in _sections(_pieces_of(said)):
                if kind == "call":
                    parts.append(self._call(self.calls[id(next(calls))]))
                else:
                    source = text if kind == "text" else None
                    parts.append(present(type=kind, html=render(text), text=source))
            made = [*said.parts, *(p for it in step.calls if it.result for p in it.result.parts)]
            files = [_file(each) for each in made if isinstance(each, Image | File)]
            steps.append([*parts, *files, *sources_of(said)])
        return steps

    def _call(self, call: ChatCall) -> Json:
        past = call.past
        shown: Json = {"type": "call", "id": call.id, "name": past.call.name, "status": past.state}
        shown |= {"input": input_of(past.call), "steps": self.of(past.agent)}
        result = past.result
        if self._is_abandoned and past.state == "running":  # Its process died.
            result = ToolResult(call.id, "It may have had its effect.", Outcome.INTERRUPTED)
        if result is not None:
            failure = self._chat.failure_of(result, is_the_pages=call.is_the_pages)
            outcome = (
                {"failure": failure.removeprefix("Denied: ")}
                if failure
                else {"output": result.text}
            )
            return shown | {"status": result.outcome} | outcome
        if call.pending is None:
            return shown
        wait = {"id": call.approval_id, "isEditable": self._chat.policy.allow_edits}
        shown["wait"] = wait | call.question_and_deadline
        if call.pending.id in self._answers_in_line:
            return shown | {"status": _status_after(call, self._answers_in_line[call.pending.id])}
        return shown | {"status": call.asks_for if call.asks_user else "waiting"}


def _status_after(call: ChatCall, answer: object) -> str:
    """Of a call whose answer is in line, as it is while another call runs."""
    if answer is False or isinstance(answer, Deny) or getattr(answer, "outcome", None) == "denied":
        return "denied"
    is_a_yes = answer is True or isinstance(answer, ToolCall)
    return "approved" if is_a_yes and call.asks_for == "approval" else "answered"


def _pieces_of(reply: Message) -> Iterator[tuple[str, str]]:
    for part in reply.parts:
        if isinstance(part, Text | Reasoning):
            yield "text" if isinstance(part, Text) else "reasoning", part.text
        elif isinstance(part, ToolCall):
            yield "call", part.name


def _merged(pieces: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    runs: list[tuple[str, list[str]]] = []
    for kind, text in pieces:
        if kind == "call" or not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [(kind, "".join(texts)) for kind, texts in runs]


def _sections(pieces: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """A reply as it is shown: texts joined, and a `<think>` block at its start set apart."""
    sections = _merged(pieces)
    match sections:
        case [("text", text), *rest]:
            block = _THINKING.match(text) or ("\n</think>" in text and _UNOPENED.match(text))
            if block:
                sections = [("reasoning", block[2]), ("text", text[block.end() :]), *rest]
    return [(kind, text) for kind, text in sections if kind == "call" or text.strip()]


# The live stream


async def live(chat: WebChat, query: QueryParams) -> Writer:
    """Sends at most one update for each frame, with all that has happened since the last."""
    turn_id = query.get("turn", "")
    if (turn := await chat.turn(turn_id)) is None:
        raise HTTPException(409, "The chat has no such turn.")
    # The progress of the last reply's calls comes again, and so do the replies of their agents.
    replies = replies_of(turn)
    updates, after = _Updates({"": len(replies)}), replies[-1].position if replies else None

    async def write(send: SendFrames) -> None:
        async def send_updates() -> None:
            while not updates.is_over:
                await updates.has_news.wait()
                await send([await updates.take()])
                await trio.sleep(_FRAME_SECONDS)

        watch = chat.runner.find(chat.id, turn_id).watch(after=after, whole=True)
        async with open_plain_nursery() as nursery, watch as events:
            nursery.start_soon(send_updates)
            async for event in events:
                updates.note(event)

    return write


@define
class _ReplyDraft:
    """A reply that is being written: its `pieces`, and the sections that the page has of it."""

    agent: str
    reply: int
    pieces: list[tuple[str, str]] = Factory(list)
    sent: list[tuple[str, str, MarkdownStream]] = Factory(list)

    def changes(self, sections: list[tuple[str, str]]) -> Iterator[Json]:
        which = {"agent": self.agent, "reply": self.reply}
        pairs = zip(self.sent, sections, strict=False)
        if len(sections) < len(self.sent) or not all(
            old[0] == new[0] and new[1].startswith(old[1]) for old, new in pairs
        ):
            self.sent = []
            yield which | {"discard": True}
        for at, (kind, text) in enumerate(sections):
            if at == len(self.sent):
                self.sent.append((kind, "", MarkdownStream()))
            _, sent, markdown = self.sent[at]
            self.sent[at] = kind, text, markdown
            if new := text[len(sent) :]:
                change = (
                    {"name": text, "status": "preparing"} if kind == "call" else markdown.add(new)
                )
                yield which | {"part": at, "type": kind} | change


@define
class _Updates:
    """Gathers a turn's events between two frames. `replies` counts each agent's stored ones."""

    replies: dict[str, int]
    has_news: trio.Event = Factory(trio.Event)
    is_over: bool = False
    _flags: Json = Factory(dict)
    _notice: str = ""
    _progress: dict[str, str] = Factory(dict)
    _drafts: dict[str, _ReplyDraft] = Factory(dict)  # By agent.
    _changed: dict[tuple[str, int], _ReplyDraft] = Factory(dict)

    def note(self, outer: Event) -> None:
        agent, event = agent_and_event(outer)
        if outer.position is not None:
            self._flags["changed"] = True
        match event:
            case TextDelta(text) | ReasoningDelta(text):
                kind = "text" if type(event) is TextDelta else "reasoning"
                self._draft(agent).pieces.append((kind, text))
            case ToolCallStarted(name=name):
                self._draft(agent).pieces.append(("call", name))
            case MessageCompleted() if outer.position is not None:
                # The page keeps what it has of the draft until it has the stored reply.
                reply = self._draft(agent).reply
                del self._drafts[agent], self._changed[agent, reply]
                self.replies[agent] = reply + 1
            case MessageCompleted() | AttemptDiscarded():
                self._draft(agent).pieces = []
            case ToolProgress(call_id, text):
                self._progress[f"{agent}/{call_id}" if agent else call_id] = text
            case TurnEnded() if not agent:
                self._flags |= {"changed": True, "ended": True}
        if not agent:
            self._notice = (notice_of(event) or {}).get("text", "")
        self.has_news.set()

    async def take(self) -> Json:
        update = {**self._flags, "notice": self._notice, "progress": self._progress}
        work = []
        for draft in self._changed.values():
            draft.pieces = _merged(draft.pieces)
            work.append(draft.changes(_sections(draft.pieces)))
        self.is_over, self.has_news = "ended" in update, trio.Event()
        self._flags, self._progress, self._changed = {}, {}, {}
        drafts = await run_in_thread_if_large(
            lambda: [it for each in work for it in each], large=bool(work)
        )
        return update | {"drafts": drafts}

    def _draft(self, agent: str) -> _ReplyDraft:
        if agent not in self._drafts:
            self._drafts[agent] = _ReplyDraft(agent, self.replies.get(agent, 0))
        draft = self._drafts[agent]
        return self._changed.setdefault((agent, draft.reply), draft)
