"""From a server's complaint to an `ApiError`.

The kind comes from a code if the body has a known one, else from the status, and only then from
the wording. Gateways wrap one error in another, so each layer is searched, innermost first. A
body may be any junk, and reading it never raises.
"""

import email.utils
import math
import re
import string
import time
from collections.abc import Mapping
from datetime import UTC
from typing import Any

from bareloop.conversation.text import parse_json, valid_unicode
from bareloop.errors import AdviceCode, ApiError, advised
from bareloop.errors import ApiErrorKind as Kind

_MAX_MESSAGE = 2000
_MAX_ITEMS = 50
_IN_A_KEY = string.ascii_letters + string.digits + "-_.+/="

_ADVICE = {
    Kind.AUTH: "check the API key, and that it may use this model",
    Kind.BAD_REQUEST: "check the model's name and the settings; if the history is the cause, "
    "rewind() drops the last turn",
    Kind.CONTEXT_OVERFLOW: "the request is too long for the model: give the loop a compactor, "
    "or rewind() and send less",
    Kind.QUOTA: "waiting will not help: check the account's credit and limits",
    Kind.RATE_LIMIT: "the provider is throttling or overloaded: wait and try again",
    Kind.SERVER: "the fault is the provider's: try again",
    Kind.TIMEOUT: "the provider gave up waiting: try again",
    Kind.MALFORMED: "the model wrote an unusable reply: try again",
}

# Codes that mean the same under any status.
_CODES = {
    Kind.CONTEXT_OVERFLOW: "context_length_exceeded exceed_context_size_error "
    "too_many_prompt_tokens model_context_window_exceeded",
    Kind.QUOTA: "insufficient_quota billing_not_active billing_hard_limit_reached billing_error "
    "usage_limit_reached usage_not_included insufficient_credits insufficient_balance "
    "exceeded_current_quota_error arrearage enforced_spend_limit_reached "
    "credit_balance_exhausted organization_usage_limit_exceeded "
    "organization_spend_limit_exceeded project_spend_limit_exceeded",
    Kind.AUTH: "invalid_api_key api_key_invalid api_key_expired wrong_api_key",
    # The model wrote something that the server could not use, and may do better next time.
    Kind.MALFORMED: "tool_use_failed json_validate_failed output_parse_failed "
    "invalid_tool_generation invalid_model_output malformed_function_call",
}
# What the others stand for, where an error comes without a status.
_STATUSES = {
    400: "invalid_request_error invalid_argument failed_precondition bad_request "
    "content_filter data_inspection_failed data_residency_mismatch",
    401: "authentication_error unauthenticated",
    403: "permission_error permission_denied",
    404: "not_found_error not_found model_not_found",
    408: "timeout_error deadline_exceeded",
    413: "request_too_large",
    429: "rate_limit_error rate_limit_exceeded resource_exhausted too_many_requests slow_down",
    500: "api_error server_error internal_error internal_server_error internal",
    503: "unavailable service_unavailable",
    529: "overloaded_error",
}
# Families of codes that blame the request.
_REFUSED = r"^invalid|policy|(^|_)image(_|$)"
_KIND_OF = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes.split()}

_OVERFLOW = (
    r"(prompt|input) (is )?too long|maximum (context|prompt|model|allowed input) length"
    r"|prompt exceeds max length|range of input length|`inputs` tokens \+ `max_new_tokens`"
    r"|exceed\w* (the )?(model's |available |maximum |max )*context (window|size|length|limit)"
    r"|input token count.{0,40} exceeds|context (size|length|window) (has been )?exceeded"
    r"|reduce the length of the messages|(greater|longer) than the (model's )?context length"
    r"|exceeded model token limit|context window exceeds limit|prompt token count of \d+ exceeds"
    r"|input token count.{0,40} but (the )?model only supports|many-image requests|too much media"
)
# The word "quota" is no sign of spent credit, since Gemini also uses it for a limit per minute.
_SPENT = (
    r"credit balance is too low|insufficient (balance|credits)|used all available credits"
    r"|reached your specified (workspace )?api usage limits"
)
_BAD_GENERATION = (
    r"tool_use_failed|failed_generation|model (produced|generated) (an )?invalid"
    r"|failed to (call a function|generate (a )?(valid )?(json|tool.call))|error parsing tool call"
    r"|no valid tool call or response was generated|invalid tool generation"
    r"|tool call validation failed|unexpected tokens remaining in message header"
    r"|failed to parse input at pos|output that does not match the expected"
)
_TOO_LARGE = r"request too large.{0,200} tokens per min"
_BAD_KEY = r"(incorrect|invalid) api key|api key (not valid|expired)"

