"""`mgpu plan`, and how a plan is shown."""

from dataclasses import asdict, replace

from rich.table import Table
from rich.text import Text

from mgpu.cli.console import messages, prepared, results, say, say_data
from mgpu.cli.options import Options
from mgpu.cluster.devices import visible_gpus
from mgpu.errors import InputError
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan.copies import AnyPlan, Copies
from mgpu.plan.hardware import Hardware, find_instance, nearest_instance, of_instance
from mgpu.plan.memory import StageMemory
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report
from mgpu.units import size

_BAR_WIDTH = 24
_MOST_NAMED = 8
_PARTS = {
    "weights": ("W", "blue"),
    "gradients": ("G", "cyan"),
    "optimizer": ("O", "magenta"),
    "activations": ("A", "green"),
    "buffers": ("B", "yellow"),
}


def hardware_for(options: Options, instance: str | None) -> tuple[Hardware, str]:
    if instance and (options.cpus or options.named_hosts()):
        raise InputError("--instance names the devices, so leave out --cpus, --hosts and --hostfile.")
    absent = options.gpus and not options.elsewhere and options.gpus > len(visible_gpus())
    if not instance and not absent:
        return options.devices()[1:]
    if not instance and not options.memory:
        raise InputError(
            f"There are not {options.gpus} GPUs here. To plan for them, add --memory SIZE or use --instance."
        )
    machine = find_instance(instance) if instance else nearest_instance("A100", 8.0)
    hardware = of_instance(machine)
    hardware = replace(hardware, count=options.gpus or hardware.count)
    if options.cap:  # It is all the allocator's, and may be more than these GPUs have.
        hardware = replace(hardware, memory=options.cap, gpu_memory=None)
    words = (
        f"{instance}, {hardware.count} x {machine.gpu}"
        if instance
        else f"{hardware.count} GPUs, taken to be {machine.gpu}"
    )
    if hardware.count > machine.gpus:
        words += " (priced as if on one host, without a network)"
    return hardware, words


def make(planner: Planner) -> Report:
    with messages.status("Planning"):
        return planner.plan()


def plan(options: Options, instance: str | None, as_json: bool) -> None:
    recipe = options.load()
    hardware, words = hardware_for(options, instance)
    data = prepared(recipe)
    report = make(Planner(RecipeWorkload(recipe, data), hardware))
    say_data(recipe, data)
    present(report, words, as_json)


def present(report: AnyPlan, words: str, as_json: bool) -> None:
    """Prints a plan for the devices that the `words` describe, and refuses one that does not fit."""
    if as_json:
        print(report.model_dump_json(indent=1))
    elif report.fits:
        show(report, words)
    require_fit(report)


def require_fit(report: AnyPlan) -> None:
    if not report.fits:
        raise InputError(report.refusal())


def summary(report: Report) -> str:
    recomputed = report.recomputed
    if len(recomputed) > _MOST_NAMED:
        recomputed = [f"{len(recomputed)} blocks"]
    if "attention" in report.recompute.values():
        recomputed.append("attention's scores")
    return ", ".join(
        [
            f"{report.layout} along time" if report.along_time else str(report.layout),
            report.precision,
            *report.savings,
            *([f"loss in chunks of {report.loss_chunk}"] if report.loss_chunk else []),
            *([f"recomputing {', '.join(recomputed)}"] if recomputed else []),
        ]
    )


def say_gain(report: Report) -> None:
    """Tells a launch what its devices are expected to gain, before they are paid for."""
    if report.layout.ranks > 1:
        source = ", extrapolated from published peaks" if report.extrapolated else ""
        say(f"Predicted: {report.gain:.1f}x one device{source}")
    if report.notes:
        say(" ".join(report.notes), "yellow")


def _bar(memory: StageMemory, limit: int) -> Text:
    bar, total = Text(), 0
    for part, count in asdict(memory).items():
        total += count
        letter, colour = _PARTS[part]
        bar.append(letter * (max(round(_BAR_WIDTH * total / limit) - len(bar), 1)), colour)
    return bar.append("." * (_BAR_WIDTH - len(bar)), "dim")


def _table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def show(report: AnyPlan, words: str) -> None:
    results.print(
        f"{report.parameters:,} parameters on {words}, {size(report.memory_limit)} each", soft_wrap=True
    )
    if isinstance(report, Copies):
        results.print(f"Plan: it trains {report.description}", style="bold", soft_wrap=True)
        results.print(f"Memory: roughly {size(max(report.peak_bytes))} a device. Its time is not predicted.")
        return
    layout = report.layout
    results.print(f"Plan: {summary(report)}", style="bold", soft_wrap=True)
    gain = f", {report.gain:.1f}x one device" if layout.ranks > 1 else ""
    source = " (time and memory are extrapolated, not measured)" if report.extrapolated else ""
    results.print(f"Step: {report.step_seconds:.3g} s{gain}{source}\n", soft_wrap=True)

    for stage, memory in enumerate(report.stage_memory):
        ranks, blocks = (
            layout.holders((stage,), None),
            [n for n, own in report.stage_of.items() if own == stage],
        )
        listed = (
            ", ".join(map(str, ranks)) if ranks[-1] - ranks[0] >= len(ranks) else f"{ranks[0]}-{ranks[-1]}"
        )
        title = f"Device {ranks[0]}" if layout.data == 1 else f"Devices {listed}"
        shards = f"; each has 1/{layout.vocab} of every table" if layout.vocab > 1 else ""
        results.print(Text.assemble((title, "bold"), f": {', '.join(blocks)}{shards}"))
        results.print(Text.assemble("  ", _bar(memory, report.memory_limit), f" {size(memory.peak)}"))
        parts = [Text(f"{part} {size(count)}", _PARTS[part][1]) for part, count in asdict(memory).items()]
        results.print(Text.assemble("  ", Text(", ").join(parts)), soft_wrap=True)

    largest, others = _table("Largest, before any split", "", ""), _table("Runners-up", "")
    for tensor in report.largest:
        largest.add_row(tensor.name, size(tensor.bytes), tensor.description)
    for other in report.runners_up:
        others.add_row(str(other.layout), other.reason)
    for section in (largest if largest.rows else "", others if others.rows else "", " ".join(report.notes)):
        if section:
            results.print()
            results.print(section)
