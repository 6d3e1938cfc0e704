"""Finds the routes of a web application that ask a model, and a request for each."""

from pytest_llmfault._explorer.routes.advice import AS_FLAGS, AS_KEYWORDS, NoRoute
from pytest_llmfault._explorer.routes.finding import FoundRoutes, Route, RouteFinder

__all__ = ["AS_FLAGS", "AS_KEYWORDS", "FoundRoutes", "NoRoute", "Route", "RouteFinder"]
