"""The SDK's server behind its own OAuth provider: `login_server.py FOLDER SOCKET_FD`.

A refresh token works once. The file `expired` lists access tokens that no longer count, `issued`
has all of them, and `reused` appears if a spent refresh token comes back.
"""

import secrets
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp.server.auth import provider, settings
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken

folder, listener = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
clients, codes, access, refresh = {}, {}, {}, {}


def issue(client):
    fields = {"client_id": client.client_id, "scopes": ["tools"], "resource": f"{origin}/mcp"}
    one, other = (f"dummy-{secrets.token_hex(8)}" for _ in range(2))
    access[one] = provider.AccessToken(token=one, **fields)
    refresh[other] = provider.RefreshToken(token=other, **fields)
    with (folder / "issued").open("a") as issued:
        print(one, file=issued)
    return OAuthToken(access_token=one, refresh_token=other, expires_in=3600)


class Provider:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client):
        clients[client.client_id] = client

    async def authorize(self, client, params):
        if (folder / "deny").exists():
            raise provider.AuthorizeError("access_denied")
        code, fields = secrets.token_hex(8), params.model_dump(exclude={"state"})
        codes[code] = provider.AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 600, **fields
        )
        address = str(params.redirect_uri)
        return provider.construct_redirect_uri(address, code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return issue(client)

    async def load_refresh_token(self, client, token):
        if token not in refresh:
            (folder / "reused").touch()
        return refresh.pop(token, None)

    async def exchange_refresh_token(self, client, token, scopes):
        await anyio.sleep(0.3)  # Time for another process to want the same.
        return issue(client)

    async def load_access_token(self, token):
        return None if token in (folder / "expired").read_text() else access.get(token)

    async def revoke_token(self, token):
        access.clear()
        refresh.clear()


server = MCPServer(
    "test",
    log_level="CRITICAL",
    auth_server_provider=Provider(),
    auth=settings.AuthSettings(
        issuer_url=origin,
        resource_server_url=f"{origin}/mcp",
        validate_token_resource=True,
        required_scopes=["tools"],
        client_registration_options=settings.ClientRegistrationOptions(
            enabled=True, default_scopes=["tools"]
        ),
        revocation_options=settings.RevocationOptions(enabled=True),
    ),
)
server.tool(name="ping")(lambda: "pong")
(folder / "expired").touch()
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
