"""From a step to the bytes that the server writes for it, without I/O."""

from collections.abc import Mapping, Sequence

from attrs import evolve, field, frozen

from bareloop.testing.dialects.base import STATUS_OF_KIND, Dialect, Piece, Received, encode
from bareloop.testing.script import Speech
from bareloop.testing.steps import Fault, Raw, Reset, Stall, Status, StreamError

_JSON = "application/json"
_SSE = "text/event-stream; charset=utf-8"


@frozen
class Plan:
    #: None sends not even a status line.
    status: int | None
    #: Each with the seconds to wait after it.
    writes: Sequence[tuple[bytes, float]] = ()
    then: Fault | None = None
    headers: Mapping[str, str] = field(factory=dict)
    delay: float = 0
    ping: bytes = b""


def plan_reply(
    step: Speech | Fault | Status | Raw, request: Received, dialect: Dialect, number: int
) -> Plan:
    headers = {"content-type": _SSE if request.stream else _JSON}
    if dialect.request_id_header:
        headers[dialect.request_id_header] = f"req_{number}"
    if isinstance(step, Status):
        body = dialect.error(step.status, "a scripted error") if step.body is None else step.body
        body = body if isinstance(body, bytes | str) else encode(body)
        step = Raw(body, status=step.status, headers=step.headers)

    if isinstance(step, Raw):
        if step.body.lstrip().startswith((b"{", b"[")):
            headers["content-type"] = _JSON
        else:
            headers["content-type"] = _SSE if step.status == 200 else "text/plain"
        headers |= {name.lower(): value for name, value in step.headers.items()}
        plan = Plan(step.status, [(step.body, 0)], step.then)
    elif isinstance(step, Speech):
        plan = (_streamed if request.stream else _whole)(step, request, dialect)
    else:
        plan = Plan(None if isinstance(step, Stall | Reset) else 200, then=step)

    if isinstance(fault := plan.then, StreamError):
        error = dialect.error(STATUS_OF_KIND[fault.kind], fault.message or "a scripted error")
        if fault.kind == "context_overflow":
            error = dialect.overflow(200_001, 200_000)
        writes = [*plan.writes, (dialect.error_event(error), 0)]
        plan = evolve(plan, writes=writes if request.stream else [(encode(error), 0)])
    return evolve(plan, headers=headers, ping=dialect.ping if request.stream else b" ")


def _streamed(speech: Speech, request: Received, dialect: Dialect) -> Plan:
    say, events = speech.say, list(dialect.events(speech, request))
    if say.then is not None:
        last = max((n for n, data in enumerate(events) if isinstance(data, Piece)), default=0)
        del events[last + 1 :]
    return Plan(200, [(e, say.gap if isinstance(e, Piece) else 0) for e in events], say.then)


def _whole(speech: Speech, request: Received, dialect: Dialect) -> Plan:
    """It takes as long as its stream would, and a fault comes halfway through the JSON."""
    say, body = speech.say, encode(dialect.whole(speech, request))
    delay = sum(gap for _, gap in _streamed(speech, request, dialect).writes) if say.gap else 0
    return Plan(200, [(body[: len(body) // 2] if say.then else body, 0)], say.then, delay=delay)
