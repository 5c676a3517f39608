"""Descriptions of a tool and its parameters, from a Google, NumPy or Sphinx docstring."""

import re

_HEADS = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments)"
_GOOGLE = re.compile(rf"^{_HEADS}:[ \t]*\n((?:[ \t]+.*\n|\n)+)", re.M)
_NUMPY = re.compile(rf"^{_HEADS}\n-{{3,}}\n((?:(?!.+\n-{{3,}}\n).*\n)+)", re.M)
_SPHINX = re.compile(r"^:(param|type) (?:[^:\n]* )?(\w+):(.*\n(?:[ \t]+.*\n)*)", re.M)
_GOOGLE_ENTRY = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*\n(?:\1[ \t]+.*\n)*)", re.M)
_NUMPY_ENTRY = re.compile(r"^()(\w+)(?: ?:.*)?\n((?:[ \t]+.*\n)+)", re.M)


def parse_docstring(doc: str) -> tuple[str, dict[str, str]]:
    """The text without its parameter section, and each parameter's description."""
    doc += "\n"
    found = [(name, text) for kind, name, text in _SPHINX.findall(doc) if kind == "param"]
    doc = _SPHINX.sub("", doc)
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        for body in section.findall(doc):
            found += [(name, text) for _, name, text in entry.findall(body)]
        doc = section.sub("", doc)
    return doc.strip(), {name: " ".join(text.split()) for name, text in found}
