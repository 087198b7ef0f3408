"""What the planner needs to know of a recipe."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from mgpu.data.order import longest
from mgpu.data.prepared import Prepared, prepare
from mgpu.engine.layout import SLOTS
from mgpu.engine.padding import sampled_batches
from mgpu.errors import InputError
from mgpu.plan import cache
from mgpu.plan.hardware import Hardware
from mgpu.plan.problem import Problem, Sampled
from mgpu.recipe.load import Recipe, overridden
from mgpu.recipe.settings import Precision

_SAMPLED_BATCHES = 20


class RecipeWorkload:
    """A recipe with its prepared data, as a `mgpu.plan.planner.Workload`."""

    batch_key = "train.batch_size"

    def __init__(self, recipe: Recipe, data: Prepared) -> None:
        self._recipe, self._data, self._task = recipe, data, recipe.task()
        self.modules: list[Path] = []

    def precision(self, hardware: Hardware) -> Precision:
        chosen = self._recipe.train.precision
        return hardware.fastest_precision(self._task.sound_in_float16()) if chosen == "auto" else chosen

    def problem(self, hardware: Hardware) -> Problem:
        recipe, precision = self._recipe, self.precision(hardware)
        xla = recipe.parallel.xla or ("blocks" if hardware.gpu else "kernels")
        cores = list(hardware.cores[: hardware.cores_a_rank]) or sorted(os.sched_getaffinity(0))
        survey, timed = cache.surveyed(recipe, self._data, precision, xla != "none", cores, not hardware.gpu)
        self.modules = survey.own_modules()
        training = self._task.examples(self._data.folder, "train")
        assert training is not None
        sampled = sampled_batches(training, recipe.train.batch_size, _SAMPLED_BATCHES)
        batches = (training.lengths[indices] for indices in sampled)
        return hardware.problem(
            timed,
            profile=survey.profile,
            precision=precision,
            xla=xla,
            slots=len(SLOTS[recipe.train.optimizer]),
            batch_size=recipe.train.batch_size,
            longest=longest(training),
            batches=tuple(
                Sampled(len(b), tuple(b.max(axis=0).tolist()), int(b[:, -1].sum())) for b in batches
            ),
            pins=recipe.parallel,
        )

    def economies(self, problem: Problem, hardware: Hardware, fits: Callable[[Problem], object]) -> list[str]:
        found = []
        lengths = [max(problem.longest) * share // 8 for share in range(7, 0, -1)]
        for length in [n for n in lengths if n > 1 and self._task.shorter(n)]:
            if fits(_shortened(problem, length)):
                found.append(f"shorter examples: --set {self._task.shorter(length)}")
                break
        # A base's weights fit only a model of the base's shape.
        for override in [] if self._recipe.train.init_from else self._task.economies():
            try:
                recipe = overridden(self._recipe.sections(), [override])
                if fits(RecipeWorkload(recipe, prepare(recipe.task())).problem(hardware)):
                    found.append(f"a smaller model: --set {override}")
            except InputError:  # The override does not suit this recipe's other keys.
                continue
        return found


def _shortened(problem: Problem, length: int) -> Problem:
    def cut(lengths: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.minimum(lengths, length).tolist())

    batches = tuple(replace(batch, lengths=cut(batch.lengths)) for batch in problem.batches)
    return replace(problem, longest=cut(problem.longest), batches=batches)
