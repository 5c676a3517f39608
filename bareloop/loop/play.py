"""The loop: it does what the history says, until that is to stop or to wait."""

from collections.abc import Awaitable, Callable

from bareloop.conversation.history import Step
from bareloop.conversation.messages import StopReason
from bareloop.errors import SessionError
from bareloop.loop.control import FINISHING
from bareloop.loop.log import Log
from bareloop.loop.turn import Turn

Action = Callable[[], Awaitable[None]]


async def play(turn: Turn, log: Log, ask_model: Action, run_calls: Action) -> StopReason:
    history = log.history
    await log.save()
    while True:
        await turn.proceed()
        log.record_steering()
        match history.next_step():
            case Step.ASK if turn.control.state is FINISHING and (
                turn.round or history.between_rounds
            ):
                return StopReason.STOPPED
            case Step.ASK if turn.backed_up:
                await turn.wait_for_reader()
            case Step.ASK:
                await ask_model()
            case Step.RUN:
                await run_calls()
            case Step.STEER:
                await log.commit(*history.closing())
            case Step.WAIT:
                return StopReason.SUSPENDED
            case Step.STOP:
                assert history.ending is not None
                if turn.control.end_unless_steered(history.ending.stop_reason):
                    return history.ending.stop_reason


async def settle(turn: Turn, log: Log) -> None:
    """Leave the history valid or waiting, with a record of how the turn ended."""
    reason, error = turn.control.ending
    # A failing store, or a hand-over to another process, is like a crash: the turn is not over.
    over = not isinstance(error, SessionError)
    log.record_steering()
    history = log.history
    waits = reason is StopReason.SUSPENDED
    records = history.closing() if over and not waits else history.repairs()
    log.record(*records)
    if over:
        log.record_ending(reason, error)
    try:
        await log.save()
    finally:
        turn.pending = history.pending
    log.report(records)
