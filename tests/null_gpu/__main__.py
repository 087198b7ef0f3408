"""Runs a command on null GPUs: `python tests/null_gpu [OPTIONS] COMMAND...`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from null_gpu import KINDS, Machine, totals


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", default=8, show_default=True)
@click.option("--kind", type=click.Choice(list(KINDS)), default="A100", show_default=True)
@click.option("--mib", type=int, help="Each GPU's memory, if not that of its kind.")
@click.option("--supply", "supplies", multiple=True, help="A module for every Python process to import.")
@click.argument("command", nargs=-1, required=True)
def main(gpus: int, kind: str, mib: int | None, supplies: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Runs COMMAND on null GPUs, then prints what each process asked of its GPU as a line of JSON."""
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder), gpus, kind, mib, supplies=supplies)
        status = subprocess.call(command, env=machine.environment())
        for process in machine.processes():
            if process.counts["kernels"]:
                print(json.dumps({"rank": process.rank, **totals(process.counts)}))
    sys.exit(status)


main()
