"""The cancel sweep: a scenario is run again and again, and cancelled one checkpoint later."""

import contextlib
import itertools
import typing
from collections.abc import Iterable, Mapping

import trio
from attrs import frozen

from bareloop import BareLoop, ConfigError, EventStream, LoopError, Prompt
from bareloop.support import open_plain_nursery, require_number, require_trio
from bareloop.testing.harness import observing
from bareloop.testing.script import PROBE
from bareloop.testing.server import open_servers
from bareloop.testing.sweep import common, promises
from bareloop.testing.sweep.common import BrokenPromise, Scenario
from bareloop.testing.sweep.promises import RaisedInBlock, RunEnding, Way
from bareloop.testing.sweep.stepper import Stepper
from bareloop.testing.sweep.witness import Census, Witness

WAYS: tuple[Way, ...] = typing.get_args(Way)


@frozen
class SweepReport:
    """What a `cancel_sweep` that passed has tried."""

    #: How often the scenario was run.
    runs: int
    #: For each way, the checkpoints at which a cancel landed.
    cancels: Mapping[Way, tuple[int, ...]]


@frozen(kw_only=True)
class _CancelSweep:
    scenario: Scenario
    prompt: Prompt | None
    read: bool
    raises: type[Exception] | None
    patience: float
    timeout: float
    seed: int


async def cancel_sweep(
    scenario: Scenario,
    prompt: Prompt | None,
    *,
    ways: Iterable[Way] = WAYS,
    checkpoints: Iterable[int] | None = None,
    read: bool = True,
    raises: type[Exception] | None = None,
    patience: float = 5,
    timeout: float = 60,
    seed: int = 0,
) -> SweepReport:
    """Cancel a turn at each checkpoint, in each way, or raise the first `BrokenPromise`.

    `scenario` makes a fresh loop for each run: a function, an async function or an async context
    manager. With `read=False`, the ways that need no block use `turn` and not `turn_stream`.
    `raises` is the error that the turn ends in when left alone. A cancelled turn must end within
    `patience` seconds of trio's clock, and any run within `timeout` real ones. `seed` picks the
    order in which tasks that are ready together run.
    """
    require_trio()
    common.require_scenario(scenario)
    ways = common.checked_ways(ways, WAYS)
    chosen = common.checked_numbers("a checkpoint", checkpoints)
    require_number("patience", patience)
    require_number("timeout", timeout, least=0.001)
    sweep = _CancelSweep(
        scenario=scenario,
        prompt=prompt,
        read=read,
        raises=raises,
        patience=patience,
        timeout=timeout,
        seed=seed,
    )

    length = (await _CancelRun(sweep, ways[0], None).check()).stepper.steps
    runs = 1
    cancels: dict[Way, tuple[int, ...]] = {}
    for way in ways:
        landed = []
        for checkpoint in itertools.count(1) if chosen is None else chosen:
            run = await _CancelRun(sweep, way, checkpoint).check()
            runs += 1
            if run.ending.way is not None:
                landed.append(run.landed)
            elif checkpoint >= length:  # With sockets or threads, some runs are shorter.
                break
        cancels[way] = tuple(landed)
    if not any(cancels.values()):
        raise ConfigError(f"nothing was cancelled: the turn has only {length} checkpoints")
    return SweepReport(runs, cancels)


