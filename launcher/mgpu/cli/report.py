"""`mgpu report`: writes a run's page, over nothing but an earlier report."""

import os
from pathlib import Path

import click

from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.report.page import render
from mgpu.report.record import Record


def report(run: Path, out: Path | None) -> None:
    if out and out.suffix not in (".html", ".htm"):
        raise InputError(f"--out would overwrite {out}. Name a file that ends in .html.")
    out, page = out or run / "report.html", render(Record.read(run)).encode()
    if os.path.lexists(out) and not _starts_with(out, page.partition(b"<title>")[0]):
        raise InputError(f"{out} exists, and is not a report of mgpu's. Name another file with --out.")
    write_whole(out, page)
    click.echo(out)


def _starts_with(path: Path, head: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(head)) == head
