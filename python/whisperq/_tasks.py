"""Futures for the extension's tasks. One thread reads all their news, and does nothing that could take long."""

from __future__ import annotations

import atexit
import itertools
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from . import _native
from ._errors import Error

T = TypeVar("T")
FORKED = (
    "whisperq cannot be used after a fork, since its threads stay behind. Use threads, which share its batches, "
    'or multiprocessing.get_context("spawn")'
)

_numbers = itertools.count(1)
_waiting: dict[int, tuple[Future[Any], Callable[[Any], Any], Callable[[Any], None]]] = {}
_starting = threading.Lock()
# The process whose thread reads the news.
_owner: int | None = None
_reader: threading.Thread | None = None
_has_stopped = False
_open: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()


def check_process() -> None:
    if _owner not in (None, os.getpid()):
        raise Error(FORKED)
    if _has_stopped:
        raise Error("whisperq cannot be used this late in the interpreter's exit")


def start(
    begin: Callable[..., _native.Task],
    *arguments: object,
    convert: Callable[[Any], T],
    on_update: Callable[[Any], None] = lambda _: None,
) -> Future[T]:
    """Cancelling the future cancels the task."""
    check_process()
    _start_reader()
    number = next(_numbers)
    future: Future[T] = Future()
    _waiting[number] = future, convert, on_update
    try:
        task = begin(number, *arguments)
    except BaseException:
        del _waiting[number]
        raise

    def forget(_: Future[T]) -> None:
        _waiting.pop(number, None)
        if _owner == os.getpid():
            task.cancel()

    future.add_done_callback(forget)
    return future


def wait(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        # After Ctrl-C.
        future.cancel()
        # An error's traceback would otherwise hold its own future, and with it the models, until the next collection.
        del future


async def wait_async(future: Future[T]) -> T:
    # It takes longer to import than all the rest.
    import asyncio

    try:
        return await asyncio.wrap_future(future)
    finally:
        del future


def finalize(owner: object, close: Callable[[], object]) -> Callable[[], object]:
    """Returns `close`, and calls it when `owner` is dropped or at the exit. It must bear being called again."""
    _open[owner] = close
    # Its own turn at the exit could come before the program's handlers.
    weakref.finalize(owner, close).atexit = False
    return close


def report(level: int, message: str) -> None:
    # A filter may fail outside the thread that it was written for, and must not take the reader with it.
    with suppress(Exception):
        logging.getLogger("whisperq").log(level, "%s", message)


def _start_reader() -> None:
    global _owner, _reader
    with _starting:
        if _owner is None:
            _owner = os.getpid()
            _reader = threading.Thread(target=_read, name="whisperq-events", daemon=True)
            _reader.start()


# At the import, so that it runs after the program's own handlers.
@atexit.register
def _stop() -> None:
    global _has_stopped
    _has_stopped = True
    if _reader and _owner == os.getpid():
        for close in reversed(list(_open.values())):
            close()
        _native.stop_events()
        _reader.join()


def _read() -> None:
    while _dispatch(_native.next_event()):
        pass


def _dispatch(event: tuple[int, str, Any] | None) -> bool:
    if event is None:
        return False
    number, kind, payload = event
    value = json.loads(payload) if isinstance(payload, str) else payload
    if kind == "log":
        report(*value)
    elif waiting := _waiting.get(number):
        future, convert, on_update = waiting
        # It may have been cancelled meanwhile.
        with suppress(InvalidStateError):
            try:
                if kind == "update":
                    on_update(value)
                elif kind == "done":
                    future.set_result(convert(value))
                else:
                    future.set_exception(Error(**value))
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)
    return True
