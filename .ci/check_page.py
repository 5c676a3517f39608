"""Run by a fresh install with the `web` extra: does it serve every file of the page?"""

import subprocess
import sys
from pathlib import Path

import httpx

STATIC = Path(__file__).parent.parent / "bareloop" / "integrations" / "web" / "static"

command = [Path(sys.executable).with_name("bareloop"), "serve", "--port", "0", "--store", "page.db"]
command += ["--no-token", "--model", "openai-chat:m", "--base-url", "http://127.0.0.1:1/v1"]
with subprocess.Popen(command, env={}, stderr=subprocess.PIPE, text=True) as server:
    try:
        line = server.stderr.readline()
        assert line.startswith("Serving on "), line + server.stderr.read()
        with httpx.Client(base_url=line.split()[2], trust_env=False) as browser:
            for file in STATIC.iterdir():
                path = "/" if file.name == "index.html" else f"/static/{file.name}"
                assert browser.get(path).content == file.read_bytes(), path
    finally:
        server.terminate()
