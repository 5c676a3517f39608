"""A command in a pty, and what its user would see."""

import os
import select
import subprocess
import sys
import time
from itertools import islice

import pyte
import pytest

termios = pytest.importorskip("termios")

PATIENCE = 60
ESC, CTRL_C, CTRL_D, UP = "\x1b", "\x03", "\x04", "\x1b[A"
# Makes the pty the controlling terminal, so that Ctrl-C sends a signal as it really does.
LAUNCH = (
    "import fcntl, os, sys, termios;"
    "fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)


def wait_for(condition, pause=lambda: time.sleep(0.01), describe=lambda: "timed out"):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, describe()
        pause()


class Terminal:
    def __init__(self, command, folder, env, columns=100, rows=30):
        self.raw = b""
        self._scrolled = []
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self._master, self._slave = os.openpty()
        termios.tcsetwinsize(self._slave, (rows, columns))
        self._settings = termios.tcgetattr(self._slave)
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", LAUNCH, *command],
            cwd=folder,
            env=env,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    @property
    def lines(self):
        """The scrollback and the screen. Tests ask often, and the scrollback only grows."""
        screen = self.screen

        def text(row):
            return "".join(row[x].data for x in range(screen.columns)).rstrip()

        self._scrolled += map(text, islice(screen.history.top, len(self._scrolled), None))
        return [*self._scrolled, *(text(screen.buffer[y]) for y in range(screen.lines))]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def send(self, line):
        self.type(line + "\r")

    def until(self, condition):
        def read_more():
            exited = self.process.poll() is not None
            assert self._read() or not exited or condition(), f"it exited, leaving:\n{self.text}"

        wait_for(condition, read_more, lambda: f"timed out, seeing:\n{self.text}")

    def see(self, text, times=1):
        self.until(lambda: self.text.count(text) >= times)

    def exit_status(self):
        """Also checks that the terminal is left as it was found."""
        self.until(lambda: self.process.poll() is not None)
        while self._read():
            pass
        assert "Traceback" not in self.text, self.text
        assert termios.tcgetattr(self._slave) == self._settings
        assert not self.screen.cursor.hidden
        assert self.raw.rfind(b"\x1b[?2004l") >= self.raw.rfind(b"\x1b[?2004h")  # Paste mode.
        return self.process.returncode

    def hang_up(self):
        """Close the window, and give the exit status."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._master)
        return self.process.wait(PATIENCE)

    def close(self):
        with self.process:
            self.process.kill()
        os.close(self._master)
        os.close(self._slave)

    def _read(self):
        if ready := select.select([self._master], [], [], 0.05)[0]:
            data = os.read(self._master, 1 << 16)
            self.raw += data
            self._stream.feed(data)
        return bool(ready)
