"""Sources, from each provider's shape to ours. One in a shape that is not known is left out."""

import codecs
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import evolve

from bareloop.clients.wires.blocks import Block
from bareloop.clients.wires.data import Json, any_mapping, any_objects, label
from bareloop.conversation.messages import Citation
from bareloop.events import Cited

#: The most that a reply keeps.
MAX_CITATIONS = 2000
# Each citation stores its own copy of its source's quote, so their total length is limited too.
_MAX_CHARACTERS = 1 << 23
_MAX_PARTS_CITED = 16  # The most parts of a reply that one citation spans.
_MAX_SOURCES = 100  # The most sources for one passage.
_MAX_SEARCHES = 100  # The most passages to look for in the text, which each search reads whole.


class Citations:
    """A reply's sources. Each is announced once, when the text that it is for has been shown."""

    def __init__(self) -> None:
        self._announced: dict[Citation, bool] = {}
        self._room = _MAX_CHARACTERS

    def add(self, citation: Citation, shown: int) -> list[Cited]:
        if citation in self._announced or len(self._announced) >= MAX_CITATIONS:
            return []
        size = sum(len(each or "") for each in (citation.url, citation.title, citation.quote))
        if size > self._room:
            return []
        self._room -= size
        due = self._announced[citation] = shown > 0 and citation.end <= shown
        return [Cited(citation)] if due else []

    def close(self, texts: Sequence[Block]) -> list[Cited]:
        """Hand each source to the blocks that it is for, and announce the rest."""
        texts = [block for block in texts if self._announced and block.length()]
        if not texts:
            return []
        starts = [block.offset or 0 for block in texts]
        size, late = starts[-1] + texts[-1].length(), []
        for given, announced in self._announced.items():
            citation = evolve(given, start=min(given.start, size), end=min(given.end, size))
            if not announced:
                late.append(Cited(citation))
            last = max(bisect_right(starts, citation.end - 1) - 1, 0)
            first = min(bisect_right(starts, citation.start) - 1, last)
            for n in range(first, last + 1)[:_MAX_PARTS_CITED]:
                block, start, end = texts[n], citation.start - starts[n], citation.end - starts[n]
                own = evolve(citation, start=max(start, 0), end=min(end, block.length()))
                block.citations.append(own)
        return late


def from_openai(annotation: Json, offset: int) -> Citation | None:
    """An annotation of text that begins at `offset`. Chat nests what Responses has flat."""
    fields = any_mapping(annotation.get("url_citation")) or annotation
    start = _index(fields.get("start_index", fields.get("index"))) or 0
    end = _index(fields.get("end_index")) or 0
    title = fields.get("title") or fields.get("filename") or fields.get("file_id")
    return _citation(offset + start, offset + end, fields.get("url"), title, fields.get("content"))


def from_perplexity(event: Json, text: str) -> Iterator[Citation | None]:
    """A list of pages, which the text refers to as [1], [2] and so on."""
    pages = any_objects(event.get("search_results"))
    if not pages and isinstance(urls := event.get("citations"), list):
        pages = [{"url": url} for url in urls]
    for number, page in enumerate(pages[:_MAX_SOURCES], 1):
        start = text.find(mark := f"[{number}]")
        span = (start, start + len(mark)) if start >= 0 else (0, 0)
        yield _citation(*span, page.get("url"), page.get("title"), page.get("snippet"))


def from_anthropic(fields: Json, start: int, end: int) -> Citation | None:
    return _citation(
        start,
        end,
        fields.get("url") or fields.get("source"),
        fields.get("title") or fields.get("document_title"),
        fields.get("cited_text"),
        _index(fields.get("document_index")),
    )


class Grounding:
    """Gemini's sources in one response. Their offsets count bytes, in a part or in all its text."""

    def __init__(self) -> None:
        self._chunks: list[Citation | None] = []
        #: Where each passage starts and ends, its text, and its sources.
        self._supports: list[tuple[list[int], str, list[Citation | None]]] = []

    def add(self, candidate: Json, part_offsets: Sequence[int]) -> None:
        """`part_offsets` are the bytes before each part, if the candidate holds all the text."""
        grounding = any_mapping(candidate.get("groundingMetadata"))
        given, known = any_objects(grounding.get("groundingChunks")), self._chunks
        sources = (next(iter(any_objects([*each.values()])), {}) for each in given[:MAX_CITATIONS])
        chunks = [*map(_source, sources)]
        # A stream's events bring either the new chunks or all of them.
        repeated = len(chunks) >= len(known) and chunks[: len(known)] == known
        known += chunks[len(known) :] if repeated else chunks
        del known[MAX_CITATIONS:]
        for support in any_objects(grounding.get("groundingSupports")):
            segment, numbers = support.get("segment"), support.get("groundingChunkIndices")
            if isinstance(segment, dict) and isinstance(numbers, list):
                part = _index(segment.get("partIndex"))
                base = part_offsets[part] if part and part < len(part_offsets) else 0
                numbers = [n for n in map(_index, numbers[:_MAX_SOURCES]) if n is not None]
                self._support(segment, base, [known[n] for n in numbers if n < len(known)])
        recited = any_mapping(candidate.get("citationMetadata"))
        for source in any_objects(recited.get("citationSources") or recited.get("citations")):
            self._support(source, 0, [_source(source)])

    def _support(self, segment: Json, base: int, sources: list[Citation | None]) -> None:
        if len(self._supports) < MAX_CITATIONS:
            span = [base + (_index(segment.get(name)) or 0) for name in ("startIndex", "endIndex")]
            self._supports.append((span, label(segment.get("text")), sources))

    def __bool__(self) -> bool:
        return bool(self._supports)

    def citations(self, text: str, offset: int) -> Iterator[Citation | None]:
        """The sources of `text`, which is the response's and begins at `offset` in the reply's."""
        places = _characters(text, sorted({at for span, _, _ in self._supports for at in span}))
        searches = 0
        for span, said, sources in self._supports:
            start, end = (places[place] for place in span)
            # A stream does not say where its parts begin, but the segment quotes its text.
            if said and not text.startswith(said, start) and searches < _MAX_SEARCHES:
                searches += 1
                if (found := text.find(said)) >= 0:
                    start, end = found, found + len(said)
            for each in sources:
                yield each and evolve(each, start=offset + start, end=offset + max(start, end))


def _source(fields: Json) -> Citation | None:
    return _citation(0, 0, fields.get("uri"), fields.get("title"), fields.get("text"))


def _characters(text: str, byte_offsets: list[int]) -> dict[int, int]:
    """How many characters come before each of these ascending offsets."""
    data, decode = text.encode(), codecs.getincrementaldecoder("utf-8")().decode
    places, passed, count = {}, 0, 0
    for offset in byte_offsets:
        count += len(decode(data[passed:offset]))
        places[offset], passed = count, offset
    return places


def _index(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _citation(
    start: int, end: int, url: Any, title: Any, quote: Any, document: int | None = None
) -> Citation | None:
    url, title, quote = (label(each) or None for each in (url, title, quote))
    if not (url or title or quote or document is not None):
        return None
    end = max(start, end)
    return Citation(start=start, end=end, url=url, title=title, quote=quote, document=document)
