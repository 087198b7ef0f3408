"""From a workload and devices to a plan, and to other plans when that one fails."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from mgpu.files import write_whole
from mgpu.plan import cache
from mgpu.plan.communicators import most_communicators, ranked_within
from mgpu.plan.hardware import Hardware, instances, of_instance
from mgpu.plan.layouts import AXES
from mgpu.plan.problem import Problem, Storage
from mgpu.plan.report import Report, describe
from mgpu.plan.search import Estimate
from mgpu.recipe.settings import Parallel
from mgpu.units import MIB, size


class Workload(Protocol):
    """A model with its batches, as a front end describes it."""

    batch_key: str
    """The user's name for the batch size."""
    modules: list[Path]
    """The user's own files that the model loads, once `problem` has been asked for."""

    def problem(self, hardware: Hardware) -> Problem: ...

    def economies(self, problem: Problem, hardware: Hardware, fits: Callable[[Problem], object]) -> list[str]:
        """Changes to the model or its data with which a plan `fits`."""


def _on_more_devices(problem: Problem, count: int) -> Problem:
    """They are taken to share the same hosts' memory."""
    return replace(problem, devices=count, host_memory=problem.host_memory * problem.devices / count)


def _chosen(estimate: Estimate) -> str:
    changed = set(estimate.choice.storage._asdict().items()) - set(Storage()._asdict().items())
    return ", ".join([str(estimate.choice.layout), *(f"{key}={value}" for key, value in sorted(changed))])


class Planner:
    """Plans one workload on one set of devices."""

    def __init__(self, workload: Workload, hardware: Hardware, placed_freely: bool = False) -> None:
        """`placed_freely` drops the pins on the placement."""
        self._workload, self.hardware, self._placed_freely = workload, hardware, placed_freely

    @functools.cached_property
    def problem(self) -> Problem:
        problem = self._workload.problem(self.hardware)
        if self._placed_freely:
            return replace(problem, pins=problem.pins.model_copy(update=dict.fromkeys(AXES)))
        return problem

    def plan(self) -> Report:
        problem = self.problem
        path = cache.plan_path(problem, self.hardware)
        if not (report := cache.read(path, Report)):
            report = self._describe(self._ranked(problem))
            write_whole(path, report.model_dump_json())
        if not report.fits:  # Remedies depend on more than the problem, so they are not cached.
            report.remedies = self._remedies(problem, report)
        report.modules = self._workload.modules
        return report

    def on(self, hardware: Hardware) -> "Planner":
        """Pins on the placement were not meant for another number of devices."""
        return Planner(self._workload, hardware, self._placed_freely or hardware.count != self.hardware.count)

    def tighter(self, failed: Report) -> Report | None:
        """A plan that needs clearly less than one which ran out. Pins give way only if they must."""
        stage = max(failed.stage_memory, key=lambda stage: stage.needed)
        target = stage.state + (stage.needed - stage.state) // 2
        problem, gpu = replace(self.problem, memory=target), self.hardware.gpu_memory
        capped = replace(gpu, cap=target) if gpu else None
        pins = problem.pins
        placement = Parallel(**pins.model_dump(include={*AXES, "shard", "offload"}))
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
        report = describe(estimates, self._ranked, self._workload.batch_key)
        if self.hardware.gpu and self.hardware.gpu.note:
            report.notes.append(self.hardware.gpu.note)
        return report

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
            return [*found, f"nothing pinned: the planner then chooses {_chosen(unpinned)}"]
        unpin = ", with nothing pinned" if problem.pins != free.pins else ""
        counts = sorted({problem.devices + more for more in (1, 2)} | {2**power for power in range(7)})
        least = sum(x.elements * (x.itemsize + 4 * x.trained) for x in problem.profile.buckets)
        counts = [n for n in counts if n > problem.devices and n * report.memory_limit > least]
        if count := next((n for n in counts if fitting(_on_more_devices(free, n))), None):
            found.append(f"{count - problem.devices} more of these devices: {flag} {count}{unpin}")
        found += self._workload.economies(problem, self.hardware, fitting)
        usable = {name: of_instance(instance) for name, instance in instances().items() if not instance.note}
        for name, machine in sorted(usable.items(), key=lambda item: item[1].count * item[1].memory):
            assert machine.gpu is not None
            rates = machine.gpu.rates(problem.precision)
            suits = machine.bfloat16 or problem.precision != "bfloat16"
            there = replace(
                free, devices=machine.count, cores=None, rates=rates, host_memory=machine.offloadable
            )
            if suits and fitting(there, machine):
                found.append(
                    f"the instance {name}, with {machine.count} {machine.gpu.gpu} (extrapolated){unpin}"
                )
                break
        return found
