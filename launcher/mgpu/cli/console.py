"""Where commands print. Users' text is never read as markup."""

from rich.console import Console

from mgpu.data.prepared import Prepared, prepare
from mgpu.recipe.load import Recipe

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str | None = None) -> None:
    messages.print(text, style=style, soft_wrap=True)


def prepared(recipe: Recipe) -> Prepared:
    with messages.status("Reading the data"):
        return prepare(recipe.task())


def say_data(recipe: Recipe, data: Prepared) -> None:
    if not recipe.data.train:
        say("The data is a built-in sample. Set data.train to train on your own.", "yellow")
    say(f"Data: {'; '.join(data.notes)}")
