"""The events of a turn as its output keeps them: deltas merged, discarded ones dropped."""

from attrs import evolve

from bareloop.conversation.text import valid_unicode
from bareloop.events import (
    AttemptDiscarded,
    Cited,
    Event,
    MessageCompleted,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)

SNAPSHOT_BYTES = 256 * 1024
_SNAPSHOT_MARKER = "\n[... truncated]"

_Piece = TextDelta | ReasoningDelta | ToolCallDelta


class Digest:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._live = 0  # Where the current attempt's events begin.
        self._run: _Piece | None = None  # The first of the latest run of like deltas.
        self._pieces: list[str] = []
        self._live_text: list[str] = []
        self._previewed: tuple[list[str], int, str] = [], 0, ""  # Pieces, how many, their text.
        self._replied_in = -1
        self.last_reply = ""

    def add_piece(self, piece: _Piece) -> None:
        run, kind, text = self._run, type(piece), piece.text
        if type(run) is not kind or (
            kind is ToolCallDelta and run.call_id != piece.call_id  # type: ignore[union-attr]
        ):
            self._end_run()
            self._run = piece
        self._pieces.append(text)
        if kind is TextDelta:
            self._live_text.append(text)

    def add(self, event: Event) -> None:
        self._end_run()
        if isinstance(event, AttemptDiscarded):
            self._events[self._live :] = [
                each
                for each in self._events[self._live :]
                if not isinstance(each, _Piece | ToolCallStarted | Cited)
            ]
        self._events.append(event)
        if isinstance(event, MessageCompleted):
            self.last_reply, self._replied_in = event.message.text, event.round
        if isinstance(event, AttemptDiscarded | MessageCompleted):
            self._live, self._live_text = len(self._events), []

    def forget(self, round: int) -> None:
        """Drop the events up to this round. Call it between rounds."""
        self._events = [each for each in self.events if each.round > round]
        self._live = len(self._events)

    def _end_run(self) -> None:
        if self._run is not None:
            text = valid_unicode("".join(self._pieces))
            self._events.append(
                self._run if text is self._run.text else evolve(self._run, text=text)
            )
            self._run, self._pieces = None, []

    @property
    def live_text(self) -> str:
        """The text since the last completed message, less what was discarded."""
        return valid_unicode("".join(self._live_text))

    def preview(self, round: int, limit: int) -> str:
        """The start of this round's reply, whether still coming or complete. For any thread."""
        pieces, count, text = self._previewed
        if pieces is not self._live_text:
            pieces, count, text = self._live_text, 0, ""
        if len(text) < limit:
            new = pieces[count:]
            text += "".join(new)
            self._previewed = pieces, count + len(new), text
        if not text and self._replied_in == round:
            text = self.last_reply
        return valid_unicode(text[:limit])

    def snapshot(self, round: int) -> str:
        text = self.preview(round, SNAPSHOT_BYTES + 1)
        data = text.encode()
        if len(data) <= SNAPSHOT_BYTES:
            return text
        kept = data[: SNAPSHOT_BYTES - len(_SNAPSHOT_MARKER)]
        return kept.decode(errors="ignore") + _SNAPSHOT_MARKER

    @property
    def events(self) -> tuple[Event, ...]:
        self._end_run()
        return tuple(self._events)

    @property
    def reasoning(self) -> str:
        rounds: dict[int, list[str]] = {}
        for event in self.events:
            if isinstance(event, ReasoningDelta):
                rounds.setdefault(event.round, []).append(event.text)
        return "\n\n".join(map("".join, rounds.values()))
