"""One traced step of a script's, called on the ranks in place of the script's own process."""

import resource
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.cluster.supervisor import OutOfMemory
from mgpu.engine.program import Program, Task
from mgpu.engine.subgraphs import Part, SerializedGraph, Subgraphs
from mgpu.errors import InputError
from mgpu.frontends.keras import witness
from mgpu.frontends.keras.batches import Batch, like
from mgpu.frontends.keras.capture import Capture
from mgpu.frontends.keras.choice import Chooser
from mgpu.frontends.keras.dealing import check_ids
from mgpu.frontends.keras.director import Resident
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.split_step import EngineWork, SplitStep
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.frontends.keras.workload import ScriptWorkload
from mgpu.limits import available_memory
from mgpu.model import Fields
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report
from mgpu.recipe.settings import Xla

_MOST_EVICTIONS = 2
"""The engine has one step at a time. Steps that keep taking turns there go on whole copies, side by side."""


class _SplitAgain(Exception):
    """The step has been split in another way, before any variable has changed."""


def _program(graph: SerializedGraph, handles: list[tf.Tensor], perform: Any = None) -> Program:
    opened, (weights, inputs, outputs) = graph.open()
    return Program(Subgraphs(opened, weights), Part(inputs, outputs), lambda: handles, perform, once=True)


