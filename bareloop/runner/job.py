"""One process's try at a submitted turn. Only the journal says what was already done.

No cancel is lost, whenever it comes. Whoever cancels records that first, and then sends it through
the store. A job makes itself reachable through the store first, and then reads its orders. So at
least one of them sees the other.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio
from attrs import evolve

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, Role, Usage
from bareloop.conversation.records import Snapshot
from bareloop.errors import ApiError, ConfigError, LoopError, SessionError, TurnCancelled
from bareloop.events import Event, ToolFinished, ToolStarted, TurnEnded, TurnStarted
from bareloop.loop.control import TurnControl
from bareloop.loop.core import BareLoop
from bareloop.output import TurnOutput
from bareloop.plugins import Plugin, caller_plugins
from bareloop.protocols import Ask, Journal, Reply, Request, SharedJournal
from bareloop.runner.broadcast import Broadcast
from bareloop.runner.orders import Cancel, Ending, Order, Resolution, encode_ending, last_event
from bareloop.runner.trace import Trace, begins, read_trace
from bareloop.secrets import get_logger
from bareloop.serial import from_dict
from bareloop.stores.store import Store
from bareloop.tools.definition import Tool

logger = get_logger("bareloop.runner")

#: Makes the loop for one turn, as `BareLoop(..., journal=journal)`. It may be async.
MakeLoop = Callable[[Journal], BareLoop | Awaitable[BareLoop]]
ReadOrders = Callable[[], Awaitable[tuple[Order, Cancel | None]]]

_UNKNOWN = Usage(complete=False)
_FAILED = "the turn %r of %r failed"


class Job(Plugin):
    """Takes a turn from wherever its journal leaves it to its ending, unless it is handed over.

    `tried` says that another job may have begun the turn, and `retries` how many endings in an
    `ApiError` to go on from. `output_type` stands in for the order's schema.
    """

    inheritable = is_guard = False

    def __init__(
        self,
        store: Store,
        make_loop: MakeLoop,
        turn_id: str,
        *,
        tried: bool,
        retries: int = 0,
        output_type: Any = None,
        plugins: Sequence[Plugin] = (),
    ) -> None:
        self.control = _Control(turn_id)
        #: The turn's events, stored ones first. The engine adds the last, with `announce`.
        self.broadcast = Broadcast()
        #: The names of the tools that are running, by call id.
        self.tools: dict[str, str] = {}
        self._store = store
        self._make_loop = make_loop
        self._tried = tried
        self._retries = retries
        self._output_type = output_type
        self._plugins = plugins
        self._trace = Trace((), turn_id)
        self._preparing = trio.CancelScope()
        self._leaving = self._asking = False
        self._last: Event | None = None

    async def run(self, journal: Journal, read_orders: ReadOrders) -> Ending | None:
        """The ending, or None if it was handed over. A `SessionError` means to try again later."""
        assert isinstance(journal, SharedJournal)
        journal.attach(self.control)
        try:
            with self._preparing:
                await journal.append(())
                orders = await read_orders()
                return await self._conclude(journal, *orders)
            return None
        finally:
            journal.attach(None)

    def hand_over(self, *, drop_reply: bool = False, drop_tools: bool = False) -> None:
        """Leave the turn unfinished, by default when this round is done."""
        self._leaving = True
        if self._last is None:
            self._preparing.cancel()
        elif drop_tools or (drop_reply and self._asking):
            self.control.fail(_HandedOver())

    def announce(self, ending: Ending) -> None:
        """Give the watchers the turn's last event."""
        turn_id = self.control.turn_id
        if self._last is None and not self._trace.began:
            self.broadcast.publish(TurnStarted(turn_id=turn_id))
        rounds = self._trace.rounds if self._last is None else self._last.round
        self.broadcast.publish(evolve(last_event(ending, turn_id), round=rounds))

    # As the turn's outermost plugin.

    async def model(self, request: Request, ask: Ask) -> Reply:
        if self._leaving:
            raise _HandedOver
        self._asking = True
        try:
            reply = await ask(request)
        finally:
            self._asking = False
        if self._leaving:  # If it was dropped at its last instant, its calls could not start.
            await self.control.proceed()
        return reply

    def event(self, event: Event) -> None:
        self._last, kind = event, type(event)
        if kind is TurnEnded or (kind is TurnStarted and self._trace.began):
            return
        if type(event) is ToolStarted:
            self.tools[event.call.id] = event.call.name
        elif type(event) is ToolFinished:
            self.tools.pop(event.result.call_id, None)
        self.broadcast.publish(event)

    # The work

    async def _conclude(
        self, journal: Journal, order: Order, cancel: Cancel | None
    ) -> Ending | None:
        if cancel is not None:
            self.control.cancel(cancel["reason"])
        try:
            self._trace = trace = await self._look_back(journal)
            for event in trace.events:
                self.broadcast.publish(event)
            if (ended := trace.ending) and not self._is_retry(ended.error):
                usage = trace.usage + _UNKNOWN
                stored = TurnOutput[Any](
                    text=trace.text, stop_reason=ended.stop_reason, usage=usage
                )
                if ended.stop_reason == "cancelled" and ended.error is None:
                    return encode_ending(stored, TurnCancelled(cancel and cancel["reason"]))
                return encode_ending(stored, ended.error)
            return encode_ending(self._whole(await self._play(journal, order)))
        except _HandedOver:
            return None
        except LoopError as error:
            if isinstance(error, SessionError) and error.kind in ("owned", "store"):
                raise
            if not isinstance(error, TurnCancelled):  # Nobody may be waiting to be told.
                logger.warning(_FAILED + ": %s", order["turn_id"], order["session_id"], error)
            return encode_ending(error.output and self._whole(error.output), error)
        except Exception as error:  # The user's own code, which would only fail again.
            logger.exception(_FAILED, order["turn_id"], order["session_id"])
            message = f"the worker raised {type(error).__name__}: {error}; its log has the rest"
            return encode_ending(None, LoopError(message))

    async def _look_back(self, journal: Journal) -> Trace:
        """It reads the whole past only if a snapshot may hide the start of the turn."""
        live, turn_id = journal.load(), self.control.turn_id
        if live and isinstance(live[0], Snapshot):
            others = {begins(record) for record in live} - {None, turn_id}
            if self._tried or not others:
                return await read_trace(self._store, journal.session_id, turn_id)
        return Trace(live, turn_id)

    def _is_retry(self, error: BaseException | None) -> bool:
        return isinstance(error, ApiError) and self._trace.failures <= self._retries

    def _whole(self, output: TurnOutput[Any]) -> TurnOutput[Any]:
        trace = self._trace
        if not trace.began or trace.ending:
            return output
        usage = output.usage + _UNKNOWN  # What the reply that was lost had cost is not known.
        return evolve(output, text=output.text or trace.text, usage=usage)

    async def _play(self, journal: Journal, order: Order) -> TurnOutput[Any]:
        trace, control = self._trace, self.control
        # One that has begun goes to the loop even if cancelled, which answers its open calls.
        if control.stopping and (trace.left_behind or not trace.began):
            raise control.ending.error or TurnCancelled()
        if trace.left_behind:
            raise SessionError(
                "the turn was left unfinished, and its conversation has gone on without it; "
                "submit the prompt again, with a new turn_id",
                kind="busy",
            )
        with trio.CancelScope() if trace.began else control.making as making:
            made = self._make_loop(journal)
            loop = await made if inspect.isawaitable(made) else made
        if making.cancelled_caught:
            raise control.ending.error or TurnCancelled()
        if not isinstance(loop, BareLoop) or loop.session_id != journal.session_id:
            raise ConfigError(
                "make_loop, which a worker's factory must yield, is a function that takes a "
                "journal, and returns BareLoop(..., journal=journal)"
            )
        for spec in order.get("tools", ()):
            loop.tools.add(Tool.from_schema(function=None, **spec))
        prompt = None if trace.began else await self._begin(loop, journal, order)
        await trio.lowlevel.checkpoint_if_cancelled()  # From here on, `control` stops it.
        return await loop.turn(
            prompt.parts if prompt else None,  # type: ignore[arg-type]
            output_type=self._output_type or order.get("output_schema"),
            timeout=order.get("timeout"),
            tool_choice=_choice(order, trace.rounds),
            plugins=[self, *self._plugins],
            control=control,
        )

    async def _begin(self, loop: BareLoop, journal: Journal, order: Order) -> Message | None:
        """Do what comes before the turn, unless an earlier job has, and give its prompt."""
        prompt: Message | None = from_dict(order["prompt"]) if order["prompt"] else None
        if "resolution" in order:
            await _resolve(loop, History(journal.load()), order["resolution"])
        if (to := order.get("rewind_to")) is None:
            return prompt
        if prompt is None:
            said = (await read_trace(self._store, journal.session_id, to)).messages
            if not said or (prompt := said[0]).role is not Role.USER or prompt.source:
                raise ConfigError(f"there is no turn {to!r} with a prompt to ask again")
        # Nothing is dropped for a turn that the loop would refuse.
        if hasattr(loop.client, "check"):
            loop.client.check(prompt)
        choices = ["auto", "none", *(each.name for each in loop.tools)]
        if (choice := _choice(order, 0)) not in choices + ["required"] * bool(loop.tools):
            raise ConfigError(f"tool_choice={choice!r} cannot be met: give one of {choices}")
        match journal.load():
            case [Snapshot("rewound", before=before)] if before == to:
                pass
            case _:
                await loop.rewind(to)
        return prompt


