"""What the live tests send. A very small model answers, or calls a tool, only by imitation."""

import json

from bareloop import Message, ToolCall, ToolResult


def _exchange(city, report):
    return [
        Message("user", f"What is the weather in {city}?"),
        Message("assistant", [ToolCall(f"call_{city}", "weather", json.dumps({"city": city}))]),
        Message("tool", [ToolResult(f"call_{city}", report)]),
        Message("assistant", f"It is {report} in {city}."),
    ]


CAPITALS = [
    Message("user", "What is the capital of Peru?"),
    Message("assistant", "The capital of Peru is Lima."),
]
REPORTS = [*_exchange("Oslo", "3 C and snowy"), *_exchange("Cairo", "31 C and sunny")]


def pdf(line):
    """A PDF of one page, with this line on it."""
    drawing = f"BT /F1 18 Tf 40 100 Td ({line}) Tj ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 400 200] /Contents 4 0 R "
        "/Resources << /Font << /F1 5 0 R >> >> >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    text, index = "%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + index + trailer).encode()