class SplitCall:
    """Splits the step when it is first called, and again whenever the ranks have been given other work."""

    def __init__(self, session: Session, name: str, capture: Capture, xla: Xla, jit: bool) -> None:
        """`xla` is for the engine, and `jit` says whether a step on whole copies is compiled."""
        self._session, self._director, self._name = session, session.director, name
        self._function, self._xla, self._jit = capture.function, xla, jit
        self._step, self._optimizers = Step(capture), capture.optimizers
        self.trains = bool(self._step.gradients) and any(
            self._step.variables[x].trainable for x in self._step.written
        )
        self._generation, self._choices = -1, 0
        self._resident: Resident | None = None
        """None if the step runs in this process, which is then the one device."""
        self._doubt: Report | None = None
        """The plan that did not fit, while whole copies get their chance."""
        self._witnessed = False

    @property
    def variables(self) -> list[tf.Variable]:
        return list(self._step.variables.values())

    @property
    def peak_bytes(self) -> list[int]:
        """Of each device. If this process is the device, all its memory counts."""
        if self._resident is None:
            return [1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]
        return self._director.peak_bytes

    def __call__(self, batch: Batch, more: list[tf.Tensor]) -> Any:
        """`more` are the step's inputs besides the batch."""
        self._batch_size = batch.rows
        if self._session.request.dry_run and not self.trains:
            return self._function(*batch.tensors, *more)
        while True:
            try:
                if self._generation != self._director.generation:
                    self._choose(batch)
                if self._resident is None:
                    return self._function(*batch.tensors, *more)
                if not self._witnessed:
                    self._witness(batch, more)
                return like(self._function.structured_outputs, self._run(batch, more))
            except _SplitAgain:
                continue

    def _choose(self, batch: Batch) -> None:
        session, director = self._session, self._director
        if (
            self.trains
            and not self._witnessed
            and not director.shares_weights_with(self._step.variables.values())
        ):
            director.clear()
        with director.variables.unwatched():
            self._chooser = chooser = Chooser(self._step, batch, director, session.request.pins, self._jit)
            self._choices += 1
            takes_turns = self._choices > _MOST_EVICTIONS and not (chooser.pinned or chooser.crowded)
            split = None if takes_turns and self.trains else chooser.choose(self._name)
        if split is None and session.is_the_device and not chooser.crowded:
            self._resident, self._generation = None, director.generation
            self._announce("with its own step")
        else:
            self._use(split)

    def _use(self, split: SplitStep | None) -> None:
        """None stands for whole copies."""
        director, split = self._director, split or self._chooser.whole_copies()
        self._needs_plan = isinstance(split.work, EngineWork) and split.work.stage_of is None
        if self._needs_plan or (self.trains and director.engine):
            director.clear()
        self._resident, self._generation = Resident.of(split), director.generation
        self._script = _program(split.script_graph, split.handles, self._exchange)
        self._callbacks = [_program(graph, split.handles) for graph in split.callbacks]
        self._announced = False

    def _stay_on_the_host(self) -> None:
        self._session.note(f"{self._name} runs on the host's processor when it does not train: no plan fits.")
        self._resident, self._generation = None, self._director.generation

    def _announce(self, description: str) -> None:
        if self.trains:
            self._session.announce(self._name, self._chooser.plan_of_copies(description))

    def _witness(self, batch: Batch, more: list[tf.Tensor]) -> None:
        assert self._resident is not None
        is_split = self.trains and self._chooser.divides and not self._session.request.dry_run
        footprint = self._chooser.footprint
        # The trial runs the whole step in this process.
        has_room = footprint.total + footprint.state < available_memory()
        if is_split and has_room and self._resident.step.repeatable and not self._agrees(batch, more):
            self._session.note(
                f"The split step of {self._name} differs from its own, so it is not split. "
                "Please report this."
            )
            self._chooser.keep_whole()
            self._use(None)
            self._announced = True
        self._witnessed = True

    def _agrees(self, batch: Batch, more: list[tf.Tensor]) -> bool:
        hardware, state = self._director.restarts.hardware, self._director.variables
        dtypes = {x.dtype for node in self._step.nodes for x in node.outputs}
        with state.unwatched():
            return witness.agrees(
                own=lambda rows: self._function(*rows.tensors, *more),
                split=lambda rows: self._run(rows, more),
                batches=[batch.first_rows(2 * hardware.count + 1), batch],
                traced=self._step,
                optimizers=self._optimizers,
                state=state,
                roughly=hardware.gpu is not None or bool(dtypes & {tf.float16, tf.bfloat16}),
            )

    def _run(self, batch: Batch, more: list[tf.Tensor]) -> list[tf.Tensor]:
        resident, state = self._resident, self._director.variables
        assert resident is not None
        state.refresh(resident.own)
        self._rows = batch.rows
        outputs = self._script(*batch.tensors, *more)
        state.changed_here(resident.written_here)
        return outputs

    def _exchange(self, tasks: list[Task]) -> list[list[Any]]:
        """Carries out the one external node of the script's graph."""
        assert self._resident is not None
        step, rows = self._resident.step, self._rows
        arrays = [np.asarray(x) for x in tasks[0].inputs[:-1]]
        values = {field.name: x for field, x in zip(step.fields, arrays, strict=False)}
        if wrong := {f.source for f in step.fields if f.assumed and len(values[f.name]) != rows}:
            self._chooser.refuted |= wrong
            self._use(self._chooser.choose(self._name))
            raise _SplitAgain
        if isinstance(step.work, EngineWork):
            check_ids(step.work.chain, values)
        if not self._announced:
            self._prepare(step, values)
        answers: dict[int, list[np.ndarray]] = {}

        def serve(number: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
            if number not in answers:
                answers[number] = [np.asarray(x) for x in self._callbacks[number](*inputs)]
            return answers[number]

        number = self._session.log.step + 1 if self.trains and self._witnessed else 0
        try:
            results = self._director.run(self._resident, values, arrays[len(values) :], rows, serve, number)
        except OutOfMemory as error:
            self._find_room(error)
            raise _SplitAgain from None
        self._doubt = None
        return [[*results, np.True_]]

    def _find_room(self, error: OutOfMemory) -> None:
        """Whole copies have run out of memory. The restart policy deals with a plan that does."""
        if self._doubt:
            raise InputError(self._doubt.refusal())
        if not (split := self._chooser.engine()):
            text = f"{self._name} needs all its weights on each device, because {self._chooser.obstacle}."
            raise InputError(f"{error} {text} Use more memory or a smaller batch.")
        self._session.note(f"{error} Going on with a leaner plan and the same mathematics.")
        self._chooser.pinned = True
        self._use(split)

    def _prepare(self, step: SplitStep, values: Fields) -> None:
        session, director, chooser = self._session, self._director, self._chooser
        hardware, pins = director.restarts.hardware, session.request.pins
        if self._needs_plan:
            pins = pins if self.trains else type(pins)()
            workload = ScriptWorkload(
                step, values, self._rows, self._batch_size, pins, self._xla, session.rates
            )
            report = (planner := Planner(workload, hardware)).plan()
            if not report.fits and session.request.dry_run:
                raise Halt(plan=report)
            if not report.fits and not self._step.gradients and chooser.footprint.state > hardware.memory:
                self._stay_on_the_host()
                raise _SplitAgain
            if not report.fits and (chooser.pinned or chooser.footprint.state > hardware.memory):
                raise InputError(report.refusal())
            if not report.fits:
                session.note(
                    f"No plan for {self._name} fits the memory. Its first step will tell if it fits whole."
                )
                self._doubt = report
                self._use(None)
                raise _SplitAgain
            assert self._resident is not None
            director.adopt(self._resident, planner, report, self._batch_size)
            if self.trains:
                session.announce(self._name, report)
        elif not isinstance(step.work, EngineWork):
            how = (
                "each on a share of the batch"
                if chooser.divides
                else "each on the whole batch, whose size it fixes"
            )
            copies = f"on {hardware.count} whole copies, {how}" if hardware.count > 1 else "with its own step"
            self._announce(copies)
        if step.gathered and hardware.count > 1:
            session.note(f"In {self._name}, {step.gathered}.")
        self._announced = True
