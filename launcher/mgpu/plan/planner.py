"""From a recipe and devices to a plan: surveys, searches, and caches both."""

import inspect
import itertools
import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import mgpu
from mgpu.data.order import longest, steps_per_epoch, training_batches
from mgpu.data.prepared import Prepared, prepare
from mgpu.engine.layout import SLOTS
from mgpu.engine.split import ceil_div
from mgpu.errors import InputError, MgpuError
from mgpu.files import cache_path, write_whole
from mgpu.model import Task
from mgpu.plan.hardware import Hardware, instances, of_instance
from mgpu.plan.layouts import AXES
from mgpu.plan.problem import Problem, Sampled
from mgpu.plan.profile import Profile, Rates
from mgpu.plan.report import Report, describe
from mgpu.plan.search import Estimate, ranked
from mgpu.plan.survey import Request
from mgpu.recipe.load import Recipe, overridden
from mgpu.recipe.settings import Parallel, Precision
from mgpu.units import MIB, size

_SAMPLED_BATCHES = 20


def _code_version(task: Task) -> list[int]:
    """Changes whenever mgpu or the model's own module does."""
    sources = [*sorted(Path(mgpu.__file__).parent.rglob("*.py")), Path(inspect.getfile(type(task)))]
    return [path.stat().st_mtime_ns for path in sources]


