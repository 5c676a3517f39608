"""Who is let in, and what is refused."""

import base64

import httpx
import pytest
import trio
from starlette.exceptions import HTTPException

from bareloop import CallResolved, ConfigError
from bareloop.integrations.web import create_app, serve
from bareloop.testing import Call, Say, ScriptedClient, Stall
from tests.integrations.web.site import PNG, open_site, responded, text_of, user

RUN = {"threadId": "c", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "hi"}]}
ROUTES = [
    ("GET", "", None),
    ("GET", "static/index.html", None),
    ("GET", "api/chat", None),
    ("POST", "api/chat", {"id": "c", "messages": [user("hi")]}),
    ("POST", "api/agui", RUN),
    ("GET", "api/chat/c/messages", None),
    ("GET", "api/chat/c/stream", None),
    ("POST", "api/chat/c/stop", None),
    ("PATCH", "api/chat/c", {"title": "Named"}),
    ("GET", "api/page/c/view", None),
    ("DELETE", "api/chat/c", None),
]


# These are refused for what they hold, once the guards have let them in.
CHECKED = [("GET", "live"), ("POST", "ask"), ("POST", "answer")]


async def statuses(browser, **headers):
    routes = ROUTES + [(method, f"api/page/c/{name}", {}) for method, name in CHECKED]
    return {
        (await browser.request(method, path, json=body, headers=headers)).status_code
        for method, path, body in routes
    } - {400, 409}


async def test_other_names_and_other_pages_are_refused():
    async with open_site(model=ScriptedClient(default="Fine")) as site:
        for host in "other.example", "localhost.other.example", "[":
            assert await statuses(site.browser, host=host) == {403}
        for origin in "https://other.example", "http://127.0.0.1:1", "null", "http://[":
            assert await statuses(site.browser, origin=origin) == {403}
        assert not site.model.requests
        for host in "localhost:9", "[::1]:9":
            assert await statuses(site.browser, host=host, origin=f"http://{host}") == {200, 204}
        page = await site.browser.get("")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert (await site.browser.get("static/..%2Fapp.py")).status_code == 404


async def test_named_hosts_and_origins_are_let_in():
    origin = "http://localhost:3000"
    async with open_site(hosts=["chat.example"], origins=[origin]) as site:
        assert await statuses(site.browser) == {403}
        site.model.add("Fine")
        site.browser.headers.update({"host": "chat.example", "origin": origin})
        asking = {"access-control-request-method": "POST"}
        preflight = await site.browser.options("api/chat", headers=asking)
        for response in preflight, await site.browser.offer(user("hi")):
            assert response.raise_for_status().headers["access-control-allow-origin"] == origin


async def test_another_machine_needs_a_login():
    async with open_site() as site:
        for options, status in ({}, 403), ({"authorize": lambda request, id: True}, 200):
            # No socket: the transport only tells the app of this peer.
            transport = httpx.ASGITransport(
                create_app(site.runner, **options), client=("192.0.2.1", 1)
            )
            async with httpx.AsyncClient(transport=transport) as client:
                assert (await client.get("http://localhost/api/chat")).status_code == status
        with pytest.raises(ConfigError, match="token or authorize"):
            await serve(site.runner, host="0.0.0.0")


async def test_a_local_proxy_is_believed_about_its_caller():
    async with open_site() as site:
        for name, value, status in (
            ("x-forwarded-for", "192.0.2.1", 403),
            ("x-forwarded-for", "127.0.0.1, 192.0.2.1", 403),
            ("x-real-ip", "192.0.2.1", 403),
            ("forwarded", 'proto=http;For="[2001:db8::1]:80"', 403),
            ("forwarded", "for=unknown", 403),
            ("x-forwarded-host", "chat.example", 403),
            ("x-forwarded-for", "::1, 127.0.0.1", 200),
            ("forwarded", 'for="[::1]:80";host=localhost', 200),
        ):
            response = await site.browser.get("api/chat", headers={name: value})
            assert response.status_code == status, value
        renamed = {"host": "other.example", "x-forwarded-host": "localhost"}
        assert (await site.browser.get("api/chat", headers=renamed)).status_code == 403


