"""From a recipe and devices to a plan, and to other plans when that one fails."""

import functools
import os
from dataclasses import replace

import numpy as np

from mgpu.data.order import longest
from mgpu.data.prepared import Prepared, prepare
from mgpu.engine.layout import SLOTS
from mgpu.engine.padding import sampled_batches
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.plan import cache
from mgpu.plan.communicators import most_communicators, ranked_within
from mgpu.plan.hardware import Hardware, instances, of_instance
from mgpu.plan.layouts import AXES
from mgpu.plan.problem import Problem, Sampled
from mgpu.plan.profile import Rates
from mgpu.plan.report import Report, describe
from mgpu.plan.search import Estimate
from mgpu.recipe.load import Recipe, overridden
from mgpu.recipe.settings import Parallel, Precision
from mgpu.units import MIB, size

_SAMPLED_BATCHES = 20


class Planner:
    def __init__(self, recipe: Recipe, data: Prepared, hardware: Hardware) -> None:
        self._recipe, self._data, self.hardware, self._task = recipe, data, hardware, recipe.task()
        chosen = recipe.train.precision
        self._precision: Precision = (
            hardware.fastest_precision(self._task.sound_in_float16()) if chosen == "auto" else chosen
        )
        self._xla = recipe.parallel.xla or ("blocks" if hardware.gpu else "kernels")

    def plan(self) -> Report:
        problem = self._problem()
        path = cache.plan_path(problem, self.hardware)
        if not (report := cache.read(path, Report)):
            report = self._describe(self._ranked(problem))
            write_whole(path, report.model_dump_json())
        if not report.fits:  # Remedies depend on more than the problem, so they are not cached.
            report.remedies = self._remedies(problem, report)
        report.modules = self._survey[0].own_modules()
        return report

    def moved(self, hardware: Hardware) -> "Planner":
        """For another number of devices, which pins on the placement were not meant for."""
        pins = self._recipe.parallel.model_copy(update=dict.fromkeys(AXES))
        return Planner(replace(self._recipe, parallel=pins), self._data, hardware)

    def with_larger_reserve(self) -> "Planner":
        """For the same GPUs, after NCCL ran out of memory on one."""
        return Planner(self._recipe, self._data, self.hardware.with_larger_reserve())

    def tighter(self, failed: Report) -> Report | None:
        """A plan that needs clearly less than one which ran out. Pins give way only if they must."""
        stage = max(failed.stage_memory, key=lambda stage: stage.needed)
        target = stage.state + (stage.needed - stage.state) // 2
        problem, gpu = replace(self._problem(), memory=target), self.hardware.gpu_memory
        capped = replace(gpu, cap=target) if gpu else None
        pins = problem.pins
        placement = Parallel(data=pins.data, stages=pins.stages, vocab=pins.vocab)
        options = [ranked_within(replace(problem, pins=kept), capped) for kept in (pins, placement)]
        best = next((option for option in options if option[0].fits), options[-1])
        limit = gpu.limit(most_communicators(best[0].choice)) if gpu else failed.memory_limit
        if limit - best[0].needed <= failed.memory_limit - failed.needed_bytes:
            return None
        changes = {"fits": True, "memory_limit": limit, "modules": failed.modules}
        return self._describe(best).model_copy(update=changes)

    def _ranked(self, problem: Problem) -> list[Estimate]:
        return ranked_within(problem, self.hardware.gpu_memory)

    def _describe(self, estimates: list[Estimate]) -> Report:
        report = describe(estimates, self._ranked, "train.batch_size")
        if self.hardware.gpu and self.hardware.gpu.note:
            report.notes.append(self.hardware.gpu.note)
        return report

    def _problem(self) -> Problem:
        recipe, hardware, folder = self._recipe, self.hardware, self._data.folder
        training = self._task.examples(folder, "train")
        assert training is not None
        sampled = sampled_batches(training, recipe.train.batch_size, _SAMPLED_BATCHES)
        batches = (training.lengths[indices] for indices in sampled)
        survey, rates = self._survey
        return Problem(
            profile=survey.profile,
            rates=rates,
            devices=hardware.count,
            memory=hardware.memory,
            cores=None if hardware.gpu else len(hardware.cores),
            precision=self._precision,
            xla=self._xla,
            slots=len(SLOTS[recipe.train.optimizer]),
            batch_size=recipe.train.batch_size,
            longest=longest(training),
            batches=tuple(
                Sampled(len(b), tuple(b.max(axis=0).tolist()), int(b[:, -1].sum())) for b in batches
            ),
            pins=recipe.parallel,
            hosts=hardware.hosts,
            network_gbps=hardware.network_gbps,
        )

    @functools.cached_property
    def _survey(self) -> tuple[cache.Survey, Rates]:
        hardware, fuse = self.hardware, self._xla != "none"
        one_ranks = list(hardware.cores[: max(len(hardware.cores) // hardware.count, 1)])
        cores = one_ranks or sorted(os.sched_getaffinity(0))
        survey, timed = cache.surveyed(
            self._recipe, self._data, self._precision, fuse, cores, not hardware.gpu
        )
        rates = hardware.gpu.rates(self._precision) if hardware.gpu else timed
        assert rates is not None
        return survey, rates

    def _remedies(self, problem: Problem, report: Report) -> list[str]:
        """The smallest change of each kind with which a plan fits."""
        free = replace(problem, pins=Parallel(xla=problem.pins.xla))
        flag = "--gpus" if self.hardware.gpu else "--cpus"

        def fitting(problem: Problem, hardware: Hardware = self.hardware) -> Estimate | None:
            best = ranked_within(problem, hardware.gpu_memory)[0]
            return best if best.fits else None

        besides = ", besides what CUDA and NCCL take" if self.hardware.gpu else ""
        found = [f"{size(1.01 * report.needed_bytes + MIB)} of memory on each device{besides}"]
        if problem.pins != free.pins and (unpinned := fitting(free)):
            return [*found, f"nothing pinned: the planner then chooses {unpinned.choice.layout}"]
        unpin = ", with nothing pinned" * (problem.pins != free.pins)
        counts = sorted({problem.devices + more for more in (1, 2)} | {2**power for power in range(7)})
        least = 8 * problem.profile.parameters
        counts = [n for n in counts if n > problem.devices and n * report.memory_limit > least]
        if count := next((n for n in counts if fitting(replace(free, devices=n))), None):
            found.append(f"{count - problem.devices} more of these devices: {flag} {count}{unpin}")
        lengths = [max(problem.longest) * share // 8 for share in range(7, 0, -1)]
        for length in [n for n in lengths if n > 1 and self._task.shorter(n)]:
            if fitting(_shortened(problem, length)):
                found.append(f"shorter examples: --set {self._task.shorter(length)}")
                break
        # A base's weights fit only a model of the base's shape.
        for override in [] if self._recipe.train.init_from else self._task.economies():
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
            if suits and fitting(replace(free, devices=machine.count, cores=None, rates=rates), machine):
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
