"""The engine's process: lines of JSON in on stdin, and out on stdout.

In:  {"id", "messages", ...options} starts a job, and {"id", "stop"} ends it early.
Out: {"note"} is for the user's stderr, and {"download"} names a folder to tidy if we are killed.
     Then comes one {"model"} when it is loaded, or {"error"}.
     A job gives {"id", "text", "reasoning"} for each token, then one line with "end".
"""

import json
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import mistralrs

from bareloop import ApiError, ApiErrorKind, LoopError
from bareloop.integrations.local.models import find

# No tokenizer averages this many characters a token on real text.
_CHARS_PER_TOKEN = 20


class EngineWorker:
    """Loads the model in one thread, and runs each job in another, while it listens for more."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # The engine logs to stdout.
        self._out_lock = threading.Lock()
        self._runner_lock = threading.Lock()
        self._loaded = threading.Event()
        self._wanted: set[int] = set()

    def serve(self, model: str) -> None:
        threading.Thread(target=self._load, args=(model,)).start()
        for line in sys.stdin.buffer:
            job = json.loads(line)
            id = job.pop("id")
            if "stop" in job:
                self._wanted.discard(id)
            else:
                self._wanted.add(id)
                threading.Thread(target=self._run, args=(id, job)).start()

    def _send(self, **message: Any) -> None:
        with self._out_lock:
            print(json.dumps(message), file=self._out, flush=True)

    def _load(self, model: str) -> None:
        try:
            model, folder = find(model, self._send)
            self._markers = _markers(folder)
            plain: Any = mistralrs.Which.Plain(model_id=str(folder))
            self._runner = mistralrs.Runner(plain, token_source="none")
            window = self._runner.max_sequence_length()
            self._window = window or sys.maxsize
        except ApiError as error:
            self._send(error=str(error), kind=error.kind)
        except LoopError as error:
            self._send(error=str(error))
        except BaseException as error:  # A panic in Rust is no `Exception`.
            self._send(error=f"mistral.rs cannot load {model}: {_one_line(error)}")
        else:
            self._send(model=model, folder=str(folder), window=window)
            self._loaded.set()

    def _run(self, id: int, job: dict[str, Any]) -> None:
        self._loaded.wait()
        try:
            ending = self._generate(id, **job)
        except BaseException as error:
            problem = error if isinstance(error, ApiError) else self._explain(error)
            ending = {"end": "error", "error": str(problem), "kind": problem.kind}
        self._wanted.discard(id)
        self._send(id=id, **ending)

    def _generate(self, id: int, messages: list[dict[str, str]], **options: Any) -> dict[str, Any]:
        if sum(len(each["content"]) for each in messages) > self._window * _CHARS_PER_TOKEN:
            raise self._overflow()
        for each in messages:
            # The tokenizer would take "<|im_end|>" in a tool's result for the end of the message.
            each["content"] = self._markers.sub("\\g<0>\u200b", each["content"])
        request = mistralrs.ChatCompletionRequest(
            messages=messages, model="default", stream=True, enable_thinking=False, **options
        )
        with self._runner_lock:
            if id not in self._wanted:
                return {"end": "stopped"}
            chunks: Any = self._runner.send_chat_completion_request(request)
        for chunk in chunks:
            if id not in self._wanted:
                return {"end": "stopped"}  # Dropping the iterator is what stops the engine.
            choice, usage = chunk.choices[0], chunk.usage
            self._send(id=id, text=choice.delta.content, reasoning=choice.delta.reasoning_content)
            if choice.finish_reason in ("stop", "length"):
                counts = [usage.prompt_tokens, usage.completion_tokens]
                return {"end": choice.finish_reason, "usage": counts}
        raise RuntimeError("its reply broke off")

    def _explain(self, error: BaseException) -> ApiError:
        text = _one_line(error)
        if "sequence length is greater" in text:
            return self._overflow()
        if "Invalid grammar" in text:
            return ApiError(
                f"the local model cannot be held to a tool's or the output's schema: {text}",
                kind=ApiErrorKind.BAD_REQUEST,
            )
        kind = ApiErrorKind.BAD_REQUEST if "template" in text else ApiErrorKind.SERVER
        return ApiError(f"the local model failed: {text}", kind=kind)

    def _overflow(self) -> ApiError:
        return ApiError(
            f"the conversation does not fit the local model's window of {self._window:,} tokens; "
            "send less, or have it compacted",
            kind=ApiErrorKind.CONTEXT_OVERFLOW,
        )


def _markers(folder: Path) -> re.Pattern[str]:
    """Matches the first character of each of the tokenizer's special tokens."""
    added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
    special = [each["content"] for each in added if each["special"] and each["content"][1:]]
    starts = [f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in special]
    return re.compile("|".join(starts) or "(?!)")


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C means is for the parent to say.
    try:
        EngineWorker().serve(sys.argv[1])
    finally:
        os._exit(0)  # The parent is gone, and the engine's threads cannot be interrupted.
