"""The providers known by name: where each is, what its key is called, and how it is peculiar."""

from typing import Literal

from attrs import evolve, frozen


@frozen(kw_only=True)
class Preset:
    """One provider. A wire asks these fields how it differs, and never asks for its name."""

    wire: Literal["openai-chat", "openai-responses", "anthropic", "gemini"] = "openai-chat"
    #: None if each account has its own.
    base_url: str | None
    #: The environment variable that replaces the address, as it does in the provider's SDK.
    url_variable: str | None = None
    #: An account's address, with names in braces that `addresses` fills in from the environment.
    url_template: str | None = None
    #: The cloud that hosts the models. Vertex has paths of its own, and Azure takes tokens.
    cloud: Literal["azure", "bedrock", "vertex", "foundry"] | None = None
    #: The first of these environment variables that is set holds the key.
    key_variables: tuple[str, ...]
    key_required: bool = True
    #: "authorization" takes "Bearer KEY", and any other header the key alone.
    key_header: str = "authorization"

    #: The most base64 that Claude takes in one request here, leaving some room for text.
    claude_attachment_bytes: int = 28_000_000

    # These are for the anthropic wire, of which each cloud lacks a part.

    #: Whether an image or a file may be given by its url.
    fetches_urls: bool = True
    #: Whether the request as a whole takes a cache marker. If not, its last block gets one.
    automatic_caching: bool = True
    #: Whether a request can name the container in which the server's code ran.
    containers: bool = True
    #: Whether the server can be asked to drop thinking that no longer fits the history.
    drops_stale_thinking: bool = True
    #: The first version of Claude that takes `eager_input_streaming`.
    eager_streaming_from: float = 0

    # The rest is for openai-chat, whose look-alikes differ in what they accept.

    limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    #: When `response_format` can be used. A grammar that binds the whole reply rules out calls.
    native_schema: Literal["always", "without_tools", "never"] = "without_tools"
    #: How `reasoning=` is spelt.
    reasoning_switch: Literal["effort", "object", "thinking", "template"] = "effort"
    #: A field that every assistant message must have, even if empty.
    reasoning_field: str | None = None
    #: Models with one of these in their name want their reasoning back in <think> tags.
    think_tags: tuple[str, ...] = ()
    #: Whether to ask for usage with `stream_options`.
    stream_options: bool = True
    #: Whether `tool_choice` can name a tool.
    named_choice: bool = True
    #: The pattern that every call id must fit, also one that this server gave.
    call_ids: str | None = None
    #: Whether a user message may follow a tool's result.
    user_after_result: bool = True
    #: The provider to suggest when a request is refused because it needs Responses.
    responses_provider: str = "openai-responses"
    #: The model's own chat template is applied, and many refuse two user messages in a row.
    alternates: bool = False
    #: An overflow is a 400 without a body.
    silent_overflow: bool = False
    #: Whether Claude models take Anthropic's cache markers here.
    cache_markers: bool = False
    #: Whether a message can hold a PDF.
    pdfs: bool = False


_OPENAI = Preset(
    base_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    limit_field="max_completion_tokens",
    native_schema="always",
    pdfs=True,
)
_AZURE = evolve(
    _OPENAI,
    cloud="azure",
    pdfs=False,
    base_url=None,
    url_variable=None,
    key_variables=("AZURE_OPENAI_API_KEY",),
    key_header="api-key",
    responses_provider="azure-responses",
)
_BEDROCK = Preset(
    wire="anthropic",
    cloud="bedrock",
    base_url=None,
    url_template="https://bedrock-runtime.{region}.amazonaws.com/anthropic",
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    key_header="x-api-key",
    claude_attachment_bytes=18_000_000,
    fetches_urls=False,
    automatic_caching=False,
    containers=False,
    eager_streaming_from=4.6,
)
_VERTEX = Preset(
    wire="gemini",
    cloud="vertex",
    base_url=None,
    url_template="https://{vertex_host}/v1beta1/projects/{project}/locations/{location}",
    key_variables=(),  # Its tokens last an hour.
)

