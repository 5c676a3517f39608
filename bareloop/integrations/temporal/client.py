"""Submitting turns, and reaching them afterwards, from any process."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from bareloop import (
    ConfigError,
    Message,
    Prompt,
    SessionError,
    Store,
    TurnCancelled,
    TurnOutput,
)
from bareloop.adapters import open_plain_nursery, require_number, require_trio, user_message
from bareloop.integrations.temporal import past, payloads
from bareloop.integrations.temporal.connection import (
    DEFAULT_TASK_QUEUE,
    SdkThread,
    connect,
    open_sdk_thread,
    refusal,
)
from bareloop.integrations.temporal.payloads import Cancel, Ending, Line, Submission
from bareloop.integrations.temporal.progress import Follower, TurnProgress

T = TypeVar("T")


@asynccontextmanager
async def open_temporal(
    store: Store,
    *,
    address: str | None = None,
    namespace: str | None = None,
    task_queue: str = DEFAULT_TASK_QUEUE,
    takeover_after: float = 10,
) -> AsyncIterator["TemporalClient"]:
    """Connect to Temporal. `store` is on the PostgreSQL database that the workers use.

    A turn submitted here goes to another worker when its own is silent for `takeover_after` s.
    """
    require_trio()
    if not isinstance(store, Store):
        raise ConfigError(
            "store should be the result of `async with open_store(...)`, "
            f"not a {type(store).__name__}"
        )
    _require_label("task_queue", task_queue)
    require_number("takeover_after", takeover_after, least=1)
    if takeover_after > 86_400:
        raise ConfigError(f"takeover_after must be at most 86400 s, a day, not {takeover_after!r}")
    async with open_sdk_thread() as thread:
        sdk = await thread.call(connect, address, namespace)
        yield TemporalClient(sdk, thread, store, task_queue, takeover_after)


class TemporalClient:
    """Serves any number of conversations and tasks. Get one from `open_temporal`."""

    def __init__(
        self, sdk: Client, thread: SdkThread, store: Store, task_queue: str, takeover_after: float
    ) -> None:
        self._sdk = sdk
        self._thread = thread
        self._store = store
        self._task_queue = task_queue
        self._takeover_after = takeover_after

    async def submit(
        self,
        session_id: str,
        prompt: Prompt,
        *,
        turn_id: str | None = None,
        timeout: float | None = None,
    ) -> "SubmittedTurn":
        """Put a turn in its conversation's line, durably. To repeat a `turn_id` adds nothing.

        `timeout` is the loop's: it leaves out the wait in line, and starts afresh at a resumption.
        """
        require_number("timeout", timeout, optional=True)
        turn = self.find(session_id, os.urandom(12).hex() if turn_id is None else turn_id)
        submission = Submission(
            session_id=session_id,
            turn_id=turn.turn_id,
            prompt=payloads.encode_prompt(user_message(prompt, turn.turn_id)),
            timeout=timeout,
            takeover_after=self._takeover_after,
        )
        await turn._call(self._start, submission)
        return turn

    def find(self, session_id: str, turn_id: str) -> "SubmittedTurn":
        """A turn that any process has submitted. An unknown one is a `ConfigError` when used."""
        _require_label("session_id", session_id)
        _require_label("turn_id", turn_id)
        return SubmittedTurn(self, session_id, turn_id)

    async def _start(self, submission: Submission) -> None:
        session_id, turn_id = submission["session_id"], submission["turn_id"]
        name = payloads.turn_workflow(session_id, turn_id)
        digest = payloads.digest(
            [
                part.get("text") or [part["data"], part["url"]]
                for part in submission["prompt"]["parts"]
            ]
        )
        # A frozen worker may hold a step of either workflow for this long.
        task_timeout = timedelta(seconds=min(self._takeover_after, 10))
        try:
            await self._sdk.start_workflow(
                payloads.TURN,
                submission,
                id=name,
                task_queue=self._task_queue,
                task_timeout=task_timeout,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo={payloads.DIGEST: digest},
            )
        except WorkflowAlreadyStartedError:
            earlier = await self._sdk.get_workflow_handle(name).describe()
            if await earlier.memo_value(payloads.DIGEST) != digest:
                raise ConfigError(
                    f"{session_id!r} has a turn {turn_id!r} with another prompt; use a new turn_id"
                ) from None
            if earlier.status is not WorkflowExecutionStatus.RUNNING:
                return
        await self._sdk.start_workflow(
            payloads.CONVERSATION,
            Line(turns=[]),
            id=payloads.conversation_workflow(session_id),
            task_queue=self._task_queue,
            task_timeout=task_timeout,
            start_signal=payloads.JOIN,
            start_signal_args=[name],
        )


class SubmittedTurn:
    """One turn, waiting, running or ended. It goes on whatever becomes of this process."""

    def __init__(self, client: TemporalClient, session_id: str, turn_id: str) -> None:
        self.session_id = session_id
        self.turn_id = turn_id
        self._thread = client._thread
        self._store = client._store
        self._handle = client._sdk.get_workflow_handle(payloads.turn_workflow(session_id, turn_id))

    def __repr__(self) -> str:
        return f"<turn {self.turn_id!r} of {self.session_id!r}>"

    async def output(self) -> TurnOutput[None]:
        """Wait for the `text`, `stop_reason` and `usage`, or raise what the turn raised."""
        try:
            ending: Ending = await self._call(self._handle.result)
        except WorkflowFailureError as failure:
            reason = f"its workflow was ended in Temporal ({failure.cause})"
            ending = payloads.encode_ending(None, TurnCancelled(reason))
        if (text := ending["text"]) is None:
            text = past.last_text(await self.messages())
            if not text and ending["error"] is None:
                raise ConfigError(
                    f"the text of {self!r} is only in its journal, which this store lacks: "
                    "it was deleted, or the workers use another database"
                )
        return payloads.decode_ending(ending, text)

    def follow(self) -> AsyncIterator[TurnProgress]:
        """How the turn stands now, and then at each change, until it has ended."""
        return Follower(self._describe)

    async def messages(self) -> tuple[Message, ...]:
        """What the turn has added to the history so far. This reads the whole conversation."""
        try:
            records = await self._store.export(self.session_id)
        except ConfigError:  # Nothing has been stored yet.
            await self._describe()
            return ()
        since = past.since_prompt(records, self.turn_id, closed=False)
        return tuple(each for each in since if each.turn_id == self.turn_id)

    async def steer(self, text: str) -> bool:
        """True means that the text is in the journal; False, that the turn is not running."""
        return await self._store.steer(self.session_id, text, turn_id=self.turn_id)

    async def cancel(self, reason: str | None = None) -> bool:
        """Stop this turn for good, waiting or running. Returns whether a running one got it."""
        if reason not in (None, ""):
            _require_label("reason", reason)
        taken = False

        async def send() -> None:
            nonlocal taken
            taken = await self._store.cancel(self.session_id, reason, turn_id=self.turn_id) or taken

        async def send_ahead() -> None:
            with contextlib.suppress(SessionError):
                await send()

        # The order that `gate` needs is to record and then send. To send ahead is only quicker.
        async with open_plain_nursery() as nursery:
            nursery.start_soon(send_ahead)
            await self._call(self._record, Cancel(reason=reason))
        try:
            await send()
        except SessionError as error:
            message = f"the cancel is recorded, but a running turn may have missed it: {error}"
            raise SessionError(message, kind=error.kind) from None
        return taken

    async def _record(self, cancel: Cancel) -> None:
        try:
            await self._handle.signal(payloads.CANCEL, cancel)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            await self._handle.describe()  # It has ended, unless this fails too.

    async def _describe(self) -> WorkflowExecutionDescription:
        return await self._call(self._handle.describe)

    async def _call(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        try:
            return await self._thread.call(function, *args)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise refusal(error) from None
            raise ConfigError(
                f"Temporal has no turn {self.turn_id!r} of {self.session_id!r}: it was never "
                "submitted, or it ended longer ago than the namespace's retention"
            ) from None


def _require_label(name: str, value: object) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= payloads.MAX_LABEL_CHARS:
        given = f"{len(value)} characters" if isinstance(value, str) else type(value).__name__
        raise ConfigError(
            f"{name} is a string of 1 to {payloads.MAX_LABEL_CHARS} characters, not {given}"
        )
