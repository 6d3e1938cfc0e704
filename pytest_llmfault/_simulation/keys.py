"""Dummy credentials, so that an application can build its clients on a machine that has none."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pytest_llmfault._model.keys import AWS_KEY_VARIABLES, DUMMY_KEY, KEY_VARIABLES


@contextmanager
def dummy_keys(*, cloud: bool = True) -> Iterator[None]:
    """`cloud` also keeps AWS's SDKs from looking for credentials, which live requests may need."""
    # CI systems set a secret that is not available to the empty string.
    values = {names[0]: DUMMY_KEY for names in KEY_VARIABLES if not any(map(os.environ.get, names))}
    with _environment(values | (_for_aws() if cloud else {})):
        yield


def _for_aws() -> dict[str, str]:
    values = {"AWS_EC2_METADATA_DISABLED": "true"}
    if not any(map(os.environ.get, AWS_KEY_VARIABLES)):
        values |= dict.fromkeys(AWS_KEY_VARIABLES, DUMMY_KEY)
    config = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    if not os.environ.get("AWS_DEFAULT_REGION") and not os.path.exists(config):
        values["AWS_DEFAULT_REGION"] = os.environ.get("AWS_REGION") or "us-east-1"
    return values


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, before in saved.items():
            if os.environ.get(name) == values[name]:  # Any other value is the test's own.
                del os.environ[name]
                if before is not None:
                    os.environ[name] = before
