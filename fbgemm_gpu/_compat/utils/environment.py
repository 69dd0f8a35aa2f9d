"""Changes the environment for a while."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def updated_env(overrides: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for the body of a ``with`` statement."""
    before = {name: os.environ.get(name) for name in overrides}
    try:
        os.environ.update(overrides)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
