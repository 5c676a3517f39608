"""A script that finds lines: `matcher.py SECONDS`, with lines of JSON on stdin and stdout.

Python cannot interrupt a regular expression from another thread, but a process can be ended.
The first line in is the pattern, each further one a file's name and text, and an empty one the end.
"""

import json
import re
import signal
import sys

LINE_CHARS = 1000
_SEPARATOR = re.compile(r"""["'<>{}]|[,;.] """)


def main() -> None:
    signal.alarm(int(sys.argv[1]))  # In case the parent is killed.
    try:
        search = re.compile(json.loads(input())).search
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression ({error}); escape signs with \\")
    while message := input():
        name, text = json.loads(message)
        lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
        for number, line in enumerate(lines, 1):
            if found := search(line):
                print(json.dumps(f"{name}:{number}:{excerpt(line, found.start())}"), flush=True)


def excerpt(line: str, position: int) -> str:
    """A long line is cut between values where it can be, so that a hook finds a secret whole."""
    if len(line) <= LINE_CHARS:
        return line
    start, end = max(0, position - 100), position + 200
    if earlier := list(_SEPARATOR.finditer(line, max(0, start - LINE_CHARS), start)):
        start = earlier[-1].start()
    elif start <= LINE_CHARS:
        start = 0
    if later := _SEPARATOR.search(line, end, end + LINE_CHARS):
        end = later.end()
    elif end + LINE_CHARS >= len(line):
        end = len(line)
    return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))


if __name__ == "__main__":
    main()
