"""A model as an ASGI app. It tells the prompt's length."""

import json


async def app(scope, receive, send):
    if scope["type"] != "http":
        return

    async def say(text, finish=None):
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
        body = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": not finish})

    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    prompt = json.loads(body)["messages"][-1]["content"]
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await say(f"{len(prompt)} ")
    if prompt == "Stall":
        await receive()
    else:
        await say("characters", "stop")
