"""Reasoning that a model wrote into the text of its reply."""

import re

_NAMES = r"(?:\w{1,10}:)?(?:think|thinking|thought|thoughts|reasoning|scratchpad)"
_OPEN = (
    rf"<{_NAMES}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>|<\|channel>thought"
    r"|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>"
)
_CLOSE = (
    rf"</{_NAMES}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>|<channel\|>"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
# Prompts ask for these tags, whereas no chat template uses them.
_ASKED_FOR = re.compile(r"\s*+<(reasoning|thoughts|scratchpad)>", re.I)
_STRING = r'"(?:[^"\\\n]|\\.)*+'
# Code, a string, and the value of a JSON field that is still being written.
_QUOTED = rf'```.*?```|`[^`\n]+`|(?<![\w\\]){_STRING}"(?!\w)|(?:(?<=": )|(?<=":)){_STRING}\\?\Z'
_TAG = re.compile(rf"(?=[<\[◁])(?:{_OPEN}|{_CLOSE})", re.I)  # The lookahead is for speed.
_TOKEN = re.compile(rf"(?P<open>{_OPEN})|(?P<close>{_CLOSE})|{_QUOTED}", re.I | re.S)
_END = re.compile(rf"(?<![`\"'])(?:{_CLOSE})|(?:{_CLOSE})(?![`\"'])", re.I)
_MID_SENTENCE = re.compile(r"(?:[\w,:;] |[(\"'`*])\Z")
_DRAFT = re.compile(r"\s{0,9}(?:\{\s{0,9}\"|```)|(?<=>)(?! [a-z])[^<{]*+\{[^<]*+</")
_BLANK = re.compile(r"\s*+")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;)\"'`*]")


def without_reasoning(text: str) -> str:
    """The text without `<think>...</think>` and its kin.

    A block that is never closed runs to the end. One that was never opened, because the chat
    template did that, runs from the start. A tag in code, in a string or in mid-sentence is only
    being talked about, and stays. So does a whole reply in tags that a prompt may ask for, such
    as `<reasoning>`.
    """
    if not any(mark in text for mark in "<[◁") or not _TAG.search(text):
        return text
    kept: list[str] = []
    start = at = 0
    opened = talked_of = False
    while token := _TOKEN.search(text, at):
        at = token.end()
        in_sentence = _MID_SENTENCE.search(text, max(token.start() - 2, start), token.start())
        mentioned = in_sentence and _SENTENCE_GOES_ON.match(text, at)
        if token["open"]:
            opened = True
            talked_of = bool(in_sentence) and not _DRAFT.match(text, at)
            if not talked_of:
                kept.append(text[start : token.start()])
                start = at = _end_of_block(text, token)
        elif token["close"] and not (talked_of or mentioned):
            # After a block, it shows that the block went on, unless it ends the whole text.
            start = start if opened and _BLANK.fullmatch(text, at) else at
    rest = ("".join(kept) + text[start:]).strip() if start else text
    is_whole_reply = not rest and _ASKED_FOR.match(text) and text.rstrip().endswith(">")
    return text if is_whole_reply else rest


def _end_of_block(text: str, opening: re.Match[str]) -> int:
    tag = opening[0].lower()
    own = f"</{tag[1:]}" if re.fullmatch(f"<{_NAMES}>", tag) else None
    for closing in _END.finditer(text, opening.end()):
        if own in (None, closing[0].lower()):
            return closing.end()
    return len(text)
