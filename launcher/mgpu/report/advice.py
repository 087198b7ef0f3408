"""The one change that is most likely to help a run."""

from collections.abc import Iterator

from mgpu.plan.report import Report
from mgpu.report.record import Record

_WORTH_MENDING = 0.15
"""If no cause takes this share of the time, more devices help most."""
_FOR_RECIPES = {
    "batch": "train.batch_size",
    "overfitting": "Lower train.patience",
    "input": "Put MGPU_CACHE on a faster disk: devices wait for data",
    "timeline": "Launch the run again for a few steps",
}
_FOR_SCRIPTS = {
    "batch": "the batch size",
    "overfitting": "Stop earlier",
    "input": "Prefetch the data, lighten the callbacks or raise the batch size: devices wait for the script",
    "timeline": "Launch the script with --profile",
}


def _candidates(record: Record) -> Iterator[tuple[float, str]]:
    """Gives each piece of advice with the share of the time that it is about."""
    plan = record.plan if isinstance(record.plan, Report) else None
    idle, moving, reading = (record.share(kind) for kind in ("idle", "communication", "input"))
    words = _FOR_SCRIPTS if record.is_script else _FOR_RECIPES
    larger = f"Raise {words['batch']} in a new run, if the model trains as well with it."
    if len(record.validation):
        best, last = record.validation[record.validation[:, 1].argmin(), 0], record.training[-1, 0]
        if (record.validation[:, 0] > best).sum() > 2:
            fact = f"the validation loss was best at step {best:,.0f} of {last:,.0f}"
            yield 1 - best / last, f"{words['overfitting']}, or add data: {fact}."
    if plan and plan.layout.stages > 1:
        pin = f"--layout microbatches={2 * plan.layout.microbatches}"
        yield idle, f"Try {pin}: the stages wait for each other {idle:.0%} of the time."
    else:
        yield idle, f"{larger} Devices wait for the slowest share of the batch {idle:.0%} of the time."
    yield moving, f"{larger} Transfers take {moving:.0%} of the time, and most do not grow with the batch."
    yield reading, f"{words['input']} {reading:.0%} of the time."
    if plan and (redone := plan.recomputed):
        share = len(redone) / len(plan.recompute) * record.share("compute") / 4
        yield share, f"Use more memory or devices: to fit, the plan computes {', '.join(redone)} twice."
    if plan and plan.shard == "weights":
        yield moving, f"Use more memory: transfers take {moving:.0%} of the time, with sharded weights."
    if record.timeline is None:
        yield 1, f"{words['timeline']}. It has not recorded where its time goes."
    yield _WORTH_MENDING, f"Add devices: these compute {record.share('compute'):.0%} of the time."


def advice(record: Record) -> str:
    return max(_candidates(record))[1]
