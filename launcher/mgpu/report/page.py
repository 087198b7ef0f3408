"""The page itself. It has no script, and loads nothing."""

import itertools
from collections.abc import Iterator
from html import escape
from typing import get_args

import numpy as np

from mgpu.comm.clock import Kind
from mgpu.plan.report import Report
from mgpu.report.advice import advice
from mgpu.report.charts import Bar, bars, legend, lines, summed
from mgpu.report.record import Record
from mgpu.run.traces import Span, Trace
from mgpu.units import size

_KINDS: tuple[Kind, ...] = get_args(Kind)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 860px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
text { font-size: 12px; fill: currentColor }
td, th { text-align: left; vertical-align: top; padding: .2rem 1.5rem .2rem 0 }
th { white-space: nowrap }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
polyline.validation { stroke-width: 3 }
rect { fill: var(--c); stroke: Canvas; stroke-width: .4 }
.grid { stroke: #8884 }
.legend { margin: 0 0 .3rem; font-size: .85rem }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .35em; background: var(--c) }
.legend span { margin-right: 1.2em }
.training, .compute, .measured { --c: #3b78c4 }
.validation, .communication { --c: #e08a1e }
.input { --c: #b5499b }
.idle, .predicted { --c: #a9adb3 }
#advice { border-left: 4px solid #3b78c4; padding-left: .8rem }
"""


def _curves(record: Record) -> Iterator[str]:
    if len(with_loss := record.training[~np.isnan(record.training[:, 1])]):
        sums, counts = summed(with_loss)
        series = {
            "training": (sums[:, 0] / counts, sums[:, 1] / counts),
            "validation": tuple(record.validation.T),
        }
        heading = "Loss" if record.is_script else "Loss per token"
        yield f"<h2>{heading}</h2>" + legend(*series) + lines("Loss", series)
    sums, counts = summed(record.steady)
    speed = {"training": (sums[:, 0] / counts, sums[:, 2] / np.maximum(sums[:, 3], 1e-9))}
    yield f"<h2>{record.unit.capitalize()} a second</h2>" + lines("Throughput", speed, floor=0)


def _memory(record: Record) -> str:
    rows = []
    for rank, both in enumerate(zip(record.plan.peak_bytes, record.peaks, strict=False)):
        for label, kind, count in zip((f"rank {rank}", ""), ("predicted", "measured"), both, strict=True):
            rows.append((label, [Bar(0, count, kind, kind)], size(count)))
    heading = f"<h2>Peak memory, of {size(record.plan.memory_limit)} a device</h2>"
    full = max([*record.plan.peak_bytes, *record.peaks, 1])
    return heading + legend("predicted", "measured") + bars("Memory", rows, full)


def _time(timeline: Trace) -> str:
    rows = []
    for rank, seconds in enumerate(timeline.seconds):
        shares = [seconds.get(kind, 0) / (sum(seconds.values()) or 1) for kind in _KINDS]
        parts = zip(itertools.accumulate(shares, initial=0.0), shares, _KINDS, strict=False)
        own = [Bar(start, share, kind, f"{kind} {share:.1%}") for start, share, kind in parts]
        rows.append((f"rank {rank}", own, f"{shares[0]:.0%} compute"))
    return "<h2>Where the time goes</h2>" + legend(*_KINDS) + bars("Time", rows, 1)


def _placement(plan: Report) -> str:
    rows = ["<tr><th>Ranks<th>Blocks"]
    recomputed = plan.recomputed
    for stage, blocks in itertools.groupby(plan.stage_of, plan.stage_of.__getitem__):
        ranks = [str(rank) for rank, _ in enumerate(plan.peak_bytes) if plan.layout.place(rank)[0] == stage]
        names = [f"{name} (recomputed)" if name in recomputed else name for name in blocks]
        rows.append(f"<tr><td>{', '.join(ranks)}<td>{escape(', '.join(names))}")
    shards = f"<p>Each rank holds 1/{plan.layout.vocab} of its tables.</p>" if plan.layout.vocab > 1 else ""
    return f"<h2>Placement</h2><table>{''.join(rows)}</table>{shards}"


def _one_step(timeline: Trace) -> str:
    spans = [event for event in timeline.traceEvents if isinstance(event, Span)]
    end, rows = max((span.ts + span.dur for span in spans), default=0), []
    for rank, own in itertools.groupby(spans, lambda span: span.pid):
        drawn = [Bar(span.ts, span.dur, span.cat, f"{span.name}, {span.dur / 1e3:.2f} ms") for span in own]
        rows.append((f"rank {rank}", drawn, ""))
    heading = f"<h2>Step {timeline.step:,}, which took {end / 1e3:,.1f} ms</h2>"
    return heading + legend(*_KINDS) + bars("One step", rows, end) + "<p>Point at a bar for its name.</p>"


def _summary(record: Record) -> str:
    plan, (step, loss, _, _), (_, _, count, seconds) = record.plan, record.training[-1], record.steady.sum(0)
    if isinstance(plan, Report):
        way, predicted = (
            ", ".join([plan.precision, str(plan.layout), *plan.savings]),
            f"; the plan said {plan.step_seconds:.3g} s",
        )
    else:
        way, predicted = f"trained {escape(plan.description)}", ""
    return (
        f"<p>{plan.parameters:,} parameters, {way}.<br>"
        f"Loss {loss:.4f} at step {step:,.0f}. {count / (seconds or 1):,.0f} {record.unit} a second. "
        f"A step takes {seconds / len(record.steady):.3g} s{predicted}.</p>"
    )


def render(record: Record) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width">',
        f"<title>{escape(record.name)}</title><style>{_STYLE}</style><h1>{escape(record.name)}</h1>",
        _summary(record),
        *_curves(record),
        _memory(record),
        _time(record.timeline) if record.timeline else "",
        _placement(record.plan) if isinstance(record.plan, Report) else "",
        _one_step(record.timeline) if record.timeline else "",
        f'<h2>What to try next</h2><p id="advice">{escape(advice(record))}</p></html>',
    ]
    return "\n".join(parts) + "\n"