@pytest.mark.parametrize("link", ["a+b/c&d%41=", "a%2Bb%2Fc%26d%2541%3D"])
async def test_a_link_works_behind_a_proxy_that_rewrites_the_host(link):
    async with open_site(token="a+b/c&d%41=", hosts=["chat.example"]) as site:
        web = site.browser
        web.headers.update({"x-forwarded-host": "chat.example", "x-forwarded-proto": "https"})
        cookie = (await web.get(f"?token={link}")).headers["set-cookie"]
        assert "Secure" in cookie
        headers = {"cookie": cookie.partition(";")[0], "origin": "https://chat.example"}
        assert (await web.get("api/chat", headers=headers)).status_code == 200


@pytest.mark.parametrize("prefix", ["", "/my/chat"])
async def test_a_token_guards_every_route(prefix):
    async with open_site(token="s3cret", prefix=prefix, model=ScriptedClient(default="Hi")) as site:
        web = site.browser
        assert await statuses(web) == await statuses(web, authorization="Bearer s3cre") == {401}
        assert (await web.get("", params={"token": "é"})).status_code == 401
        assert not site.model.requests
        assert await statuses(web, authorization="Bearer s3cret") == {200, 204}
        login = await web.get("", params={"token": "s3cret"})
        assert login.headers["location"] == f"{prefix}/"
        assert "HttpOnly" in login.headers["set-cookie"] and "s3cret" not in str(login.headers)
        assert await statuses(web) == {200, 204}
        assert await statuses(web, origin="http://127.0.0.1:1") == {403}


async def test_authorize_guards_every_route_and_the_list(caplog):
    async def authorize(request, session_id):
        match request.headers.get("who"):
            case None:
                raise HTTPException(401, "Log in.")
            case "bug":
                raise OSError("/srv/secret")
            case "vague":
                return "yes"
            case name:
                return session_id is None or session_id.startswith(name)

    async with open_site(authorize=authorize, model=ScriptedClient(default="Hi")) as site:
        web = site.browser
        for headers, status in ({}, 401), ({"who": "vague"}, 403), ({"who": "bug"}, 500):
            assert await statuses(web, **headers) == {status}
        assert "secret" not in (await web.get("", headers={"who": "bug"})).text
        assert "/srv/secret" in caplog.text and not site.model.requests
        for chat in "a1", "b1", "a2", "b2":
            web.headers["who"] = chat[0]
            await web.say("hi", chat)
        assert (await web.get("api/chat/a1/messages")).status_code == 403
        first = (await web.get("api/chat?limit=1")).json()
        rest = (await web.get("api/chat", params={"after": first["next"]})).json()
        assert [each["id"] for each in first["chats"] + rest["chats"]] == ["b2", "b1"]


async def test_each_user_has_their_own_chats_and_nobody_claims_those_of_the_server():
    model = ScriptedClient("Private", Call("refund", {"order": 7}), default="Hi")
    async with open_site(user=lambda request: request.headers.get("who"), model=model) as site:
        web, store = site.browser, site.runner.store

        async def listed():
            return [each["id"] for each in (await web.get("api/chat")).json()["chats"]]

        await (await site.runner.submit("c", "From code")).output()
        assert await statuses(web) == {401}
        web.headers["who"] = "ann"
        assert await listed() == []
        for chat in "c", "ticket:7":
            assert (await web.offer(user("mine"), chat)).status_code == 403
        await web.say("hi", "a")
        await web.say(responded((await web.messages("a"))[1]), "a")
        assert [it.by for it in await store.export("a") if isinstance(it, CallResolved)] == ["ann"]

        web.headers["who"] = "bob"
        assert (await web.get("api/chat/a/messages")).status_code == 403
        await store.annotate("c", {"owner": "bob"})
        assert await listed() == ["c"] and len(await web.messages()) == 2


def file(data, **more):
    return {"type": "file", "url": f"data:;base64,{base64.b64encode(data).decode()}", **more}