_ADVICE_CODES: dict[Kind, AdviceCode] = {
    Kind.BAD_REQUEST: "rewind",
    Kind.CONTEXT_OVERFLOW: "compactor",
}
_REQUEST_IDS = (
    "x-request-id",
    "request-id",
    "apim-request-id",
    "mistral-correlation-id",
    "x-ds-trace-id",
    "x-generation-id",
    "x-amzn-requestid",
)


def request_id_of(headers: Mapping[str, str]) -> str | None:
    """`headers` has lower-case names, or ignores case."""
    return tidy(next(filter(None, map(headers.get, _REQUEST_IDS)), "")) or None


def error_from_response(status: int, headers: Mapping[str, str], text: str) -> ApiError:
    """The error in a response whose status is not a success."""
    headers = {name.lower(): value for name, value in headers.items()}
    try:
        body = parse_json(text)
    except ValueError:
        body = text
    error = _error(body, status)
    error.status = status
    error.request_id = request_id_of(headers) or error.request_id
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    hint = headers.get("x-should-retry", "").lower()
    we_know_better = error.kind in (Kind.QUOTA, Kind.CONTEXT_OVERFLOW, Kind.MALFORMED)
    if hint in ("true", "false") and not we_know_better:
        error.retryable = hint == "true"
    return error


def error_in_reply(body: object) -> ApiError:
    """The error in a body or an event that came under status 200."""
    return _error(body, None)


def is_error(body: object) -> bool:
    return isinstance(body, dict) and (
        bool(body.get("error")) or "error" in (body.get("type"), body.get("object"))
    )


def failure(kind: Kind, code: str, message: str) -> ApiError:
    """An error that the server gave as the reason for ending a reply."""
    return _with_advice(ApiError(tidy(message), kind=kind, code=code), _ADVICE[kind])


def _with_advice(error: ApiError, advice: str) -> ApiError:
    return advised(error, _ADVICE_CODES.get(error.kind, "any"), advice, "{} ({})")


def _error(body: object, status: int | None) -> ApiError:
    layers = _layers(body)
    details = [each for layer in layers for each in _dicts(layer.get("details"))]
    fields = [
        layer.get(name) for layer in layers for name in ("code", "type", "status", "status_code")
    ]
    fields += [each.get(name) for each in details for name in ("reason", "error_code")]
    codes = [tidy(each, 100) for each in fields if isinstance(each, str) and each != "error"]
    numbers = [int(n) for n in map(str, fields) if re.fullmatch(r"[45][0-9][0-9]", n)]
    message = tidy(_message(layers) if layers else "" if body is None else str(body))

    names = [code.lower() for code in codes]
    kind = _kind(status or next(iter(numbers), None) or _implied(names), names, message)
    if kind is Kind.RATE_LIMIT and _spent_for_the_day(details):
        kind = Kind.QUOTA
    elif kind is Kind.BAD_REQUEST and any("failed_generation" in layer for layer in layers):
        kind = Kind.MALFORMED
    advice = "a proxy on the way wants its own credentials" if status == 407 else _ADVICE[kind]
    if (reasons := _flagged_for(layers)) is not None:
        kind, message = Kind.BAD_REQUEST, f"{message}; flagged for: {reasons or 'no reason given'}"
        advice = "moderation refused the input: rewind() drops the last turn"
    said = f"the server answered {status}" if status else "the server reported an error"
    code = next(filter(None, [*codes, *map(str, numbers)]), None)
    delays = (_number(str(each.get("retryDelay")).removesuffix("s")) for each in details)
    request_ids = (layer.get("request_id") for layer in layers)
    error = ApiError(
        f"{said}: {message or code or 'no reason given'}",
        kind=kind,
        code=code,
        request_id=next((tidy(each) for each in request_ids if isinstance(each, str)), None),
        retry_after=next((delay for delay in delays if delay is not None), None),
    )
    return _with_advice(error, advice)