PRESETS: dict[str, Preset] = {
    "openai-chat": _OPENAI,
    "openai-responses": evolve(_OPENAI, wire="openai-responses"),
    "anthropic": Preset(
        wire="anthropic",
        base_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        key_header="x-api-key",
    ),
    "gemini": Preset(
        wire="gemini",
        base_url="https://generativelanguage.googleapis.com",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        key_header="x-goog-api-key",
    ),
    "openai": _OPENAI,  # At OpenAI's own address, `routes` turns it into openai-responses.
    "azure": _AZURE,
    "azure-responses": evolve(_AZURE, wire="openai-responses"),
    "bedrock": _BEDROCK,
    "bedrock-mantle": evolve(
        _BEDROCK,
        url_template="https://bedrock-mantle.{region}.api.aws/anthropic",
        key_header="authorization",
    ),
    "vertex": _VERTEX,
    "vertex-anthropic": evolve(
        _VERTEX,
        wire="anthropic",
        url_template="https://{vertex_host}/v1/projects/{project}/locations/{location}",
        fetches_urls=False,
        automatic_caching=False,
        containers=False,
    ),
    "foundry": Preset(
        wire="anthropic",
        cloud="foundry",
        base_url=None,
        url_variable="ANTHROPIC_FOUNDRY_BASE_URL",
        url_template="https://{resource}.services.ai.azure.com/anthropic",
        key_variables=("ANTHROPIC_FOUNDRY_API_KEY",),
        key_header="x-api-key",
        containers=False,
        drops_stale_thinking=False,
    ),
    "deepseek": Preset(
        base_url="https://api.deepseek.com/v1",
        key_variables=("DEEPSEEK_API_KEY",),
        native_schema="never",
        reasoning_switch="thinking",
        reasoning_field="reasoning_content",
    ),
    "openrouter": Preset(
        base_url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        reasoning_switch="object",
        cache_markers=True,
        pdfs=True,
    ),
    "groq": Preset(
        base_url="https://api.groq.com/openai/v1",
        key_variables=("GROQ_API_KEY",),
        limit_field="max_completion_tokens",
    ),
    "mistral": Preset(
        base_url="https://api.mistral.ai/v1",
        key_variables=("MISTRAL_API_KEY",),
        stream_options=False,
        call_ids=r"[a-zA-Z0-9]{9}",
        user_after_result=False,
    ),
    "xai": evolve(
        _OPENAI,
        base_url="https://api.x.ai/v1",
        url_variable=None,
        key_variables=("XAI_API_KEY",),
        pdfs=False,
    ),
    "cerebras": Preset(
        base_url="https://api.cerebras.ai/v1",
        key_variables=("CEREBRAS_API_KEY",),
        think_tags=("glm",),
        silent_overflow=True,
        limit_field="max_completion_tokens",
    ),
    "together": Preset(
        base_url="https://api.together.xyz/v1", key_variables=("TOGETHER_API_KEY",), alternates=True
    ),
    "ollama": Preset(
        base_url="http://localhost:11434/v1",
        key_variables=("OLLAMA_API_KEY",),
        key_required=False,
        named_choice=False,
    ),
    "llamacpp": Preset(
        base_url="http://localhost:8080/v1",
        key_variables=("LLAMA_API_KEY",),
        key_required=False,
        alternates=True,
        reasoning_switch="template",
        named_choice=False,
    ),
    "vllm": Preset(
        base_url="http://localhost:8000/v1",
        key_variables=("VLLM_API_KEY",),
        key_required=False,
        alternates=True,
        reasoning_switch="template",
    ),
    "lmstudio": Preset(
        base_url="http://localhost:1234/v1",
        key_variables=("LMSTUDIO_API_KEY",),
        key_required=False,
        alternates=True,
        named_choice=False,
    ),
}
