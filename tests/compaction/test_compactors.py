"""What the compactors make of files, reasoning and a window that they were not given."""

import pytest

from bareloop import (
    ApiError,
    BareLoop,
    File,
    Message,
    Reply,
    SlidingWindow,
    Summarizer,
    ToolCall,
    ToolResult,
    estimate_tokens,
)
from bareloop.testing import ScriptedClient

PDF = File(b"%PDF-1.4 /Type /Pages" + b" /Type /Page" * 30, "report.pdf")


class Ask:
    def __init__(self, answer="The gist.", window=None):
        self.client = ScriptedClient(context_window=window)
        self.answer = answer
        self.prompts = []

    async def __call__(self, request, client=None):
        self.prompts.append(request.messages[0].text)
        return Reply(Message("assistant", self.answer))


def past(*parts, reply="Noted."):
    said = [Message("user", [*parts, "Filler. " * 1000]), Message("assistant", reply)]
    return [*said, Message("user", "Go on.")]


@pytest.mark.parametrize(("window", "pieces"), [(None, 1), (1000, 4)])
async def test_pieces_fit_the_window_of_the_loop_s_client(window, pieces):
    ask = Ask(window=window)
    await Summarizer().compact(past(), 300, ask)
    assert len(ask.prompts) == pieces


@pytest.mark.parametrize("compactor", [SlidingWindow(), Summarizer()])
async def test_a_loop_takes_the_window_from_its_client(compactor):
    loop = BareLoop(ScriptedClient(default="Noted.", context_window=1000), compactor=compactor)
    for _ in range(10):
        await loop.turn("Filler. " * 100)
    assert estimate_tokens(loop.history) < 1000


async def test_a_summary_holds_no_inline_reasoning():
    ask = Ask("<think>Let me see.</think>The gist.")
    note, _ = await Summarizer().compact(past(reply="<think>Secret.</think>Noted."), 300, ask)
    assert note.text.endswith("]\nThe gist.")
    assert "assistant: Noted." in ask.prompts[0]
    with pytest.raises(ApiError, match="came back empty"):
        await Summarizer().compact(past(), 300, Ask("<think>Let me"))


async def test_the_summarizer_reads_text_documents_and_hears_of_pdfs():
    ask = Ask()
    await Summarizer().compact(past(PDF, File(b"The code is 7.")), 300, ask)
    assert "'report.pdf'" in ask.prompts[0]
    assert "The code is 7." in ask.prompts[0]


async def test_files_of_the_newest_round_shrink_as_a_last_resort():
    result = ToolResult("a", [PDF, File(b"Start. " + b"x" * 9000, "log.txt")])
    messages = [Message("user", "Read."), Message("assistant", [ToolCall("a", "read")])]
    messages.append(Message("tool", [result]))
    assert estimate_tokens(messages) > 30 * 1500
    shorter = await SlidingWindow().compact(messages, 500, Ask())
    assert estimate_tokens(shorter) <= 500
    text = shorter[-1].tool_results[0].text
    assert "'report.pdf' was left out" in text
    assert "Start." in text
