"""Following a turn's tasks step by step. All that the sweep needs of trio's insides is here.

A step ends where a task yields to the scheduler, the only place where another task can cancel.
An `Instrument` sees every step, but trio has no public way to say which task goes next. So while
a run lasts we stand in for the random generator that trio shuffles each batch of tasks with.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
from trio.lowlevel import Task

from bareloop import ConfigError


class _Shuffler(random.Random):
    """Stands in for trio's random generator."""

    stepper: "Stepper"

    def shuffle(self, batch: Any) -> None:
        if not self.stepper.arrange(batch):
            super().shuffle(batch)


class Stepper(trio.abc.Instrument):
    """Counts the steps of one task and of all it spawns, and calls `act` after step `at`."""

    def __init__(self, at: int | None, act: Callable[[], None], seed: int) -> None:
        self.steps = 0
        #: Where the task that took step `at` had got to.
        self.place = ""
        #: The followed tasks that are alive, each with what decides its place in the next batch.
        self.tasks: dict[Task, tuple[int, int]] = {}
        self.names: set[str] = set()
        self._at = at
        self._act = act
        self._seed = seed
        self._spawned = 0
        self._batch: list[Task] = []
        self._token = trio.lowlevel.current_trio_token()
        #: A followed task is taking its step right now.
        self.inside = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        insides = vars(sys.modules.get("trio._core._run", trio))
        if not {"_r", "_ALLOW_DETERMINISTIC_SCHEDULING"} <= insides.keys():
            raise ConfigError(
                f"a sweep cannot steer the scheduler of trio {trio.__version__}; "
                "upgrade bareloop, or run your tests on trio 0.35"
            )
        if isinstance(insides["_r"], _Shuffler):
            raise ConfigError("another sweep is running; run one at a time in a process")
        shuffler = _Shuffler()
        shuffler.stepper = self
        ours = {"_r": shuffler, "_ALLOW_DETERMINISTIC_SCHEDULING": True}
        theirs = {name: insides[name] for name in ours}
        insides.update(ours)
        trio.lowlevel.add_instrument(self)
        try:
            yield
        finally:
            insides.update(theirs)
            trio.lowlevel.remove_instrument(self)

    def follow_this_task(self) -> None:
        self.inside = True
        self.task_spawned(trio.lowlevel.current_task())

    def task_spawned(self, task: Task) -> None:
        if self.inside:
            self._spawned += 1
            self.tasks[task] = self._spawned, 0
            self.names.add(task.name)

    def task_exited(self, task: Task) -> None:
        self.tasks.pop(task, None)

    def before_task_step(self, task: Task) -> None:
        self.inside = task in self.tasks

    def after_task_step(self, task: Task) -> None:
        if not self.inside:
            return
        self.inside = False
        self.steps += 1
        if task in self.tasks:
            number, steps = self.tasks[task]
            self.tasks[task] = number, steps + 1
        if self.steps == self._at:
            self.place = describe(task)
            self._act()

    def arrange(self, batch: list[Task]) -> bool:
        """Order a batch by the seed and each task's own past, which other tasks cannot change."""
        if ours := trio.lowlevel.current_trio_token() is self._token:
            self._batch = batch
            batch.sort(key=lambda task: hash((self._seed, *self.tasks.get(task, ()))))
        return ours

    def run_next(self, task: Task) -> None:
        """Move a task that is ready to run ahead of all others."""
        for queue in (self._batch, task._runner.runq):
            if task in queue:
                queue.remove(task)
                self._batch.append(task)  # Trio pops from the end.
                return

    @property
    def waiting(self) -> str:
        return ", ".join(map(describe, self.tasks))

    def break_shields(self) -> None:
        """The last resort for getting out of a turn that will not end."""
        for task in list(self.tasks):
            status: Any = task._cancel_status
            while status is not None:
                status._scope.shield = False
                status = status.parent


def describe(task: Task) -> str:
    """A task's name, and the innermost line outside trio at which it waits."""
    for frame, line in reversed(list(task.iter_await_frames())):
        if not frame.f_globals.get("__name__", "").startswith(("trio.", "contextlib")):
            return f"{task.name!r} at {frame.f_code.co_filename}:{line}"
    return f"{task.name!r} at its end"
