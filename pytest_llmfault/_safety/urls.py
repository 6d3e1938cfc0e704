"""Shows only the parts of a URL that are known to be harmless.

Those are its scheme, its host and port, the plain segments of its path, and the names in its query.
A login, a query's values, a fragment and any other segment may be a credential.
"""

import hashlib
import re
from collections.abc import Callable
from urllib.parse import unquote

HIDDEN = "***"
#: The APIs of models define these parameters, and their values are no secret.
PUBLIC_PARAMETERS = frozenset({"alt", "api-version", "beta"})

_MOST_WORDS, _MOST_OTHER_CHARACTERS = 2, 8
# Such as "refunds", "sendMessage" and "central1".
_WORD = re.compile(r"[A-Za-z][a-z]{4,14}\d?|[A-Za-z][a-z]{1,11}([A-Z][a-z]{2,11}){1,2}")
# Such as "api", "v2", "4o", "2024" and "v1beta1".
_SHORT = re.compile(r"[A-Za-z0-9]{0,4}|v\d(alpha|beta)\d?")
# In quoted source, a URL may hold a field of an f-string.
_FIELD = r"""\{[A-Za-z_][\w.\[\]'"()]*\}"""
_HOLDS_NO_VALUE = re.compile(rf"{_FIELD}|\*\*\*[0-9a-f]{{4}}|\*|%[sd](?![0-9A-Fa-f])")

_CHARACTER = rf"""(?:{_FIELD}|[^\s'"<>`\\{{]|'(?=[\w%&/])|\{{(?=%))"""
_URL = re.compile(
    # A password may hold characters that should have been escaped.
    r"""(?<=\w)://(?!/)(?P<login>[^\s/"]*@|[^\s/:"\[]*:[^\s"\d/{%][^\s"]{0,200}@)?"""
    rf"(?P<address>{_CHARACTER}+)"
)
# A URL without a scheme is recognised if it follows an HTTP method or urllib3's "url:", or if it
# has a query.
_TARGET = re.compile(
    r"""(?P<lead>\b(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|url[:=]) ?['"]?)"""
    rf"(?P<address>[\w.:\[\]-]{{0,260}}/(?!/){_CHARACTER}*)"
    rf"""|(?<![^\s'"(=])(?P<with_query>/[^\s'"?]{{0,2000}}\?[\w-]+={_CHARACTER}*)"""
)
_PARTS = re.compile(r"([^/?#]*)([^?#]*)(?:\?([^#]*))?(#.+)?#?")
_PUNCTUATION = ".,;:!?)]"


def is_plain(segment: str) -> bool:
    """Whether a part of a URL is a word or two, a version or a small number."""
    parts = re.split(r"[-_.:,@~$()\[\]{}]", unquote(_HOLDS_NO_VALUE.sub("", segment)))
    others = [part for part in parts if not _WORD.fullmatch(part)]
    return (
        len(parts) - len(others) <= _MOST_WORDS
        and all(map(_SHORT.fullmatch, others))
        and sum(map(len, others)) <= _MOST_OTHER_CHARACTERS
    )


def tagged(segment: str) -> str:
    """A placeholder with a short hash, which tells hidden segments apart but reveals none."""
    return HIDDEN + hashlib.sha256(segment.encode(errors="replace")).hexdigest()[:4]


def shown_path(path: str, *, tag: bool = False) -> str:
    def hidden(segment: str) -> str:
        return "/".join(map(tagged, unquote(segment).split("/"))) if tag else HIDDEN

    return "/".join(
        segment if is_plain(segment) else hidden(segment) for segment in path.split("/")
    )


def hide_in_urls(text: str, *, tag: bool = False) -> str:
    """The text with `***` for whatever part of a URL in it is not known to be harmless.

    With `tag`, each hidden segment of a path is `tagged`.
    """
    if "/" not in text:
        return text

    def shown(address: str) -> str:
        bare = address.rstrip(_PUNCTUATION)
        return _address(bare, lambda path: shown_path(path, tag=tag)) + address[len(bare) :]

    def url(found: re.Match[str]) -> str:
        login = f"{HIDDEN}@" if found["login"] else ""
        return f"://{login}{shown(found['address'])}"

    def target(found: re.Match[str]) -> str:
        return (found["lead"] or "") + shown(found["address"] or found["with_query"])

    return _TARGET.sub(target, _URL.sub(url, text))


def _address(address: str, show_path: Callable[[str], str]) -> str:
    """The safe form of the part of a URL that starts at its host."""
    parts = _PARTS.fullmatch(address)
    assert parts
    authority, path, query, fragment = parts.groups()
    host, colon, port = authority.rpartition(":")
    # The "port" is really the password of a login that was cut short.
    if colon and not (port.isdecimal() or is_plain(port)):
        authority = f"{host}:{HIDDEN}"
    shown = authority + show_path(path)
    if query is not None:
        shown += "?" + "&".join(map(_parameter, query.split("&")))
    return f"{shown}#{HIDDEN}" if fragment else shown


def _parameter(pair: str) -> str:
    name, equals, value = pair.partition("=")
    if not is_plain(name):
        return HIDDEN
    is_shown = name in PUBLIC_PARAMETERS or not _HOLDS_NO_VALUE.sub("", value)
    return pair if is_shown else f"{name}{equals}{HIDDEN}"
