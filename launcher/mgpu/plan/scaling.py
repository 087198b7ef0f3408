"""What several devices gain over one, and what would make them gain more."""

from collections.abc import Callable
from dataclasses import replace

from mgpu.plan.problem import Problem
from mgpu.plan.search import Estimate, ranked
from mgpu.recipe.settings import Parallel

Ranking = Callable[[Problem], list[Estimate]]

_UNLIMITED = 1 << 60
_WELL_USED, _FULLY_USED = 0.6, 0.8
"""A device's examples a second, as a share of those of one device alone."""
_BATCH_FACTORS = (2, 4, 8, 16, 32)


def gain(estimate: Estimate) -> float:
    """The speed-up over one such device with unlimited memory, on the same batches."""
    alone = replace(estimate.choice.problem, devices=1, memory=_UNLIMITED, pins=Parallel())
    return ranked(alone)[0].seconds / estimate.seconds


def _with_larger_batches(problem: Problem, factor: int) -> Problem:
    batches = tuple(replace(b, rows=factor * b.rows, tokens=factor * b.tokens) for b in problem.batches)
    return replace(problem, batch_size=factor * problem.batch_size, batches=batches)


def _larger_batch(best: Estimate, its_gain: float, ranking: Ranking, batch_key: str) -> str | None:
    """Names the smallest batch at which each device does nearly what one does alone at the present batch.

    If there is none, it names the last that is clearly faster than the one before.
    """
    free = replace(best.choice.problem, pins=Parallel())
    note, fastest = None, 1.0
    for factor in _BATCH_FACTORS:
        larger = ranking(_with_larger_batches(free, factor))[0]
        speed = factor * best.seconds / larger.seconds
        if not larger.fits or speed < 1.15 * fastest:
            break
        fastest, enough = speed, speed * its_gain >= _FULLY_USED * free.devices
        note = (
            f"{batch_key}={factor * free.batch_size} would use them {'all' if enough else 'better'}, for "
            f"{speed:.1f}x this plan's examples a second, but it changes the training."
        )
        if enough:
            break
    return note


def advice(best: Estimate, its_gain: float, ranking: Ranking, batch_key: str) -> list[str]:
    """Says so if the devices are poorly used, and what would help."""
    problem = best.choice.problem
    if problem.devices == 1 or its_gain >= _WELL_USED * problem.devices:
        return []
    if problem.cores and problem.cores < problem.devices:  # A rehearsal, whose ranks take turns.
        return []
    each = problem.batch_size / problem.devices
    notes = [f"At {each:.3g} examples a device, latency and fixed costs rule."]
    if larger := _larger_batch(best, its_gain, ranking, batch_key):
        notes.append(larger)
    fewer = ranking(replace(problem, pins=Parallel(), devices=problem.devices // 2))[0]
    if fewer.fits and fewer.seconds < 1.5 * best.seconds:
        notes.append(f"Half the devices would give {best.seconds / fewer.seconds:.0%} of this speed.")
    return notes
