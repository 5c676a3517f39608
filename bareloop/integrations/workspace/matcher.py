"""A script that finds lines: `matcher.py SECONDS`, with lines of JSON on stdin and stdout.

Python cannot interrupt a regular expression from another thread, but a process can be ended.
The first line in is the pattern, each further one a file's name and text, and an empty one the end.
"""

import json
import re
import signal
import sys

LINE_CHARS = 300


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
                start = max(0, min(found.start() - LINE_CHARS // 3, len(line) - LINE_CHARS))
                end = start + LINE_CHARS
                excerpt = "..." * (start > 0) + line[start:end] + "..." * (end < len(line))
                print(json.dumps(f"{name}:{number}:{excerpt}"), flush=True)


if __name__ == "__main__":
    main()
