"""Targets: which provider and model a fault, reply or spec applies to."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._model.validation import unknown

__tracebackhide__ = True

Dependency = Literal["model", "service", "tool"]
# Stands in the place of a provider: "tool" is every tool, and "tool/search" is one.
TOOL = "tool"
_HOST = re.compile(r".+:\d+|.+\.[A-Za-z]+|\d+(\.\d+){3}")


@dataclass(frozen=True, slots=True)
class Target:
    provider: str = "*"  # or a host
    model: str = "*"

    @classmethod
    def parse(cls, text: str | None) -> "Target":
        if text is None:
            return cls()
        if not isinstance(text, str):
            raise TypeError(f"target={text!r} must be a string such as 'openai/gpt-4o'.")
        # Only the first slash divides: OpenRouter's model names have one of their own.
        provider, slash, model = text.partition("/")
        if not provider or (slash and not model) or model.startswith("/"):
            raise ValueError(
                f"target={text!r} must read 'provider', 'provider/model', '*/model' or 'host:port'."
            )
        return cls(provider, model or "*")

    @property
    def _is_host(self) -> bool:
        # A dot alone is not enough: "gpt-4.1" is a model that was given without its "*/".
        return bool(_HOST.fullmatch(self.provider))

    @property
    def is_service(self) -> bool:
        return self.provider == SERVICE

    @property
    def dependency(self) -> Dependency:
        if self.provider == TOOL:
            return "tool"
        return "service" if self.is_service else "model"

    def check_provider(self, known: Collection[str]) -> None:
        if self.provider not in ("*", SERVICE, *known) and not self._is_host:
            hint = f" If it is a model, write '*/{self.provider}'." if self.model == "*" else ""
            raise ValueError(unknown("provider", self.provider, known) + hint)

    def why_undeclared(self, services: Collection[str]) -> str | None:
        """The advice for a target that names none of the declared services."""
        if not self.is_service or any(map(self._matches_model, services)):
            return None
        if services:
            return unknown("service", self.model, services)
        return f"No service is declared. Write llmfault.service({self.model!r}, url, reply=...)."

    def matches(self, request: Request) -> bool:
        if SERVICE in (self.provider, request.provider):  # "*" stands for the models alone.
            return self.provider == request.provider and self._matches_model(request.model)
        host = request.host
        names = ("*", request.provider, host, f"{host}:443", f"{host}:80")
        return self.provider in names and self._matches_model(request.model)

    def _matches_model(self, model: str) -> bool:
        return self.model in ("*", model) or fnmatchcase(model, self.model)

    @property
    def specificity(self) -> tuple[bool, int, bool, bool]:
        """Sorts last the target that says most: an exact model, a longer glob, a host."""
        literal = sum(character not in "*?" for character in self.model)
        return literal == len(self.model), literal, self._is_host, self.provider != "*"

    def __str__(self) -> str:
        return self.provider if self.model == "*" else f"{self.provider}/{self.model}"