class Planner:
    def __init__(self, recipe: Recipe, data: Prepared, hardware: Hardware) -> None:
        self._recipe, self._data, self.hardware, self._task = recipe, data, hardware, recipe.task()
        self._code = _code_version(self._task)
        chosen = recipe.train.precision
        self._precision: Precision = (
            chosen if chosen != "auto" else "bfloat16" if hardware.bfloat16 else "float32"
        )
        self._xla = recipe.parallel.xla or ("blocks" if hardware.gpu else "kernels")

    def plan(self) -> Report:
        recipe, train = self._recipe, self._recipe.train
        settings = (
            recipe.model,
            recipe.data,
            recipe.parallel,
            train.batch_size,
            train.optimizer,
            self._precision,
        )
        path = cache_path(
            "plans", self._code, platform.node(), repr(settings), self._data.digest, repr(self.hardware)
        )
        if not path.exists():
            problem = self._problem()
            report = describe(ranked(problem))
            if not report.fits:
                report.remedies = self._remedies(problem, report)
            if self.hardware.gpu and self.hardware.gpu.note:
                report.notes.append(self.hardware.gpu.note)
            write_whole(path, report.model_dump_json())
        return Report.model_validate_json(path.read_bytes())

    def moved(self, hardware: Hardware) -> "Planner":
        """For another number of devices, which pins on the placement were not meant for."""
        pins = self._recipe.parallel.model_copy(update=dict.fromkeys(AXES))
        return Planner(replace(self._recipe, parallel=pins), self._data, hardware)

    def tighter(self, failed: Report) -> Report | None:
        """A plan that needs clearly less than one which ran out. Pins give way only if they must."""
        problem = self._problem()
        stage = max(failed.stage_memory, key=lambda stage: stage.needed)
        problem = replace(problem, memory=stage.state + (stage.needed - stage.state) // 2)
        pins = problem.pins
        placement = Parallel(data=pins.data, stages=pins.stages, vocab=pins.vocab)
        options = [ranked(replace(problem, pins=kept)) for kept in (pins, placement)]
        best = next((option for option in options if option[0].fits), options[-1])
        if best[0].needed >= failed.needed_bytes:
            return None
        return describe(best).model_copy(update={"fits": True, "memory_limit": failed.memory_limit})

    def _problem(self) -> Problem:
        recipe, hardware, folder = self._recipe, self.hardware, self._data.folder
        training, validation = self._task.examples(folder, "train"), self._task.examples(folder, "valid")
        assert training is not None
        batch_size = min(recipe.train.batch_size, len(training.lengths))
        steps = steps_per_epoch(training, batch_size)
        stride = 1 if training.order == "shuffled" else ceil_div(steps, _SAMPLED_BATCHES)
        sampled = itertools.islice(
            training_batches(training, batch_size, 0, 0), 0, min(steps, stride * _SAMPLED_BATCHES), stride
        )
        batches = (training.lengths[indices] for indices in sampled)
        profile, rates = self._survey()
        return Problem(
            profile=profile,
            rates=rates,
            devices=hardware.count,
            memory=hardware.memory,
            cores=None if hardware.gpu else len(hardware.cores),
            precision=self._precision,
            xla=self._xla,
            slots=len(SLOTS[recipe.train.optimizer]),
            batch_size=recipe.train.batch_size,
            longest=longest(training, validation),
            batches=tuple(
                Sampled(len(b), tuple(b.max(axis=0).tolist()), int(b[:, -1].sum())) for b in batches
            ),
            pins=recipe.parallel,
            hosts=hardware.hosts,
            network_gbps=hardware.network_gbps,
        )

    def _survey(self) -> tuple[Profile, Rates]:
        hardware, fuse = self.hardware, self._xla != "none"
        cores = list(hardware.cores[: max(len(hardware.cores) // hardware.count, 1)])
        request = Request(
            recipe=self._recipe.sections(),
            data=self._data.folder,
            precision=self._precision,
            fuse=fuse,
            cores=cores or sorted(os.sched_getaffinity(0)),
            profile=cache_path(
                "profiles", self._code, repr(self._recipe.model), self._data.digest, self._precision, fuse
            ),
            rates=None
            if hardware.gpu
            else cache_path("rates", self._code[:-1], platform.node(), len(cores), self._precision),
        )
        if not all(path.exists() for path in (request.profile, request.rates) if path):
            command = [sys.executable, "-P", "-m", "mgpu.plan.survey"]
            result = subprocess.run(command, input=request.model_dump_json(), capture_output=True, text=True)
            if result.returncode == InputError.exit_status:
                raise InputError(result.stdout.strip())
            if result.returncode:
                raise MgpuError(f"The model could not be traced:\n{result.stderr[-3000:]}")
        profile = Profile.model_validate_json(request.profile.read_bytes())
        if hardware.gpu:
            return profile, hardware.gpu.rates(self._precision)
        assert request.rates is not None
        return profile, Rates.model_validate_json(request.rates.read_bytes())

    def _remedies(self, problem: Problem, report: Report) -> list[str]:
        """The smallest change of each kind with which a plan fits."""
        free = replace(problem, pins=Parallel(xla=problem.pins.xla))
        flag = "--gpus" if self.hardware.gpu else "--cpus"

        def fitting(problem: Problem) -> Estimate | None:
            return best if (best := ranked(problem)[0]).fits else None

        found = [f"{size(1.01 * report.needed_bytes + MIB)} of memory on each device"]
        if problem.pins != free.pins and (unpinned := fitting(free)):
            return [*found, f"nothing pinned: the planner then chooses {unpinned.choice.layout}"]
        unpin = ", with nothing pinned" * (problem.pins != free.pins)
        counts = sorted({problem.devices + more for more in (1, 2)} | {2**power for power in range(7)})
        counts = [
            n for n in counts if n > problem.devices and n * problem.memory > 8 * problem.profile.parameters
        ]
        if count := next((n for n in counts if fitting(replace(free, devices=n))), None):
            found.append(f"{count - problem.devices} more of these devices: {flag} {count}{unpin}")
        lengths = [max(problem.longest) * share // 8 for share in range(7, 0, -1)]
        for length in [n for n in lengths if n > 1 and self._task.shorter(n)]:
            if fitting(_shortened(problem, length)):
                found.append(f"shorter examples: --set {self._task.shorter(length)}")
                break
        for override in self._task.economies():
            try:
                recipe = overridden(self._recipe.sections(), [override])
                if fitting(Planner(recipe, prepare(recipe.task()), self.hardware)._problem()):
                    found.append(f"a smaller model: --set {override}")
            except InputError:  # The override does not suit this recipe's other keys.
                continue
        usable = {name: of_instance(instance) for name, instance in instances().items() if not instance.note}
        for name, machine in sorted(usable.items(), key=lambda item: item[1].count * item[1].memory):
            assert machine.gpu is not None
            rates = machine.gpu.rates(self._precision)
            suits = machine.bfloat16 or self._precision != "bfloat16"
            if suits and fitting(
                replace(free, devices=machine.count, memory=machine.memory, cores=None, rates=rates)
            ):
                found.append(
                    f"the instance {name}, with {machine.count} {machine.gpu.gpu} (extrapolated){unpin}"
                )
                break
        return found


def _shortened(problem: Problem, length: int) -> Problem:
    def cut(lengths: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.minimum(lengths, length).tolist())

    batches = tuple(replace(batch, lengths=cut(batch.lengths)) for batch in problem.batches)
    return replace(problem, longest=cut(problem.longest), batches=batches)
