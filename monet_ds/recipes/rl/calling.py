"""Calls a user's reward function as TRL does, and checks what it returns."""

import asyncio
import inspect
import math
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from monet_ds.utils import activity
from monet_ds.utils.errors import TrainingError, UserError
from monet_ds.utils.importing import import_named
from monet_ds.utils.rank_log import rank_log

_SECONDS_BETWEEN_INTERRUPTS = 0.2


class _TooSlow(BaseException):
    """Interrupts a function. It is no Exception, so that a retry loop does not catch it."""


class RewardFunction:
    """Wraps a function that takes a group's replies as keywords, and returns a number or None for each."""

    def __init__(self, name: str, seconds: float, function: Callable[..., Any] | None = None) -> None:
        """Imports the function unless it is given, so that a mistake shows before the weights load."""
        self.name, self._seconds = name, seconds
        self._function = function or _imported(name)
        if not callable(self._function) or inspect.isclass(self._function):
            raise UserError(f"rl.rewards: {name} must be a function, or an object that can be called.")
        self._parameters = inspect.signature(self._function).parameters
        self.required = {
            name
            for name, each in self._parameters.items()
            if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }

    def start(self, arguments: Mapping[str, Any], location: str) -> Callable[[], np.ndarray]:
        """Calls the function, and returns a function that gives its values, with NaN for None.

        An `async` function runs in the background until then, so that all groups wait together. As in
        TRL, a column that this row lacks holds None.
        """
        count = len(arguments["completions"])
        arguments = {key: [None] * count for key in self.required} | dict(arguments)
        if not any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}
        with self._guarded(location):
            result = self._function(**arguments)
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())

        def values() -> np.ndarray:
            with self._guarded(location):
                return self._checked(
                    result.result() if isinstance(result, Future) else result, count, location
                )

        return values

    def _checked(self, result: Any, count: int, location: str) -> np.ndarray:
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != count:
            got = f"{len(result)} values" if isinstance(result, list | tuple) else f"{result!r:.80}"
            raise self._error(location, f"returned {got} for {count} replies, and must return one for each")
        for value in result:
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise self._error(location, f"returned {value!r:.80}, and must return finite numbers or None")
        return np.array([math.nan if value is None else float(value) for value in result])

    @contextmanager
    def _guarded(self, location: str) -> Iterator[None]:
        """Turns any failure in the block into an error that names the function and the row."""
        try:
            with activity.stage(f"the reward {self.name} on {location}", "step"), _deadline(self._seconds):
                yield
        except _TooSlow:
            raise self._error(location, f"took more than rl.reward_seconds = {self._seconds:g}") from None
        except TrainingError:
            raise
        except (Exception, SystemExit) as error:
            raise self._error(location, _raised(error)) from None

    def _error(self, location: str, problem: str) -> TrainingError:
        return TrainingError(f"{location}: the reward {self.name} {problem}.")


def _imported(name: str) -> Any:
    try:
        return import_named(name, "the reward")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Importing the reward {name} {_raised(error)}.") from None


def _raised(error: BaseException) -> str:
    """Describes an error in the user's code, and writes its traceback to the rank's log."""
    rank_log.note("".join(traceback.format_exception(error)))
    if isinstance(error, SyntaxError):
        return f"raised SyntaxError: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {error!r:.300} at {frame.filename}:{frame.lineno}"


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raises _TooSlow in the block once the time is up, if this is the main thread.

    The function stays in the main thread, and SIGALRM stays free, because math-verify needs both. A thread
    signals a function that waits. The kernel's CPU timer signals one that computes, and may hold the GIL.
    Both repeat the signal, since a bare `except` may swallow it. What the function then returns is void.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over, is_late, end = threading.Event(), False, time.monotonic() + seconds

    def interrupt(*_: Any) -> None:
        nonlocal is_late
        if time.monotonic() >= end and not is_over.is_set():
            is_late = True
            raise _TooSlow

    def watch() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_INTERRUPTS):
            if time.monotonic() < end:
                activity.tick()
            else:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    # The handler stays in place afterwards, since a late signal would otherwise end the process.
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_BETWEEN_INTERRUPTS)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if is_late:
        raise _TooSlow


async def _awaited(result: Awaitable[Sequence[float | None]]) -> Sequence[float | None]:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all calls, since a client that a function keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
