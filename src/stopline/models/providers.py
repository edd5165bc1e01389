"""From `provider:name` to a model."""

import os
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from stopline.errors import StoplineError, near
from stopline.models.model import Model

EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")


class Provider(NamedTuple):
    format: Literal["chat", "responses", "anthropic"]
    variables: str
    """Its key is in `<this>_API_KEY`, and `<this>_BASE_URL` moves its endpoint."""
    base_url: str
    price_list: str = ""
    needs_key: bool = True


PROVIDERS = {
    "openai": Provider("responses", "OPENAI", "https://api.openai.com/v1", "openai"),
    "openai-chat": Provider("chat", "OPENAI", "https://api.openai.com/v1", "openai"),
    "anthropic": Provider("anthropic", "ANTHROPIC", "https://api.anthropic.com", "anthropic"),
    "cerebras": Provider("chat", "CEREBRAS", "https://api.cerebras.ai/v1", "cerebras"),
    "deepseek": Provider("chat", "DEEPSEEK", "https://api.deepseek.com", "deepseek"),
    "fireworks": Provider("chat", "FIREWORKS", "https://api.fireworks.ai/inference/v1", "fireworks"),
    "groq": Provider("chat", "GROQ", "https://api.groq.com/openai/v1", "groq"),
    "mistral": Provider("chat", "MISTRAL", "https://api.mistral.ai/v1", "mistral"),
    "openrouter": Provider("chat", "OPENROUTER", "https://openrouter.ai/api/v1", "openrouter"),
    "together": Provider("chat", "TOGETHER", "https://api.together.xyz/v1", "together"),
    "xai": Provider("chat", "XAI", "https://api.x.ai/v1", "x-ai"),
    "llamacpp": Provider("chat", "LLAMACPP", "http://127.0.0.1:8080/v1", needs_key=False),
    "lmstudio": Provider("chat", "LMSTUDIO", "http://127.0.0.1:1234/v1", needs_key=False),
    "ollama": Provider("chat", "OLLAMA", "http://127.0.0.1:11434/v1", needs_key=False),
    "vllm": Provider("chat", "VLLM", "http://127.0.0.1:8000/v1", needs_key=False),
}


class Selector(NamedTuple):
    provider: str
    name: str
    effort: str | None


@lru_cache(maxsize=256)
def parse(selector: str) -> Selector:
    provider, name = [*re.split("[:/]", selector.strip(), maxsplit=1), ""][:2]
    stem, _, suffix = name.rpartition(":")
    name, effort = (stem, suffix) if stem and suffix in EFFORTS else (name, None)
    if not name:
        raise StoplineError("invalid_spec", f"A model is provider:name, such as openai:gpt-5-mini; got {selector!r}")
    if provider not in PROVIDERS:
        fix = f"Use one of {', '.join(PROVIDERS)}. openai-chat reaches any compatible server through OPENAI_BASE_URL."
        raise StoplineError("invalid_spec", f"There is no provider {provider!r}.{near(provider, PROVIDERS)}", fix=fix)
    return Selector(provider, name, effort)


def connect(selector: str) -> Model:
    """The model, with the endpoint and key that the environment has now. Nothing is checked until it is asked."""
    prefix = PROVIDERS[parse(selector).provider].variables
    return _model(selector, os.environ.get(f"{prefix}_BASE_URL", ""), os.environ.get(f"{prefix}_API_KEY", ""))


@lru_cache(maxsize=64)
def _model(selector: str, base_url: str, key: str) -> Model:
    from stopline.models.native import NativeModel  # which loads the HTTP client

    return NativeModel(parse(selector), base_url.strip(), key.strip())
