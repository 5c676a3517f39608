"""For MkDocs: the pages link to examples and benchmarks outside docs/, so those are copied in."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"\[([^]]*)\]\(((?:\.\./)*)\.\./((?:examples|benchmarks)/[^)]*)\)")


def on_files(files, config):
    pages = files.documentation_pages()
    for path in {link[3] for page in pages for link in LINK.finditer(page.content_string)}:
        if not (ROOT / path).is_dir():
            files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, **_):
    def inside(link):
        return link[1] if (ROOT / link[3]).is_dir() else f"[{link[1]}]({link[2]}{link[3]})"

    return LINK.sub(inside, markdown)
