"""Where commands print. Users' text is never read as markup."""

from pathlib import Path

from rich.console import Console

from mgpu.cli.fine_tuning import prepare_for
from mgpu.data.prepared import Prepared
from mgpu.recipe.load import Recipe

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str | None = None) -> None:
    messages.print(text, style=style, soft_wrap=True)


def prepared(recipe: Recipe, run: Path | None = None) -> Prepared:
    with messages.status("Reading the data"):
        data, lines = prepare_for(recipe, run)
    for line in lines:
        say(line)
    return data


def say_data(recipe: Recipe, data: Prepared) -> None:
    if not recipe.data.train:
        say("The data is a built-in sample. Set data.train to train on your own.", "yellow")
    say(f"Data: {'; '.join(data.notes)}")
