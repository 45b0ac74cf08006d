"""Work that was stored before it was acknowledged, so that it outlives the front that accepted it."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, TypeVar

from haizen.server.control.control import Control

T = TypeVar("T")


class DurableTasks(Generic[T]):
    """Runs each task on one front. `due` returns the unfinished tasks, and `work` must be repeatable."""

    def __init__(
        self,
        control: Control,
        noun: str,
        due: Callable[[], Mapping[str, T]],
        work: Callable[[str, T], Awaitable[None]],
    ) -> None:
        self._server, self._store = control.server, control.store
        self._noun, self._due, self._work = noun, due, work
        self._running: dict[str, asyncio.Task[None]] = {}
        self._due_before: Mapping[str, T] = {}
        control.resumers.append(self._resume)

    def start(self, name: str) -> None:
        if name not in self._running:
            self._running[name] = self._server.in_the_background(self._run_alone(name))

    def stop(self, name: str) -> None:
        if task := self._running.pop(name, None):
            task.cancel()

    def _resume(self) -> None:
        """Starts the unfinished tasks.

        In a shared state, a new task is first left to the front that accepted it, which may be the only one
        that has its files.
        """
        due = self._due()
        for name in due:
            if not self._store.is_shared or name in self._due_before:
                self.start(name)
        self._due_before = due

    async def _run_alone(self, name: str) -> None:
        try:
            await self._store.alone(f"{self._noun} {name}", functools.partial(self._run, name))
        finally:
            if self._running.get(name) is asyncio.current_task():
                del self._running[name]

    async def _run(self, name: str) -> None:
        if name in (due := self._due()):
            await self._work(name, due[name])
