"""Loads a web application or its factory."""

from dataclasses import replace

from pytest_llmfault._audit.loading.modules import object_named
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._subjects.web.application import WebApplication, WebTarget, web_application


def load_web(named: NamedSubject) -> WebApplication:
    target = _as_given(named)
    if named.requests:
        target = replace(target, earlier=named.requests[:-1], request=named.requests[-1])
    return WebApplication(target)


def _as_given(named: NamedSubject) -> WebTarget:
    if named.args is not None:
        raise Unauditable(
            "--args is for a function, and --route, --body and --header for a web application.",
            shows_shape=False,
        )
    found = object_named(named.path, "application")
    if isinstance(found, WebApplication) and not named.has_request:
        return found.target
    try:
        return web_application(found, named.route, named.body, named.headers, named.path).target
    except (TypeError, ValueError) as error:
        raise Unauditable(str(error), shows_shape=False) from None
