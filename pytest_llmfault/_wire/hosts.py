"""Which provider a host belongs to."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

_REMOTE = {
    "api.openai.com": "openai",
    "*.api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "claude.googleapis.com": "anthropic",
    "aws-external-anthropic.*.api.aws": "anthropic",
    "*.openai.azure.com": "azure",
    "*.openai.azure.us": "azure",
    "*.cognitiveservices.azure.com": "azure",
    "*.api.cognitive.microsoft.com": "azure",
    "*.services.ai.azure.com": "azure",
    "api.deepseek.com": "deepseek",
    "openrouter.ai": "openrouter",
    "*.openrouter.ai": "openrouter",
    "generativelanguage.googleapis.com": "gemini",
    "generativelanguage.mtls.googleapis.com": "gemini",
    "api.cohere.com": "cohere",
    "api.cohere.ai": "cohere",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "codestral.mistral.ai": "mistral",
    "api.together.xyz": "together",
    "api.together.ai": "together",
    "api-inference.together.ai": "together",
    "api.x.ai": "xai",
    "*.api.x.ai": "xai",
    "api.fireworks.ai": "fireworks",
    "ollama.com": "ollama",
    "*bedrock-runtime*.amazonaws.com": "bedrock",
    "bedrock-runtime*.amazonaws.com.cn": "bedrock",
    "bedrock-runtime*.api.aws": "bedrock",
    "*bedrock-agent-runtime*.amazonaws.com": "bedrock",
    "bedrock-agent-runtime*.api.aws": "bedrock",
    "bedrock-mantle.*.api.aws": "bedrock",
    "aiplatform.googleapis.com": "vertex",
    "*-aiplatform.googleapis.com": "vertex",
    "*aiplatform.mtls.googleapis.com": "vertex",
    "aiplatform.*.rep.googleapis.com": "vertex",
}
# The other hosts that litellm, pydantic-ai and the common SDKs send model requests to. They are
# guarded like the above, and their requests count as those of the API's owner.
_UNNAMED = """
    *.endpoints.huggingface.cloud *.endpoints.kepler.ai.cloud.ovh.net *.inference.ai.azure.com
    *.inference.heroku.com *.ml.cloud.ibm.com *.modelarts-maas.com *.models.ai.azure.com
    ai-gateway.helicone.ai ai-gateway.vercel.sh ai.api.nvidia.com aihubmix.com
    api-inference.huggingface.co api-inference.modelscope.cn api.abliteration.ai api.ai21.com
    api.aiand.com api.aimlapi.com api.aleph-alpha.com api.bytez.com api.cerebras.ai
    api.charityengine.services api.clarifai.com api.clfaigateway.dev api.cometapi.com
    api.compactif.ai api.cortecs.ai api.darkbloom.dev api.deepinfra.com api.edenai.run
    api.empiriolabs.ai api.endpoints.anyscale.com api.featherless.ai api.friendli.ai
    api.galadriel.ai api.galadriel.com api.getnadir.com api.githubcopilot.com api.gmi-serving.com
    api.hyperbolic.xyz api.inceptionlabs.ai api.inference.crusoecloud.com api.inference.wandb.ai
    api.jina.ai api.lambda.ai api.libertai.io api.llama.com api.llamagate.dev api.meta.ai
    api.minimax.io api.minimaxi.com api.moonshot.ai api.moonshot.cn api.morphllm.com
    api.neosantara.xyz api.nova.amazon.com api.novita.ai api.parasail.io api.perplexity.ai
    api.poe.com api.portkey.ai api.publicai.co api.reka.ai api.replicate.com api.sambanova.ai
    api.sarvam.ai api.scaleway.ai api.stima.tech api.studio.nebius.ai api.studio.nebius.com
    api.synthetic.new api.v0.dev api.venice.ai api.voyageai.com api.writer.com api.xiaomimimo.com
    api.z.ai app.empower.dev ark.*.volces.com dashscope*.aliyuncs.com gateway*.pydantic.dev
    gateway.ai.cloudflare.com gigachat.devices.sberbank.ru inference.api.nscale.com
    inference.baseten.co inference.do-ai.run inference.generativeai.*.oci.oraclecloud.com
    integrate.api.nvidia.com llm-gateway.assemblyai.com llm.chutes.ai models.github.ai nano-gpt.com
    open.bigmodel.cn router.huggingface.co runtime.sagemaker.*.amazonaws.com
    serverless.tensormesh.ai serving.app.predibase.com tokenhub-intl.tencentcloudmaas.com
"""
# Servers that run on the user's machine, by their default ports.
LOCAL_PORTS = {"11434": "ollama", "8000": "vllm"}
_LOOPBACK = {"localhost", "127.0.0.1", "0.0.0.0", "[::1]", "::1"}
_PORT = re.compile(r"(.+):(\d+)")


class Hosts:
    """The known hosts, and `extra`: from a host, a host:port or a glob to a provider's name."""

    def __init__(self, extra: Mapping[str, str] = {}) -> None:
        self._guarded = tuple((host.lower(), name) for host, name in extra.items())
        self.providers = frozenset([*_REMOTE.values(), *LOCAL_PORTS.values(), *extra.values()])

    def provider_of(self, host: str) -> str | None:
        return _guarded_provider(host, self._guarded) or _local_provider(host)

    def is_guarded(self, host: str) -> bool:
        """Whether nothing may be sent there. A loopback port may be the user's own service."""
        return _guarded_provider(host, self._guarded) is not None or _is_unnamed(host)


def _split(host: str) -> tuple[str, str]:
    match = _PORT.fullmatch(host)
    name, port = match.groups() if match else (host, "")
    return name.lower().rstrip("."), port


@lru_cache(maxsize=1024)
def _guarded_provider(host: str, extra: tuple[tuple[str, str], ...]) -> str | None:
    name, port = _split(host)
    with_port = [f"{name}:{port}"] if port else [f"{name}:443", f"{name}:80"]
    for spelling in (*with_port, name):  # an entry with a port says more than one without
        for pattern, provider in (*extra, *_REMOTE.items()):
            if spelling == pattern or fnmatchcase(spelling, pattern):
                return provider
    return None


@lru_cache(maxsize=1024)
def _is_unnamed(host: str) -> bool:
    name = _split(host)[0]
    return any(
        name == pattern or ("*" in pattern and fnmatchcase(name, pattern))
        for pattern in _UNNAMED.split()
    )


def _local_provider(host: str) -> str | None:
    name, port = _split(host)
    return LOCAL_PORTS.get(port) if name in _LOOPBACK else None
