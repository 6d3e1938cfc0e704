"""Says why no request has reached a model, and what to write instead."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._explorer.routes.trying import TriedRequest
from pytest_llmfault._model.errors import NotExercised
from pytest_llmfault._subjects.web.application import WebTarget
from pytest_llmfault._subjects.web.describing import Description

_MOST_ROUTES, _MOST_REFUSALS, _LONGEST_RESPONSE = 20, 4, 300
_USUAL_BODY = {"message": "{prompt}"}


class NoRoute(NotExercised):
    """No request was found that asks a model."""

    failed: Sequence[TriedRequest] = ()  # those that ended in an error of the server's own


class Spelling(NamedTuple):
    """How the user gives a request: on the command line, or to `apps.http`."""

    is_command: bool

    def header(self, name: str, value: str) -> str:
        return f"--header '{name}: {value}'" if self.is_command else f"headers={ {name: value}!r}"

    def body(self, body: object) -> str:
        return f"--body {shlex.quote(json.dumps(body))}" if self.is_command else f"body={body!r}"

    def request(self, target: WebTarget, route: str, body: object) -> str:
        if self.is_command:
            words = [f"llmfault audit {target.path} --route {shlex.quote(route)}"]
            return " ".join(words if body is None else [*words, self.body(body)])
        return f"apps.http(app, {route!r}{'' if body is None else f', {self.body(body)}'})"


AS_FLAGS, AS_KEYWORDS = Spelling(is_command=True), Spelling(is_command=False)


def never_answers(target: WebTarget, description: Description) -> NoRoute:
    return NoRoute(
        f"{target.path or 'It'} takes the arguments of a web application, or returns what does. "
        f"Called as one, it raised {description.failure[:_LONGEST_RESPONSE]}.\n"
        "If it is a function, give its arguments with --args, or with apps.function() in a test."
    )


def none_asks_a_model(
    target: WebTarget, tried: Sequence[TriedRequest], description: Description, spelling: Spelling
) -> NoRoute:
    lines = [
        "No route of the OpenAPI schema asked a model."
        if description.schema
        else "The application has no OpenAPI schema, and no request was found that asks a model."
    ]
    refused = [each for each in tried if not each.has_succeeded]
    lines += (f"  {ending_of(each)}" for each in refused[:_MOST_REFUSALS])
    if option := next(filter(None, (_header_advice(each, spelling) for each in refused)), None):
        return NoRoute("\n".join([*lines, option]))
    routes = [each.route for each in refused if description.schema] or _routes_in(description)
    return _no_route([*lines, *_how_to_give_one(target, routes, spelling)], refused)


def refusal(tried: TriedRequest, description: Description, spelling: Spelling) -> NoRoute:
    """For a request that the user has given, and that was turned away before it asked a model."""
    lines = [f"With no fault, {ending_of(tried)}"]
    request, status = tried.target.request, tried.status or 0
    assert request
    if option := _header_advice(tried, spelling):
        lines.append(option)
    elif 300 <= status < 400:
        lines.append("If that is the route, give it in full. If it is a login, give a header.")
    elif status in (404, 405):
        lines += _how_to_give_one(tried.target, _routes_in(description), spelling)
    elif status == 415:
        lines.append(f"Give the type of the body, as in {spelling.header('Content-Type', '...')}.")
    else:
        which = "a" if request.body is None else "another"
        lines.append(
            f"If it needs {which} body, give that with {{prompt}} for the user's text, as in "
            f"{spelling.body(_body_asked_for(tried))}."
        )
    return _no_route(lines, [tried])


def _no_route(lines: Sequence[str], tried: Sequence[TriedRequest]) -> NoRoute:
    error = NoRoute("\n".join(lines))
    error.failed = [each for each in tried if each.record.calls and (each.status or 500) >= 500]
    return error


def ending_of(tried: TriedRequest) -> str:
    if tried.call is None:
        return f"{tried.route} did not end. {tried.problem}".strip()
    if error := tried.call.raised:
        where = f" at {error.site.file}:{error.site.line}" if error.site else ""
        return f"{tried.route} raised {describe_error(error)}{where}."
    text = " ".join(re.sub(r"(?s)<(style|script).*?</\1>|<[^>]*>", " ", tried.response).split())
    shown = text if len(text) <= _LONGEST_RESPONSE else f"{text[:_LONGEST_RESPONSE]}..."
    return f"{tried.route} was answered with status {tried.status}: {shown}"


def _header_advice(tried: TriedRequest, spelling: Spelling) -> str | None:
    response = tried.response.lower()
    if tried.status == 403 and "csrf" in response:
        token = "0" * 32  # Django only compares the two.
        pair = (
            spelling.header("Cookie", f"csrftoken={token}"),
            spelling.header("X-CSRFToken", token),
        )
        return f"Give it a CSRF token, as in {' and '.join(pair)}."
    if tried.status in (401, 403):
        return f"Give it credentials, as in {spelling.header('Authorization', 'Bearer ...')}."
    # Django's own page for a host that is not allowed names no cause, unless DEBUG is on.
    if tried.status == 400 and re.search(r"\bhost\b|disallowedhost|bad request \(400\)", response):
        return f"If it accepts only its own host, give {spelling.header('Host', '...')}."
    if missing := re.search(r'"loc":\s*\["header",\s*"([^"]+)"', response):
        return f"Give that header, as in {spelling.header(missing[1], '...')}."
    return None


def _body_asked_for(tried: TriedRequest) -> object:
    """FastAPI's refusal names the fields that are missing."""
    missing = re.findall(r'"missing",\s*"loc":\s*\["body",\s*"([^"]+)"\]', tried.response)
    return dict.fromkeys(missing, "{prompt}") or _USUAL_BODY


def _routes_in(description: Description) -> list[str]:
    paths = description.schema["paths"] if description.schema else {}
    in_schema = [f"{method.upper()} {path}" for path, item in paths.items() for method in item]
    return in_schema or description.routes


def _how_to_give_one(target: WebTarget, routes: Sequence[str], spelling: Spelling) -> Iterator[str]:
    likeliest = sorted(routes, key=lambda route: not route.startswith("POST"))
    if likeliest:
        more = f" and {len(routes) - _MOST_ROUTES} more" if len(routes) > _MOST_ROUTES else ""
        yield f"Its routes include {', '.join(likeliest[:_MOST_ROUTES])}{more}."
    route = likeliest[0] if likeliest else "POST /chat"
    yield "Give a request that asks a model, with {prompt} for the user's text, as in:"
    if route.startswith("GET"):
        yield f"    {spelling.request(target, route.partition('?')[0] + '?q={prompt}', None)}"
    else:
        yield f"    {spelling.request(target, route, _USUAL_BODY)}"
