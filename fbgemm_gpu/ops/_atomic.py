"""Makes several writes as one, so that neither Ctrl-C nor a fork can come between them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial, wraps
from operator import methodcaller
from typing import ParamSpec, TypeVar

import torch

Call = Callable[[], object]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For tensors that outlive a call. Ctrl-C can stop `torch.inference_mode` halfway, and its guard
# then turns gradients off whenever it is collected. This one runs no Python.
outside_inference_mode = partial(torch._C._InferenceMode, False)

EXCLUSIVE = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=EXCLUSIVE.acquire,
        after_in_parent=EXCLUSIVE.release,
        after_in_child=EXCLUSIVE._at_fork_reinit,  # type: ignore[attr-defined]
    )


def makes_lasting_tensors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with outside_inference_mode():
            return function(*args, **kwargs)

    return call


def at_once(*calls: Call) -> None:
    """Makes the calls in order, and runs no Python between them, and so no signal's handler.

    Each must itself run none: a method of a tensor or list, say, or a `partial` of one.
    """
    with EXCLUSIVE:
        deque(map(methodcaller("__call__"), calls), maxlen=0)


def to_the_end(parts: Iterable[Callable[[], Iterable[Call]]]) -> None:
    """Does a long job, and finishes it before an interrupt goes on.

    Each part may be run again, and returns the calls that may not, for `at_once`.
    """
    left = deque(parts)

    def finish() -> None:
        while left:
            at_once(*left[0](), left.popleft)

    with EXCLUSIVE:
        try:
            finish()
        except BaseException:
            finish()
            raise
