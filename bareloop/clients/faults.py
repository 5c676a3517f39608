"""Saying what went wrong between here and the server, and whose fault it is."""

import errno
import ssl

import httpx

from bareloop.clients.connections import Connections
from bareloop.clients.wires.errors import tidy
from bareloop.errors import ApiError, ApiErrorKind


def is_out_of_files(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def transport_error(
    error: Exception, url: httpx.URL, connections: Connections, *, answered: bool
) -> ApiError:
    """httpx often has no words for what went wrong, while the root cause does."""
    causes = _causes(error)
    detail = next(filter(None, map(str, reversed(causes))), type(error).__name__)[:300]
    library, proxy = connections.library, connections.proxy
    server = url.netloc.decode()
    route = f"{server} through {_name(proxy)}" if proxy else server

    kind, retryable = ApiErrorKind.NETWORK, True
    if any(map(is_out_of_files, causes)):
        text = (
            f"could not connect to {server} (Too many open files); "
            "run fewer turns at once, or raise this program's limit on open files"
        )
    elif any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        retryable = False
        text = (
            f"the certificate of {route} is not trusted ({detail}); "
            "if a private CA issued it, name that CA's file in SSL_CERT_FILE or verify="
        )
    elif isinstance(error, library.ProxyError):
        retryable = not detail.startswith(("403", "407"))
        text = f"{_name(proxy)} refused to connect to {server} ({detail}); {_advice(url)}"
    elif isinstance(error, library.ConnectError | library.ConnectTimeout):
        detail = "it took too long" if isinstance(error, library.ConnectTimeout) else detail
        advice = _advice(url) if proxy else "check the address and the network"
        text = f"could not connect to {route} ({detail}); {advice}"
    elif answered and isinstance(error, library.RemoteProtocolError):
        kind = ApiErrorKind.TRUNCATED
        text = f"the reply from {route} ended early ({detail}); try again"
    else:
        text = f"the connection to {route} broke ({detail}); try again"
    return ApiError(text, kind=kind, retryable=retryable)


def name_proxy(error: ApiError, body: str, url: httpx.URL, proxy: httpx.URL | None) -> None:
    """Without TLS, a proxy can answer in the server's place. A model's API answers in JSON."""
    if proxy is None or url.scheme == "https":
        return
    if body.lstrip().startswith(("{", "[")):
        error.args = (f"{error}; the request went through {_name(proxy)}",)
    else:
        error.args = (
            f"{_name(proxy)}, or {url.netloc.decode()} behind it, answered {error.status}: "
            f"{tidy(body, 300) or 'no reason given'} ({_advice(url)})",
        )


def _name(proxy: httpx.URL | None) -> str:
    return f"the proxy at {proxy.netloc.decode()}" if proxy else "the proxy"


def _advice(url: httpx.URL) -> str:
    return f"check the proxy, or add {url.host} to NO_PROXY"


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    for cause in causes:
        inner = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
        if inner is None and type(cause).__module__.startswith("httpcore"):
            inner = cause.__context__  # Its pool raises "from None".
        if inner is not None and inner not in causes:
            causes.append(inner)
    return causes