def _kind(status: int | None, codes: list[str], message: str) -> Kind:
    if kind := next((_KIND_OF[code] for code in codes if code in _KIND_OF), None):
        return kind

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, message, re.I))

    if status == 402 or says(_SPENT):
        return Kind.QUOTA
    if status in (401, 403, 407):
        return Kind.AUTH
    if status != 429 and says(_BAD_GENERATION):
        return Kind.MALFORMED
    if status in (413, 429) and says(_TOO_LARGE):
        # This one request exceeds the whole allowance for a minute, so waiting cannot help.
        return Kind.CONTEXT_OVERFLOW
    overloaded = says(r"overloaded|high demand") or any("overloaded" in code for code in codes)
    if status in (429, 529) or (overloaded and (status or 500) >= 500):
        return Kind.RATE_LIMIT
    if status == 408:
        return Kind.TIMEOUT
    if status == 413 or says(_OVERFLOW):
        return Kind.CONTEXT_OVERFLOW
    if status is None:
        return Kind.RATE_LIMIT if says(r"rate.limit") else Kind.SERVER
    if status >= 500 or status == 409:
        return Kind.SERVER
    return Kind.AUTH if says(_BAD_KEY) else Kind.BAD_REQUEST


def _implied(codes: list[str]) -> int | None:
    known = (_STATUS_OF[code] for code in codes if code in _STATUS_OF)
    return next(known, 400 if any(re.search(_REFUSED, code) for code in codes) else None)


def _spent_for_the_day(details: list[dict[str, Any]]) -> bool:
    """Whether Gemini names a daily window. It then still says to wait only for seconds."""
    violations = (v for each in details for v in _dicts(each.get("violations")))
    return any("PerDay" in str(violation.get("quotaId")) for violation in violations)


def _flagged_for(layers: list[dict[str, Any]]) -> str | None:
    """The reasons of OpenRouter's moderation, whose status is that of a bad key."""
    for meta in _dicts([layer.get("metadata") for layer in layers]):
        if isinstance(reasons := meta.get("reasons"), list) or "flagged_input" in meta:
            return tidy(", ".join(str(each) for each in _some(reasons)), 300)
    return None


def _some(value: object) -> list[Any]:
    """The first items of an array, or else the one value."""
    return value[:_MAX_ITEMS] if isinstance(value, list) else [value] if value else []


def _dicts(value: object) -> list[dict[str, Any]]:
    return [each for each in _some(value) if isinstance(each, dict)]


def _layers(body: object) -> list[dict[str, Any]]:
    """The envelopes around an error, innermost first."""
    layers: list[dict[str, Any]] = []
    body = next(iter(_dicts(body)), body)
    while isinstance(body, dict) and len(layers) < _MAX_ITEMS:
        layers.insert(0, body)
        body = body.get("error") or body.get("detail")
    return layers


def _message(layers: list[dict[str, Any]]) -> str:
    said = [layer.get(name) for layer in layers for name in ("message", "error", "detail")]
    # A gateway keeps the cause apart from its own words.
    said += [meta.get("raw") for meta in _dicts([layer.get("metadata") for layer in layers])]
    texts = [str(each) for each in said if each and not any(each is x for x in layers)]
    return ": ".join(dict.fromkeys(texts)) or (str(layers[-1]) if layers[-1] else "")


def tidy(text: str, limit: int = _MAX_MESSAGE) -> str:
    """Short, and without control characters."""
    if len(text := text.strip()) > limit:
        # The cut is never inside a word: half of an API key would not be recognised and hidden.
        text = text[:limit].rstrip(_IN_A_KEY) + " ..."
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", valid_unicode(text))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    precise = _number(headers.get("retry-after-ms", ""))
    if precise:  # Azure has sent 0 here beside a real delay in the other header.
        return precise / 1000
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    if (when := _moment(value)) is None:
        return precise
    # The wait is counted by the server's own clock if it shows it, since ours may be wrong.
    return max(when - (_moment(headers.get("date", "")) or time.time()), 0)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _moment(text: str) -> float | None:
    try:
        when = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
