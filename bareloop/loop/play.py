"""The loop: it does what the history says, until that is to stop or to wait."""

from collections.abc import Awaitable, Callable

from bareloop.conversation.history import History, Step
from bareloop.conversation.messages import Message, Role, Source, StopReason
from bareloop.conversation.records import MessageAdded, Record, TurnResumed
from bareloop.conversation.rules import user_message
from bareloop.errors import ConfigError, SessionError
from bareloop.loop.control import FINISHING
from bareloop.loop.log import Log
from bareloop.loop.turn import Turn

_GO_ON = "Your last reply was cut off. Go on from where it stopped."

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


def opening(history: History, prompt: Message | None, turn_id: str) -> list[Record]:
    """The records with which a turn begins."""
    if prompt is not None:
        return [MessageAdded(prompt)]
    last = history.messages[-1] if history.messages else None
    if last and (
        history.calls or last.role is not Role.ASSISTANT or last.stop_reason is StopReason.PAUSE
    ):
        return [TurnResumed(turn_id)]
    if last and (last.partial or last.stop_reason is StopReason.MAX_TOKENS):
        # Many models refuse a request that ends in their own text.
        return [TurnResumed(turn_id), MessageAdded(user_message(_GO_ON, turn_id, Source.LOOP))]
    raise ConfigError("there is no unfinished turn to go on with; give a prompt, not None")


async def settle(turn: Turn, log: Log) -> None:
    """Leave the history valid or waiting, with a record of how the turn ended."""
    reason, error = turn.control.ending
    # A failing store, or a hand-over to another process, is like a crash: the turn is not over.
    over = not isinstance(error, SessionError)
    log.record_steering()
    history = log.history
    records = history.closing() if over and reason != "suspended" else history.repairs()
    log.record(*records)
    if over:
        log.record_ending(reason, error)
    turn.pending = history.pending
    await log.save()
    log.report(records)
