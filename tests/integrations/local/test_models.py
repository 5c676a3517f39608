"""Finding and downloading models, from a hub of our own on loopback."""

import hashlib
import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from filelock import FileLock

from bareloop import ApiError, BareLoop, ConfigError, open_client
from tests.integrations.local import tiny
from tests.integrations.local.model import MODEL as SMALLEST

DEFAULT = "Qwen/Qwen3-0.6B"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = tiny.model_files()
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.paths.append(path)
        model, _, name = path.removeprefix("/api/models")[1:].partition("/resolve/main/")
        listing = {"id": model, "siblings": [{"rfilename": name} for name in FILES]}
        body = FILES[name] if name else json.dumps(listing).encode()
        self.send_response(200 if model in hub.models else 403)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET" and hub.stall and name == "model.safetensors":
            self.wfile.write(body[:1000])
            with suppress(ConnectionResetError):  # A client that leaves bytes unread resets.
                self.rfile.read()
            hub.hung_up.set()
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.models, hub.paths, hub.stall, hub.hung_up = {DEFAULT}, [], False, threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")


async def use(model):
    async with open_client(f"local:{model}", max_tokens=2, temperature=0) as client:
        assert (await BareLoop(client).turn("Go")).text
        return client.model


async def test_the_default_is_downloaded_once(hub, capfd):
    assert await use("") == DEFAULT
    out, err = capfd.readouterr()
    assert out == ""
    assert f"downloading {DEFAULT}" in err
    assert "model.safetensors: 100%" in err

    hub.paths.clear()
    assert await use("default") == DEFAULT
    assert hub.paths == []
    assert capfd.readouterr() == ("", "")


async def test_a_refused_default_falls_back(hub, go_offline, capfd):
    hub.models = {FALLBACK, SMALLEST}
    assert await use("default") == FALLBACK
    notice = capfd.readouterr().err.splitlines()[0]
    assert notice == f"bareloop: the hub refused {DEFAULT}; using the smaller {FALLBACK}"

    go_offline()
    assert await use("default") == FALLBACK
    [notice] = capfd.readouterr().err.splitlines()
    assert FALLBACK in notice


async def test_the_smallest_model_is_the_last_resort(hub, go_offline):
    hub.models = {SMALLEST}
    assert await use("default") == SMALLEST
    go_offline()
    assert await use("default") == SMALLEST


async def test_partial_files_are_removed_unless_they_are_being_written(tmp_path):
    name = f"models--{DEFAULT.replace('/', '--')}"
    blobs = tmp_path / "cache" / name / "blobs"
    blobs.mkdir(parents=True)
    for blob in ("dead", "live"):
        (blobs / f"{blob}.1234.incomplete").touch()
    with FileLock(tmp_path / "cache" / ".locks" / name / "live.lock"):
        await use("default")
    assert [file.name for file in blobs.glob("*.incomplete")] == ["live.1234.incomplete"]


async def test_no_network(go_offline):
    go_offline()
    with pytest.raises(ApiError, match="needs a network connection") as caught:
        await use("default")
    assert caught.value.kind == "network"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
async def test_ctrl_c_during_the_download(hub, tmp_path):
    def partial_files():
        return list(tmp_path.rglob("*.incomplete"))

    def interrupt():
        command = [sys.executable, "-m", "bareloop", "hi"]
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, **pipes) as process:
            seen = b""
            while b"0%" not in seen:
                more = process.stderr.read1()
                assert more, seen
                seen += more
            [file] = partial_files()
            # Other programs know by this lock that the file is not theirs to remove.
            [lock] = tmp_path.glob(f"cache/.locks/*/{file.name.partition('.')[0]}.lock")
            with pytest.raises(TimeoutError):
                FileLock(lock).acquire(blocking=False)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate()
        hub.hung_up.wait()
        return process.returncode, out, b"Traceback" in err

    hub.stall = True
    assert interrupt() == (130, b"", False)
    assert not partial_files()
    hub.stall = False
    assert await use("default") == DEFAULT


@pytest.mark.parametrize(
    ("model", "words"),
    [("./nowhere", "not a folder"), ("nobody/nothing", r"hub refused it \(HTTP 403\)")],
)
async def test_unknown_models(model, words):
    with pytest.raises(ConfigError, match=words):
        await use(model)


async def test_unusable_folders(tmp_path, capfd):
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        await use(tmp_path)
    with pytest.raises(ConfigError, match="cannot load"):
        await use(tiny.save(tmp_path, FILES | {"model.safetensors": b"junk"}))
    assert capfd.readouterr() == ("", "")


async def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(ConfigError, match="'local' extra"):
        await use("default")
