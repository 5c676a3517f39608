"""llama-server with a blank model. Its cache goes by tokens, whatever the weights are."""

import itertools
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import gguf
import httpx
import numpy as np
import trio

from benchmarks.needs import program
from benchmarks.orders import RESULT, WORDS
from benchmarks.runner import ROOT

_TEMPLATE = ROOT / "tests" / "clients" / "live" / "hermes.jinja"
_WIDTH = 32


def _write_model(path: Path, context: int) -> None:
    """One layer of zeros. Each of the benchmarks' words is a token, and so is any other byte."""
    words = {word.strip("<>.") for word in (*RESULT.split(), *"".join(WORDS).split())}
    # Its tokenizer can only join two pieces at a time, so it needs each start of a word.
    starts = {start for word in words for start in itertools.accumulate(f"▁{word}")}
    kinds = dict.fromkeys(("<unk>", "<|im_start|>", "<|im_end|>"), gguf.TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(sorted(starts), gguf.TokenType.NORMAL)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(kinds), _WIDTH)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = _WIDTH, _WIDTH
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@asynccontextmanager
async def open_llama_server(context: int) -> AsyncIterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        _write_model(model := Path(folder, "blank.gguf"), context)
        command = [program("llama-server"), "--model", str(model)]
        command += ["--jinja", "--chat-template-file", str(_TEMPLATE)]
        command += f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 -t 1".split()
        quiet = subprocess.DEVNULL
        process = await trio.lowlevel.open_process(command, stdout=quiet, stderr=quiet)
        try:
            while not await _is_up(url):
                if process.poll() is not None:
                    raise RuntimeError(f"this failed: {' '.join(command)}")
                await trio.sleep(0.05)
            yield url
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


async def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        async with httpx.AsyncClient(verify=False) as http:  # Plain HTTP, so it needs no CAs.
            return (await http.get(f"{url}/health")).is_success
    return False
