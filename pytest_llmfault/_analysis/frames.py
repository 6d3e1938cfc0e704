"""The text that an application puts around and between the replies in a result."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import text_of
from pytest_llmfault._analysis.marks import text_paths
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._analysis.provenance import TracedResult, squeeze
from pytest_llmfault._analysis.tiers import calls_that_lost_a_request
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.markers import find_markers, without_markers
from pytest_llmfault._model.values import Leaf


@dataclass(frozen=True)
class ResultFrame:
    """A result cut into replies and the gaps beside them, so there is one more gap than replies.

    Gaps are squeezed, and leave out noise.
    """

    replies: tuple[Attempt, ...]
    gaps: tuple[str, ...]

    @property
    def ends(self) -> tuple[str, str]:
        return self.gaps[0], self.gaps[-1]

    @cached_property
    def joints(self) -> set[str]:
        return set(self.gaps[1:-1])

    @cached_property
    def gaps_after(self) -> dict[int, list[str]]:
        """By attempt number, the gap that follows each place where its reply stands."""
        after = defaultdict(list)
        for reply, gap in zip(self.replies, self.gaps[1:], strict=True):
            after[reply.number].append(gap)
        return after

    def readings(self, traced: TracedResult) -> "tuple[ResultFrame, ResultFrame]":
        """As it is, and without the call's arguments, which a frame may quote or merely contain."""
        gaps = self.gaps
        for argument in map(squeeze, traced.arguments):
            gaps = tuple(gap.replace(argument, "") for gap in gaps)
        return self, ResultFrame(self.replies, gaps)


def chunks_of(attempt: Attempt) -> list[str]:
    if attempt.reply is None:
        return []
    return [part for part in map(squeeze, attempt.reply.parts) if part]


def frame_of(traced: TracedResult, noise: Noise) -> ResultFrame:
    text = _text_with_replies(traced, noise)
    # Text without markers is traced only if it stands alone, so it is looked for here.
    unmarked = (each for each in traced.call.attempts if not find_markers(text_of(each)))
    sources = {each.number: each for each in (*traced.fresh, *traced.reused, *unmarked)}
    is_taken = bytearray(len(text))
    spans = []
    # The longest comes first, because a fragment may be the start of a whole reply.
    for source in sorted(sources.values(), key=lambda each: -len(squeeze(text_of(each)))):
        for start, end in _occurrences(source, text):
            if not any(is_taken[start:end]):
                is_taken[start:end] = [True] * (end - start)
                spans.append((start, end, source))
    replies, gaps, position = [], [], 0
    for start, end, source in sorted(spans, key=lambda span: span[0]):
        replies.append(source)
        gaps.append(text[position:start])
        position = end
    gaps.append(text[position:])
    gaps = [noise.removed_from(without_markers(gap)) for gap in gaps]
    return ResultFrame(tuple(replies), tuple(gaps))


def _text_with_replies(traced: TracedResult, noise: Noise) -> str:
    """Of a structure, only the fields that hold replies. The others may be marks."""
    paths = set() if traced.result.is_text else text_paths([traced])
    if not paths:
        texts = [Leaf("", piece) for piece in traced.result.pieces]
    else:
        texts = [leaf for leaf in traced.call.snapshot.leaves if leaf.path in paths]
    # Learned noise is known by the word before it, so it must go before the spaces do.
    kept = (noise.learned_removed_from(text, path) for path, text in texts if isinstance(text, str))
    return squeeze("".join(kept))


def _occurrences(source: Attempt, text: str) -> Iterator[tuple[int, int]]:
    chunks = chunks_of(source)
    reply = "".join(chunks)
    if len(chunks) > 1 and reply not in text:
        # The application may frame each chunk, as server-sent events do.
        reply = text.partition(chunks[0])[2].partition(chunks[1])[0].join(chunks)
    start = text.find(reply) if reply else -1
    while start >= 0:
        yield start, start + len(reply)
        start = text.find(reply, start + len(reply))


@cached
def usual_frames(analysis: Analysis) -> list[ResultFrame]:
    """What the application puts around whole replies, and so is no sign of trouble."""
    found: dict[tuple[str, ...], ResultFrame] = {}
    for each in dict.fromkeys((analysis, analysis.healthy)):
        lossy = calls_that_lost_a_request(each)  # These may have added a notice.
        for traced in each.provenance:
            if traced.call.attempts and not traced.failed and traced.call.number not in lossy:
                frame = frame_of(traced, analysis.noise)
                if frame.replies and all(reply.outcome == "ok" for reply in frame.replies):
                    found |= {reading.gaps: reading for reading in frame.readings(traced)}
    return list(found.values())