async def _resolve(loop: BareLoop, history: History, given: Resolution) -> None:
    call_id, answer = given["call_id"], given["answer"]
    # A turn that was ahead in line may have answered the call, or rewound it.
    if call_id not in history.calls or history.messages[-1].turn_id != given["asked_in"]:
        raise no_longer_waits(call_id)
    await loop.resolve(
        call_id,
        answer if isinstance(answer, bool) else from_dict(answer),
        plugins=caller_plugins.get(),
    )


def no_longer_waits(call_id: str) -> ConfigError:
    return ConfigError(f"the call {call_id!r} does not wait for an answer; see `pending`")


def _choice(order: Order, rounds: int) -> str:
    """A forced call holds for the first round only."""
    choice = order.get("tool_choice", "auto")
    return "auto" if rounds and choice != "none" else choice


class _Control(TurnControl):
    """It also stops a `make_loop` that is slow, or hangs."""

    def __init__(self, turn_id: str) -> None:
        super().__init__(turn_id)
        self.making = trio.CancelScope()

    def fail(self, error: Exception) -> bool:
        if not self.started:  # Until then, only the turn's own thread can reach it.
            self.making.cancel()
        return super().fail(error)


class _HandedOver(SessionError):
    def __init__(self) -> None:
        super().__init__("the turn was handed over", kind="process")
