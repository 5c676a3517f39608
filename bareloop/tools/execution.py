"""Running one call's function under its timeout and its cancel policy."""

import contextlib
import inspect
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import trio

from bareloop.conversation.history import History
from bareloop.conversation.messages import Outcome, ToolCall, ToolResult, Usage
from bareloop.conversation.rules import TIMED_OUT, unfinished
from bareloop.conversation.text import valid_unicode
from bareloop.conversation.waits import Suspend
from bareloop.errors import CutOff, ProgramError, SessionError
from bareloop.events import ToolProgress
from bareloop.secrets import get_logger, hide_credentials
from bareloop.support import open_plain_nursery
from bareloop.tools.context import ToolContext, read_state
from bareloop.tools.definition import Tool
from bareloop.tools.results import as_result
from bareloop.tools.threads import NoThread, ThreadSlot

if TYPE_CHECKING:
    from bareloop.loop.rounds import Rounds

logger = get_logger()

# What asyncio and trio say when they are awaited on each other. Neither has a class for it.
_WRONG_EVENT_LOOP = re.compile(
    "no (running|current) event loop|unrecognized yield message|got bad yield"
    "|must be called from async context"
)


class CallContext(ToolContext):
    """The context of a call in a running turn."""

    def __init__(self, call: ToolCall, rounds: "Rounds") -> None:
        turn = rounds.turn
        super().__init__(
            call, rounds.loop.session_id, turn_id=turn.id, round=turn.round, metadata=turn.metadata
        )
        self.rounds = rounds
        self.plugins = rounds.hooks.plugins
        self.stored_states = rounds.history.states
        self.provide = rounds.provide
        #: The call has been entered before, by a turn that was suspended or cut off.
        self.is_reentry = False
        #: What the call's inner agent has said and done, if it has one.
        self.agent: History | None = None
        #: The tool should stop, and the call has its result.
        self.stopped = self.answered = False
        self._token = trio.lowlevel.current_trio_token()

    @property
    def path(self) -> tuple[str, ...]:
        """The ids of the agents' calls that this one runs inside, outermost first, and its own."""
        caller: CallContext | None = getattr(self.rounds.turn.control, "caller", None)
        return (*(caller.path if caller else ()), self.call.id)

    @property
    def cancelled(self) -> bool:
        if self.stopped or self.rounds.turn.control.stopping:
            return True
        if trio.lowlevel.in_trio_task():
            return trio.current_effective_deadline() == -math.inf
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            return True
        except RuntimeError:
            pass  # A thread of the tool's own, which trio does not know.
        return False

    def fail(self, error: Exception) -> None:
        self.rounds.turn.fail(error)

    def _spend(self, usage: Usage) -> None:
        self._on_trio(lambda: self.rounds.add_usage(usage))

    def _report(self, text: str) -> None:
        def publish() -> None:
            if not (self.answered or self.rounds.turn.control.stopping):
                self.rounds.turn.publish(ToolProgress(self.call.id, valid_unicode(text)))

        self._on_trio(publish)

    def _on_trio(self, action: Callable[[], object]) -> None:
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            action()
        else:  # Callbacks run in order, so this lands before the tool's result does.
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(action)


