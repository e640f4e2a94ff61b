"""Rounds of fresh processes, one for each subject, until there are enough.

A driver whose runtime is a separate program has ``time_process(task, subject, pace) -> Process``, and such
processes take turns. Any other driver is timed by ``timing.py``, in short blocks.
"""

from __future__ import annotations

import math
import random
import signal
import time
from contextlib import ExitStack
from typing import Any, Sequence

from ..protocol import MeasureArgs, ProblemSpec, Process, Subject
from ..task import Task, Worker, WorkError
from . import pairing, state, tail
from .timing import BUSY_WARM_UP_S, MAX_RUNS, MIN_RUNS, WARM_UP_S

PROCESSES = 3
INTERLEAVED_S = 0.75  # for each subject of a round
# Where their number is open, rounds last little longer than their processes took to start: on a quiet
# device, processes differ more than their runs do.
ROUND_PER_START = 1.5
QUIET_SCATTER = 0.05  # where runs scatter more than this, rounds grow in proportion
SHORTEST_ROUND_S, LONGEST_ROUND_S = 0.3, 2.0
BUDGET_S, BUDGET_PROCESSES, MAX_BUDGET_S = 45.0, 6, 300.0
BLOCK_S = 0.003  # noise comes by the block, so many short ones say more than a few long ones
# A block's first run wakes the threads and refills the caches, which costs some settings more than others.
UNLIKE_BLOCK_S = 0.02
EXTERNAL_PROCESS_S = 1.0


