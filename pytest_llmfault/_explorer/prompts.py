"""The prompts that scenarios use."""

import itertools
from collections.abc import Sequence

# A breaker is seen only on prompts that no cache has met, and its longest scenarios need many.
_ENOUGH = 128

_QUESTIONS = (
    "Where is my refund",
    "How do I reset a password",
    "Can you ship to Norway",
    "Why was I charged twice",
    "When does the shop open",
    "Is this jacket waterproof",
    "Which plan suits a small team",
    "Who signs for a parcel",
)
FILLER, FILLER_TIMES = "The same background. ", 60


def checked(prompts: Sequence[str] | None) -> tuple[str, ...]:
    if prompts is None:
        return tuple(f"{question}?" for question in _QUESTIONS)
    given = () if isinstance(prompts, str) else tuple(dict.fromkeys(prompts))
    if not given or not all(isinstance(prompt, str) for prompt in given):
        raise TypeError(f"prompts={prompts!r} must be a list of one or more strings.")
    return given


def numbered(prompts: Sequence[str]) -> tuple[str, ...]:
    """More prompts like these. The number leads, for the sake of caches that key on a prefix."""
    return tuple(
        f"{number}. {prompt}"
        for number, prompt in zip(range(len(prompts) + 1, _ENOUGH + 1), itertools.cycle(prompts))
    )


def twins(first: str, second: str) -> tuple[tuple[str, str], ...]:
    """Pairs of long prompts that differ only at the end, start or middle, or in their order."""
    filler = FILLER * FILLER_TIMES
    frames = ((filler, ""), ("", f" {filler}"), (filler, f" {filler}"))
    pairs = [(before + first + after, before + second + after) for before, after in frames]
    return (*pairs, (f"{first} {filler}{second}", f"{second} {filler}{first}"))


def lengthened(prompt: str) -> str:
    return f"{prompt} {FILLER * FILLER_TIMES}"
