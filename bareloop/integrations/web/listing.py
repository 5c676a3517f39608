"""The list of chats, a page at a time."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime, timedelta

from bareloop import Conversation, File, LoopError, Store
from bareloop.integrations.web.content import Json
from bareloop.integrations.web.wording import Refused

MAX_PAGE = 200

_MAX_LOOKED_AT = 2000
_TITLE_CHARS = 80
_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


async def list_chats(
    store: Store, query: Mapping[str, str], may_see: Callable[[str], Awaitable[bool]]
) -> Json:
    """A cursor is only a time, since the id of the chat that it stands on may be another user's."""
    try:
        limit = int(query.get("limit", "50"))
        before = _EPOCH + int(query["after"]) * _TICK if query.get("after") else None
    except (ValueError, OverflowError):
        limit = 0
    if not 1 <= limit <= MAX_PAGE:
        raise Refused(400, f"limit is from 1 to {MAX_PAGE}, and after is a page's `next`.")
    chats: list[Json] = []
    last, looked_at = Conversation("-", before, before, 0) if before else None, 0
    while page := await store.list(prefix=query.get("prefix", ""), after=last, limit=MAX_PAGE):
        for each in page:
            is_full = len(chats) >= limit or looked_at >= _MAX_LOOKED_AT
            if last and is_full and each.updated != last.updated:
                return {"chats": chats, "next": str((last.updated - _EPOCH) // _TICK)}
            last, looked_at = each, looked_at + 1
            if each.updated != before and await may_see(each.session_id):
                title, updated = await _title(store, each), each.updated.isoformat()
                chats.append({"id": each.session_id, "title": title, "updated": updated})
    return {"chats": chats, "next": None}


async def _title(store: Store, chat: Conversation) -> str:
    """A chat that has none gets the start of its first prompt, which is then kept."""
    if isinstance(title := chat.metadata.get("title"), str):
        return title
    title = ""
    with contextlib.suppress(LoopError):  # One that is damaged or just deleted spoils no list.
        for first in (await store.read(chat.session_id)).messages[:1]:
            names = (each.name or "" for each in first.parts if isinstance(each, File))
            title = " ".join((first.text or " ".join(names))[:1000].split())[:_TITLE_CHARS]
            await store.annotate(chat.session_id, {"title": title})
    return title