class _CancelRun:
    """One run of the scenario, which is cancelled in this `way` if it reaches the checkpoint."""

    loop: BareLoop

    def __init__(self, sweep: _CancelSweep, way: Way, checkpoint: int | None) -> None:
        self.ending = RunEnding()
        self.stepper = Stepper(checkpoint, self._cancel, sweep.seed)
        self.seen = Witness()
        self.landed = 0
        self._sweep = sweep
        self._way = way
        self._checkpoint = checkpoint
        self._everything = trio.CancelScope()
        self._outer = trio.CancelScope()
        self._reading = trio.CancelScope()
        self._interrupt_now = trio.Event()
        self._actor: trio.lowlevel.Task | None = None
        self._over = self._read_to_end = False
        self._stuck: str | None = None

    async def check(self) -> "_CancelRun":
        problem = None
        # The verdict is raised outside the scenario, whose nurseries would wrap it in a group.
        with self._everything, common.noting(self._rerun if self._checkpoint else None):
            async with common.open_loop(self._sweep.scenario) as loop:
                with common.alarm(self._sweep.timeout, self._give_up):
                    problem = await self._play_and_judge(loop)
                if problem:
                    self._everything.cancel()  # Whatever was left running must not hold us up.
        if self._stuck and self.ending.way is None:
            raise ConfigError(f"the scenario must end by itself, but {self._stuck}")
        if self._stuck:
            problem = "valid" if self._over and not problem else "prompt", self._stuck
        if problem:
            raise self._broken(*problem) from self.ending.raised
        if self._checkpoint is None:
            common.require_usual_ending(self.ending.raised, self._sweep.raises)
        return self

    async def _play_and_judge(self, loop: BareLoop) -> tuple[str, str] | None:
        self.loop, seen = loop, self.seen
        servers = {server: len(server.violations) for server in open_servers.get()}
        census = Census(self.stepper)
        with observing(seen.follow), self.stepper.installed(), census.noting_generators():
            async with open_plain_nursery() as nursery:
                if self._way == "interrupt":
                    await nursery.start(self._interrupt)
                nursery.start_soon(self._drive, census, name="the sweep's caller")
        if not seen.turns and self.ending.raised:
            raise self.ending.raised  # The turn never began, as with an empty prompt.

        sweep, ending = self._sweep, self.ending
        refused = [each for server, old in servers.items() for each in server.violations[old:]]
        for promise, problems in (
            ("prompt", promises.prompt(seen, ending, sweep.patience)),
            ("contained", promises.contained(seen, ending)),
            ("valid", itertools.chain(refused, promises.valid(seen, ending))),
            ("true", promises.true(seen, ending, sweep.prompt)),
            ("plain", promises.plain(seen, ending)),
        ):
            if problem := next(problems, None):
                return promise, problem

        with trio.move_on_after(max(sweep.patience, 1)) as waiting:
            for server in servers:
                await server.wait_until_idle()
        if waiting.cancelled_caught:
            return "prompt", "the request's socket is still open"
        try:  # On a bare loop, since no compactor, handler or plugin may cover up for the history.
            if loop.status == "running":
                return "valid", "the loop still says that it is running"
            history = promises.closed(seen.root)
            bare = BareLoop(loop.client, history=history, tools=loop.tools, provide=loop.provide)
            await bare.turn(PROBE)
        except Exception as error:
            return "valid", f"the next request failed: {error!r}"
        return None

    async def _drive(self, census: Census) -> None:
        self.stepper.follow_this_task()
        if self._way != "interrupt":
            self._actor = trio.lowlevel.current_task()
        ending = self.ending
        with self._outer:
            try:
                if self._sweep.read or self._way in ("leave", "raise"):
                    await self._read()
                else:
                    ending.output = await self.loop.turn(self._sweep.prompt)
            except (Exception, BaseExceptionGroup, trio.Cancelled) as error:
                ending.raised = error
        self._over = not self._stuck
        ending.output = ending.output or getattr(ending.raised, "output", None)
        ending.at = trio.current_time()
        working = (w for w in self.seen.work if w.state == "running" and not w.abandonable)
        ending.survivors = [*map(str, working), *census.survivors()]
        self._interrupt_now.set()

    async def _read(self) -> None:
        ending = self.ending
        events: EventStream[object] | None = None
        try:
            async with self.loop.turn_stream(self._sweep.prompt) as events:
                with self._reading:
                    try:
                        async for _ in events:
                            ending.read_after_cancel = ending.way is not None
                            if self._reading.cancel_called:
                                break
                    finally:
                        self._read_to_end = True
                if self._reading.cancel_called:
                    self._note_cancel()
                    if self._way == "raise":
                        raise RaisedInBlock
        finally:
            with contextlib.suppress(LoopError):
                ending.output = None if events is None else events.output

    async def _interrupt(self, task_status: trio.TaskStatus[None]) -> None:
        self._actor = trio.lowlevel.current_task()
        task_status.started()
        await self._interrupt_now.wait()
        if not self._over:
            self._note_cancel()
            await self.loop.interrupt()
            self.ending.interrupt_returned_early = not self.seen.has_ended

    def _cancel(self) -> None:
        """Called between two steps. A way that needs a task has that task take the next one."""
        if self._over or self._actor is None:
            return
        if self._way == "cancel":
            # From here it takes the harder road, that of threads and signal handlers.
            self._note_cancel()
            self.ending.accepted = self.loop.cancel("cancel sweep")
        elif self._way == "scope":
            self._note_cancel()
            self._outer.cancel()
        elif self._way == "interrupt":
            self._interrupt_now.set()
            self.stepper.run_next(self._actor)
        elif not self._read_to_end:
            self._reading.cancel()
            self.stepper.run_next(self._actor)

    def _note_cancel(self) -> None:
        self.landed = self.stepper.steps
        self.ending.way, self.ending.read_to_end = self._way, self._read_to_end
        self.seen.note_cancel()

    def _give_up(self) -> None:
        waiting = self.stepper.waiting or "the next request"
        self._stuck = f"after {self._sweep.timeout:g} s it still waits for {waiting}"
        self._everything.cancel()
        self.stepper.break_shields()

    def _broken(self, promise: str, problem: str) -> BrokenPromise:
        way, checkpoint = self.ending.way, self.ending.way and self._checkpoint
        text = f"the promise {promise!r} is broken even without a cancel: {problem}"
        if way is not None:
            text = (
                f"the promise {promise!r} is broken by the way {way!r} at checkpoint {checkpoint}: "
                f"{problem}\nThe last step before the cancel left the task {self.stepper.place}.\n"
                + self._rerun
            )
        return common.broken(text, promise, way, checkpoint)

    @property
    def _rerun(self) -> str:
        return f"To run just this one, add: ways=[{self._way!r}], checkpoints=[{self._checkpoint}]"