async def test_bad_input_is_refused_with_its_cause_and_nothing_is_stored():
    def chat(*parts, **more):
        return "api/chat", {"id": "c", "messages": [user("hi", *parts)], **more}

    def run(content):
        return "api/agui", RUN | {"messages": [{"id": "1", "role": "user", "content": content}]}

    async with open_site(max_body=10_000) as site:
        for (path, body), cause in (
            (("api/chat", []), "JSON object"),
            (chat(id=7), "chat's id"),
            (chat(id="a" * 201), "chat's id"),
            (chat(id="a\nb"), "chat's id"),
            (chat(messages=[]), "must end with"),
            (chat(messages="hi"), "array of objects"),
            (chat(messages=[user(" ")]), "empty"),
            (chat(messages=[user("hi") | {"role": "system"}]), "must end with"),
            (chat(messages=[user("hi", id="a~" + "0" * 16)]), "hex digits"),
            (chat(trigger=["x"]), "trigger"),
            (chat({"type": "text", "text": 1}), "part"),
            (chat({"type": "file", "url": "data:;base64,*"}), "base64"),
            (chat({"type": "file", "url": "file:///a.pdf"}), "http(s)"),
            (chat(file(b"\0\xff", filename="a.zip")), "'a.zip'"),
            (chat(tools=[{"name": "a b"}]), "name"),
            (chat(tools=[{"name": 1}]), "name"),
            (chat(tools=[{"name": "a", "parameters": 1}]), "schema"),
            (chat(tools=[{"name": "a", "description": 1}]), "description"),
            (chat(tools=[{"name": "a"}] * 2), "same name"),
            (chat(tools=[{}] * 129), "128"),
            (("api/agui", RUN | {"runId": None}), "runId"),
            (("api/agui", RUN | {"resume": 1}), "resume"),
            (run(None), "content"),
            (chat(file(PNG[:20], filename="cut.png")), "'cut.png'"),
            (("api/page/c/ask", {"id": "m", "text": " "}), "empty"),
        ):
            response = await site.browser.post(path, json=body)
            assert (response.status_code, cause in response.text) == (400, True), response.text
        for content, kind, status in (
            (b"{", "application/json", 400),
            (b"\xff", "application/json", 400),
            (b"[" * 5000, "application/json", 400),
            (b"{}", "text/plain", 415),
            (b" " * 10_001, "application/json", 413),
        ):
            sent = {"content": content, "headers": {"content-type": kind}}
            assert (await site.browser.post("api/chat", **sent)).status_code == status
        for query in "limit=0", "limit=x", "after=x", f"after={10**30}":
            assert (await site.browser.get(f"api/chat?{query}")).status_code == 400
        assert await site.runner.store.list() == await site.runner.line("c") == []


async def test_watchers_are_limited_and_one_who_leaves_frees_a_place():
    async with open_site(max_watchers=1) as site:
        web = site.browser
        site.model.add(Say("Half", then=Stall()), "Other")
        assert (await web.offer(user(""))).status_code == 400
        async with web.begin("hi") as frames:
            await frames.until("text-delta")
            assert (await web.get("api/chat/c/stream")).status_code == 429
            assert (await web.offer(user("hi"), "d")).status_code == 429
            assert await web.messages("d") == []
        while (await web.offer(user(""))).status_code == 429:  # noqa: ASYNC110
            await trio.sleep(0.01)
        assert text_of(await web.say("hi", "d")) == "Other"


@pytest.mark.parametrize(
    "options",
    [
        {"token": ""},
        {"hosts": "a.example"},
        {"origins": ["*"]},
        {"ai_sdk": 5},
        {"max_body": 0},
        {"authorize": True},
        {"user": "me"},
        {"page_tools": "locate"},
    ],
    ids=str,
)
async def test_a_wrong_option_is_named(options):
    async with open_site() as site:
        with pytest.raises(ConfigError, match=next(iter(options)).rstrip("s")):
            create_app(site.runner, **options)


async def test_a_body_that_is_said_to_be_huge_is_not_waited_for():
    async with open_site() as site:
        stream = await trio.open_tcp_stream("127.0.0.1", site.browser.base_url.port)
        async with stream:
            await stream.send_all(
                b"POST /api/chat HTTP/1.1\r\nhost: localhost\r\n"
                b"content-type: application/json\r\ncontent-length: 9999999999\r\n\r\n{"
            )
            with trio.fail_after(10):
                assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")