class Execution:
    """One entry into a tool. `outcome` is true at every instant, however `run` ends."""

    def __init__(
        self, tool: Tool, function: Callable[[], Any], context: CallContext, max_chars: int | None
    ) -> None:
        self.tool = tool
        self.context = context
        #: What the tool gave, or None if it has not come back.
        self.returned: ToolResult | Suspend | None = None
        self._function = function
        self._max_chars = max_chars
        self._id = context.call.id
        self._began = context.is_reentry

    @property
    def outcome(self) -> ToolResult | Suspend:
        return self.returned or unfinished(self._id, began=self._began)

    async def run(self) -> ToolResult | Suspend:
        """A hook may call this again, to retry."""
        context, tool = self.context, self.tool
        self.returned, context.error, context.stopped = None, None, False
        context.own_states = {cls: read_state(cls, context.stored_states) for cls in tool.states}
        try:
            run = self._shielded if tool.on_cancel == "shield" else self._timed
            if tool.is_async:
                await run(None)
            else:
                async with ThreadSlot(context.session_id) as slot:  # Before the timeout starts.
                    await run(slot)
        except NoThread as why:
            logger.warning("no thread for the tool %s: %s", tool.name, why)
            self._fail(f"Not run: there is no thread for it, because {why}. It had no effect.")
        except trio.Cancelled:
            # A tool that finished all the same keeps its result. The next checkpoint raises again.
            if self.returned is None:
                raise
        finally:
            context.stopped, context.is_reentry = True, False
        return self.outcome

    async def _shielded(self, slot: ThreadSlot | None) -> None:
        shield = trio.CancelScope(shield=True)

        @trio.lowlevel.enable_ki_protection
        async def start_grace_on_cancel() -> None:
            try:
                await trio.sleep_forever()
            finally:
                self.context.stopped = True
                shield.deadline = trio.current_time() + self.tool.grace

        async with open_plain_nursery() as nursery:
            with shield:
                nursery.start_soon(start_grace_on_cancel)
                await self._timed(slot)
            nursery.cancel_scope.cancel()

    async def _timed(self, slot: ThreadSlot | None) -> None:
        if (tool := self.tool).timeout is None:
            return await self._catching(slot)
        with trio.move_on_after(tool.timeout) as clock:
            await self._catching(slot)
        is_late = clock.cancelled_caught or (clock.cancel_called and not tool.is_async)
        if is_late and not isinstance(late := self.returned, Suspend):
            text = f"{TIMED_OUT} {tool.timeout:g} s."
            if late is None:
                self._fail(f"{text} It may have had its effect.")
            else:
                self._fail(f"{text} It could not be stopped, and ended later with:\n{late.text}")

    async def _catching(self, slot: ThreadSlot | None) -> None:
        name = self.tool.name
        try:
            value = await self._invoke(slot)
            if value is Suspend:
                raise ProgramError(f"{name} returned the class Suspend; write Suspend()")
            if isinstance(value, Suspend):
                self.returned = value
            else:
                self.returned = await as_result(self._id, value, self._max_chars)
        except _NotStarted:
            pass
        except CutOff as error:  # It has no result, so its call is interrupted.
            if self.context.rounds.turn.control.leaves_unfinished:
                self.context.fail(SessionError(str(error), kind="process"))
        except Exception as error:
            self.context.error = error
            self._fail(hide_credentials(_describe(error)))
            if mistake := _mistake_behind(error, name):
                self.context.fail(mistake)
            else:
                logger.warning("the tool %s raised", name, exc_info=True)
        except BaseExceptionGroup as group:
            # A nursery of the tool's failed while it was being cancelled.
            errors, rest = group.split(Exception)
            if errors:
                logger.warning("the tool %s raised as it stopped", name, exc_info=errors)
            raise rest or group from None

    def _fail(self, text: str) -> None:
        self.returned = ToolResult(self._id, text, Outcome.ERROR)

    @trio.lowlevel.disable_ki_protection
    async def _invoke(self, slot: ThreadSlot | None) -> object:
        try:
            if slot is None:
                value = self._begin()
            else:
                abandon, name = self.tool.on_cancel != "wait", f"bareloop tool {self.tool.name}"
                # In a tuple, since trio refuses a coroutine from a thread.
                (value,) = await slot.run(lambda: (self._begin(),), abandon=abandon, name=name)
            # Also for an async function behind a sync wrapper.
            return await value if inspect.isawaitable(value) else value
        except SystemExit as stop:  # From argparse, say. It must not end the other conversations.
            raise RuntimeError(f"the tool called sys.exit({stop.code!r})") from stop

    def _begin(self) -> object:
        # Set first, check second: a thread abandoned right here is then either seen to have
        # begun, or sees the cancel.
        began, self._began = self._began, True
        if self.context.cancelled:
            self._began = began
            raise _NotStarted
        return self._function()


class _NotStarted(Exception):
    pass


def _mistake_behind(error: Exception, name: str) -> ProgramError | None:
    """The error for the programmer, if no retry by the model could ever get past this one."""
    if isinstance(error, ProgramError):
        return error
    if type(error) not in (RuntimeError, TypeError) or not _WRONG_EVENT_LOOP.search(str(error)):
        return None
    mistake = ProgramError(
        f"the tool {name} is written for another event loop than it ran on ({error}); run asyncio "
        "tools through bareloop.integrations.bridge, where on_asyncio marks an inner agent's "
        "and on_trio marks those for trio"
    )
    mistake.__cause__ = error
    return mistake


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(_describe, error.exceptions))
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
