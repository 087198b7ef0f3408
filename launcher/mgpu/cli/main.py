"""The command line. Each command imports its work only when it runs, so that `--help` is instant."""

import functools
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mgpu.cli.doctor import doctor
from mgpu.errors import InputError, MgpuError
from mgpu.frontends.python import names_python


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mgpu")
def mgpu() -> None:
    """Train one model on many devices, with the mathematics of one."""


Command = Callable[..., None]
_COUNT = click.IntRange(1, 4096)


def _all(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


_recipe_options = _all(
    click.option("--gpus", type=_COUNT, metavar="N", help="Use N GPUs. The default is all that are visible."),
    click.option("--cpus", type=_COUNT, metavar="N", help="Use N CPU ranks, which share the cores."),
    click.option("--memory", metavar="SIZE", help="A hard cap for each device, such as 11GiB."),
    click.option("--layout", metavar="L", help="Pin any of data=,stages=,vocab=,microbatches=."),
    click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a recipe key."),
    click.argument("recipe"),
    click.argument("words", nargs=-1, metavar="[-- SCRIPT ARGUMENTS]"),
)
_host_options = _all(
    click.option("--hosts", "-H", metavar="A:8,B:8", help="Use these hosts, each with that many ranks."),
    click.option("--hostfile", "-hostfile", type=Path, metavar="FILE", help="Use the hosts that FILE lists."),
)
_launch_options = _all(
    _recipe_options,
    click.option("--steps", type=click.IntRange(1), metavar="N", help="Stop at step N, with a checkpoint."),
    click.option(
        "--out", type=Path, metavar="RUN", help="The run folder; by default runs/<recipe>. Resumes it."
    ),
    click.option(
        "--transport",
        type=click.Choice(["auto", "mpi", "nccl", "horovod"]),
        default="auto",
        help="By default nccl on GPUs, else mpi.",
    ),
    click.option(
        "--min-devices", type=_COUNT, metavar="N", help="Leave out lost GPUs and hosts while N remain."
    ),
    click.option(
        "--resume", is_flag=True, help="Let a script go on from its last checkpoint, as recipes do."
    ),
)


class _TakesScript(click.Command):
    """As after horovodrun, all that follows `python SCRIPT.py` or `-m MODULE` is the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [x for x in self.params if isinstance(x, click.Option) and not x.is_flag]
        with_values, index = {name for option in options for name in option.opts}, 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("--", "-m"):
            index += 2 if args[index] in with_values else 1
        own, rest = args[:index], args[index:]
        if rest[:1] == ["-m"]:
            rest = ["python", *rest]
        if rest[1:] and names_python(rest[0]):
            target = next((i for i, word in enumerate(rest) if i and not word.startswith("-")), len(rest))
            if rest[target + 1 : target + 2] == ["--"]:
                del rest[target + 1]
            rest = ["--", *rest]
        return super().parse_args(ctx, [*own, *rest])


@mgpu.command(cls=_TakesScript)
@_launch_options
@_host_options
@click.option("-np", "--num-proc", "processes", type=_COUNT, metavar="N", help="N ranks, as in horovodrun.")
@click.option("--profile", is_flag=True, help="Record the first steps in RUN/trace.json, for Perfetto.")
@click.option("--dry-run", is_flag=True, help="Check everything and print the plan, without training.")
def launch(
    steps: int | None, out: Path | None, transport: str, dry_run: bool, words: tuple[str, ...], **options: Any
) -> None:
    """Train RECIPE: a YAML file, the name of a shipped recipe, a Keras or Horovod script, or -m MODULE."""
    from mgpu.cluster import tasks

    tasks.join(options["hosts"])

    from mgpu.cli import script
    from mgpu.cli.launch import launch
    from mgpu.cli.options import Options
    from mgpu.cli.streams import output_may_close

    given = Options(**options)
    with output_may_close():
        if program := script.program(given.recipe, words):
            script.launch(given, program, steps, out, transport, dry_run)
        else:
            launch(given, steps, out, transport, dry_run)


@mgpu.command(cls=_TakesScript)
@_launch_options
@click.option(
    "--nodes", type=_COUNT, default=1, metavar="N", help="Share the GPUs or CPU ranks among N nodes."
)
@click.option(
    "--time", metavar="T", help="The time limit, as sbatch takes it. Near it a run saves and requeues."
)
@click.option("--partition", metavar="P")
@click.option("--account", metavar="A")
@click.option(
    "--sbatch", multiple=True, metavar="OPTION", help="Another option of sbatch, such as --mem=64G."
)
@click.option(
    "--setup", multiple=True, metavar="LINE", help="A shell line to run first, such as a module load."
)
@click.option("--dry-run", is_flag=True, help="Print the job script, without submitting it.")
def submit(dry_run: bool, **options: Any) -> None:
    """Write a Slurm job script that launches RECIPE, and submit it."""
    from mgpu.cli.submit import Submission

    Submission(**options).submit(dry_run)


@mgpu.command(cls=_TakesScript)
@_recipe_options
@_host_options
@click.option(
    "--instance", metavar="NAME", help="Plan for a machine such as p4d.24xlarge, or one in a YAML file."
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(instance: str | None, as_json: bool, words: tuple[str, ...], **options: Any) -> None:
    """Show whether and how RECIPE or a Keras script fits, and how fast it will run."""
    from mgpu.cli import script
    from mgpu.cli.options import Options
    from mgpu.cli.plan import plan
    from mgpu.cluster import tasks

    tasks.join(options["hosts"])
    given = Options(**options)
    if program := script.program(given.recipe, words):
        script.show_plan(given, program, instance, as_json)
    else:
        plan(given, instance, as_json)


def _run_options(command: Command) -> Command:
    trust = click.option("--trust", is_flag=True, help="Import the run's own model code, if it names any.")
    return trust(click.argument("run", type=Path)(command))


@mgpu.command(context_settings={"allow_interspersed_args": False})
@_run_options
@click.argument("words", nargs=-1, metavar="[FILES]... [MODEL OPTIONS]")
def evaluate(run: Path, trust: bool, words: tuple[str, ...]) -> None:
    """Score RUN on its validation data, or on FILES. `mgpu evaluate RUN --help` lists its options."""
    from mgpu.cli.trained import Saved, evaluate

    evaluate(Saved.open(run, trust), words)


@mgpu.command(context_settings={"allow_interspersed_args": False})
@_run_options
@click.argument("words", nargs=-1, metavar="[FILES]... [MODEL OPTIONS]")
def generate(run: Path, trust: bool, words: tuple[str, ...]) -> None:
    """Translate, transcribe, chat or compose with RUN. `mgpu generate RUN --help` says how."""
    from mgpu.cli.trained import Saved, generate

    generate(Saved.open(run, trust), words)


@mgpu.command()
@_run_options
@click.option("--out", type=Path, metavar="FOLDER", help="By default RUN/export/step-N.")
def export(run: Path, trust: bool, out: Path | None) -> None:
    """Write RUN's model as a SavedModel, which TensorFlow loads without mgpu."""
    from mgpu.cli.trained import Saved, export

    export(Saved.open(run, trust), out)


@mgpu.command()
@click.argument("run", type=Path)
@click.option("--out", type=Path, metavar="FILE", help="By default RUN/report.html.")
def report(run: Path, out: Path | None) -> None:
    """Write one HTML page on RUN: its curves, memory and time, and what to try next."""
    from mgpu.cli.report import report

    report(run, out)


@mgpu.command()
@click.argument("source", default="nematus_wmt17")
@click.option(
    "--out", type=Path, default="recipe.yaml", show_default=True, metavar="FILE", help="- prints it."
)
def init(source: str, out: Path) -> None:
    """Write a commented recipe from SOURCE: a shipped recipe, or a Nematus train.sh or config JSON."""
    from mgpu.cli.init import init

    init(source, out)


mgpu.add_command(doctor)


def main() -> None:
    try:
        sys.exit(mgpu(prog_name="mgpu", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except (MgpuError, OSError) as error:
        from mgpu.files import full_disk

        cause = (full_disk(error) or error) if isinstance(error, OSError) else error
        click.echo(f"mgpu: {cause}", err=True)
        sys.exit(getattr(cause, "exit_status", InputError.exit_status))