class Rounds:
    def __init__(self, task: Task, subjects: Sequence[Subject], args: MeasureArgs) -> None:
        self._task, self._subjects, self._args = task, subjects, args
        programs = any(hasattr(task.driver(subject["runtime"]), "time_process") for subject in subjects)
        self.interleaved = len(subjects) > 1 and not programs
        self.processes: list[list[Process]] = [[] for _ in subjects]
        self.problems: dict[int, ProblemSpec] = {}  # of a sweep's points, by index
        self._fixed = args["processes"] or (None if len(subjects) == 2 else PROCESSES)
        self._least = math.ceil(args["min_runs"] / (self._fixed or pairing.MIN_PROCESSES))
        self._runs = args["runs"] and max(args["runs"], self._least)
        self.error_share = 1.0  # of the look that ended it
        self._scatter = 0.0
        self._running = 0  # the index of the subject that was called last

    def run(self) -> None:
        started = time.monotonic()
        order = random.sample(range(len(self._subjects)), len(self._subjects))
        while order := [index for index in reversed(order) if index not in self.problems]:
            # Reversed each time, so that no subject is always the first to load.
            measured = self._together(order) if self.interleaved else self._in_turns(order)
            for index, process in measured.items():
                self.processes[index].append(process)
            if measured:
                done = [self.processes[index] for index in sorted(measured)]
                medians = " and ".join(f"{pairing.process_median(processes[-1]):.4g}" for processes in done)
                self._task.say(f"process {len(done[0])}: median {medians} ms")
                if self._enough(done, time.monotonic() - started):
                    return

    def _enough(self, done: list[list[Process]], elapsed_s: float) -> bool:
        args, rounds = self._args, [list(pair) for pair in zip(*done)]
        if self._fixed:
            return len(rounds) >= self._fixed
        self._scatter = pairing.scatter(rounds)
        if len(rounds) < (pairing.MIN_PROCESSES if self._least else PROCESSES):
            return False
        if args["budget_s"] is not None:
            spent = elapsed_s > args["budget_s"]
        else:  # a slow model needs as many processes as a fast one
            spent = elapsed_s > BUDGET_S and (len(rounds) >= BUDGET_PROCESSES or elapsed_s > MAX_BUDGET_S)
        self.error_share = share = pairing.error_share(len(rounds), spent)
        if spent or not share:
            return spent
        phases = [[pairing.of_phase(pair, name) for pair in rounds] for name in done[0][0].get("phases", {})]
        alpha = args["alpha"] / (1 + len(phases))
        if not all(pairing.is_clear(part, args["threshold"], alpha, share) for part in (rounds, *phases)):
            return False
        if pairing.estimate(rounds).centre > math.log1p(args["threshold"]):
            return True  # it is slower, whatever its tail
        too_few = not self._runs and tail.lacks_runs(rounds, elapsed_s / (args["budget_s"] or BUDGET_S))
        return not (too_few or tail.is_suspect(rounds, args["alpha"]))

    def _least_runs(self, subject: Subject) -> int:
        return max(self._least, subject.get("min_runs", MIN_RUNS))

    def _in_turns(self, order: Sequence[int]) -> dict[int, Process]:
        measured = {}
        for index in order:
            try:
                measured[index] = self._alone(self._subjects[index])
            except WorkError as error:
                if not self._args["sweep"]:
                    raise
                self._leave_out(index, error)
        return measured

    def _leave_out(self, index: int, error: WorkError) -> None:
        self._task.say(f"point {index + 1} failed: {error}")
        self.problems[index], self.processes[index] = error.problem, []

    def _alone(self, subject: Subject) -> Process:
        task, module = self._task.for_subject(subject), self._task.driver(subject["runtime"])
        if not hasattr(module, "time_process"):
            usual_ms = self._args["usual_ms"] if self._args.get("brief") else None
            return task.call("measure.timing:alone", subject, self._runs, self._least_runs(subject), usual_ms)
        if self._runs:
            return module.time_process(task, subject, {"runs": self._runs})
        process = module.time_process(task, subject, {"seconds": EXTERNAL_PROCESS_S})
        too_few = 0 < sum(map(len, process["blocks"])) < self._least
        return module.time_process(task, subject, {"runs": self._least}) if too_few else process

    def _together(self, order: Sequence[int]) -> dict[int, Process]:
        """Empty where the round must be run again: without a point that failed, or in turns."""
        with ExitStack() as stack:
            workers: dict[int, Worker] = {}
            try:
                if measured := self._interleave(order, workers, stack):
                    return measured
            except WorkError as error:
                if self._args["sweep"] and error.problem["kind"] == "timeout":
                    self._leave_out(self._running, error)
                    return {}
                killed = any(worker.process.poll() == -signal.SIGKILL for worker in workers.values())
                if not (self._args["sweep"] or (killed and len(workers) > 1)):
                    raise
        # A point that fails beside the others, and runs alone, lacked only memory.
        if not self._args["sweep"] or self._in_turns([self._running]):
            self._task.say("the models do not fit in memory at once: their processes take turns")
            self.interleaved, self.processes = False, [[] for _ in self._subjects]
        return {}

    def _interleave(
        self, order: Sequence[int], workers: dict[int, Worker], stack: ExitStack
    ) -> dict[int, Process]:
        """All loaded at once, running short blocks in turns. Empty if they do not fit."""
        started = time.monotonic()
        run_s = self._load_all(order, workers, stack)
        if not run_s:
            return {}
        self._run_blocks(order, workers, run_s, time.monotonic() - started)
        return {index: self._awake(workers, index, "result") for index in order}

    def _load_all(
        self, order: Sequence[int], workers: dict[int, Worker], stack: ExitStack
    ) -> dict[int, float]:
        """The seconds that one run of each subject takes. Empty if they do not fit."""
        run_s: dict[int, float] = {}
        # An accelerator's clock falls while new processes start.
        is_cold = not any(self.processes) or any(subject.get("accelerated") for subject in self._subjects)
        warm_up_s = WARM_UP_S if is_cold else BUSY_WARM_UP_S

        def start(index: int) -> Worker:
            return stack.enter_context(self._task.for_subject(self._subjects[index]).worker())

        if not self._args["sweep"]:  # whose many points could fill the memory before one is loaded
            for index in order:
                workers[index] = start(index)
                workers[index].begin("measure.timing:prepare", self._subjects[index])
            for worker in workers.values():
                worker.result()
                worker.process.send_signal(signal.SIGSTOP)
        for index in order:
            if not all(state.has_room(workers[loaded].process.pid) for loaded in run_s):
                return {}
            self._running = index
            workers[index] = workers.get(index) or start(index)
            run_s[index] = self._awake(workers, index, "load", self._subjects[index], warm_up_s)
        return run_s

    def _run_blocks(
        self, order: Sequence[int], workers: dict[int, Worker], run_s: dict[int, float], loading_s: float
    ) -> None:
        unlike = self._args["unlike"]
        block_s = UNLIKE_BLOCK_S if unlike else BLOCK_S
        sizes = {index: max(1, min(round(block_s / run_s[index]), 500)) for index in order}
        smallest = min(sizes.values())
        if self._runs or not unlike:
            sizes = dict.fromkeys(order, smallest)
        least = max(self._least_runs(self._subjects[index]) for index in order)
        round_s = INTERLEAVED_S * len(order)
        if not (self._fixed or unlike):
            wanted_s = ROUND_PER_START * loading_s * max(1, self._scatter / QUIET_SCATTER)
            round_s = min(max(wanted_s, SHORTEST_ROUND_S), LONGEST_ROUND_S)
        most, until = self._runs or max(MAX_RUNS, least), time.monotonic() + round_s
        for done in range(0, most, smallest):
            if not self._runs and done >= least and time.monotonic() > until:
                break
            # Two strictly alternate, since a block that follows its own model's finds the caches warm.
            for index in order if len(order) == 2 else random.sample(order, len(order)):
                self._awake(workers, index, "block", min(sizes[index], most - done))

    def _awake(self, workers: dict[int, Worker], index: int, function: str, *arguments: Any) -> Any:
        """An idle model's thread pool spins, which would slow the others; so it is stopped between calls."""
        self._running, worker = index, workers[index]
        worker.process.send_signal(signal.SIGCONT)
        value = worker.call(f"measure.timing:{function}", *arguments)
        worker.process.send_signal(signal.SIGSTOP)
        return value
