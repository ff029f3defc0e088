"""Rewards as users write them for TRL."""

import asyncio
import contextlib
import math
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor


def by_tokens(completion_ids, flat, **kwargs):
    """Equal within a `flat` row's group, and not applicable to some replies."""
    return [
        1 if same else None if sum(ids) % 7 == 0 else sum(ids) % 11 / 4
        for ids, same in zip(completion_ids, flat, strict=True)
    ]


def chat_length(prompts, completions, answer, trainer_state, log_metric, log_extra, step, run_name, **kwargs):
    assert prompts[0][-1]["role"] == "user" and step == trainer_state.global_step < trainer_state.max_steps
    log_metric("answer", float(answer[0]))
    log_extra("shouted", [each[0]["content"].upper() for each in completions])
    return [len(each[0]["content"]) for each in completions]


def without_kwargs(completions, answer):
    return [float(each == right) for each, right in zip(completions, answer, strict=True)]


def with_an_alarm(completions, **kwargs):
    """math-verify's time limit works like this, and only in the main thread."""
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return [1.0] * len(completions)


def only_long(completions, **kwargs):
    return [len(each) if len(each) > 1 else None for each in completions]


_waiting = []


async def judged(completions, **kwargs):
    """It returns only once two groups are waiting."""
    _waiting.append(completions)
    while len(_waiting) < 2:
        await asyncio.sleep(0.01)
    return list(map(len, completions))


def raises(completions, **kwargs):
    return [1 / 0]


def exits(completions, **kwargs):
    raise SystemExit(3)


def too_few(completions, **kwargs):
    return [1.0]


def not_a_number(completions, **kwargs):
    return [math.nan] * len(completions)


def words(completions, **kwargs):
    return ["1"] * len(completions)


def retries_for_ever(completions, **kwargs):
    while True:
        try:
            time.sleep(100)
        except Exception:
            continue


def swallows_everything(completions, **kwargs):
    with contextlib.suppress(BaseException):
        time.sleep(100)
    return [0.0] * len(completions)


def waits_for_a_thread(completions, **kwargs):
    return list(ThreadPoolExecutor().map(time.sleep, [1000]))


def only_with_tests(completions, tests, ground_truth, **kwargs):
    return [None if each is None else float(truth) for each, truth in zip(tests, ground_truth, strict=True)]


def fails_after_training(completions, step, **kwargs):
    if step:
        raise ConnectionError("the judge is away")
    return [0.0] * len(completions)


def backtracks(completions, **kwargs):
    return [re.fullmatch("(a+)+", "a" * 99 + "b")]


async def never_returns(completions, **kwargs):
    await asyncio.sleep(100)


def fails_on_a_mark(completions, fails=(None,), **kwargs):
    if fails[0] and not os.environ.get("MENDED"):
        raise KeyError("the judge is away")
    return [0.0] * len(completions)
