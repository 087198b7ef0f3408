"""Preparing the data of a launch that may start from another run, and saying what it takes from that run."""

from pathlib import Path

from mgpu.data.learnt import inherited_in
from mgpu.data.prepared import Prepared, prepare
from mgpu.errors import InputError
from mgpu.model import Vocabulary
from mgpu.recipe.load import BUNDLED, Recipe
from mgpu.recipe.overrides import flat
from mgpu.run.checkpoints import Checkpoints
from mgpu.run.folder import stored_sections


def prepare_for(recipe: Recipe, run: Path | None) -> tuple[Prepared, list[str]]:
    """The data, and lines for the user about the base. Without `run`, it is only for a plan."""
    task, base = recipe.task(), recipe.train.init_from
    if run and Checkpoints(run / "checkpoints").steps():
        # The run's own copy decides, since the base may be gone, and `init_from` with it.
        return prepare(task, inherited_in(run / "data")), []
    if not base:
        return prepare(task), []
    if not run and not base.exists():
        note = f"There is no run {base} yet, so this plan takes its vocabulary from the data."
        return prepare(task), [note]
    checkpoint = Checkpoints(base / "checkpoints").preferred()
    changes = _changes(recipe, base)
    data = prepare(task, base / "data")
    pairs = zip(task.vocabularies(data.folder), task.vocabularies(base / "data"), strict=True)
    lines = [f"Base: {checkpoint}", *(f"  {_matched(own, theirs)}" for own, theirs in pairs)]
    if changes:
        lines.append(f"  Keys that differ from the base's: {', '.join(changes)}")
    return data, lines


def _matched(own: Vocabulary, base: Vocabulary) -> str:
    kept = len(own.ids.keys() & base.ids.keys())
    line = f"{own.name}: {kept:,} keep the base's weights, {len(own.ids) - kept:,} new start fresh"
    return f"{line}, {len(base.ids) - kept:,} of the base's are dropped" if kept < len(base.ids) else line


def _changes(recipe: Recipe, base: Path) -> list[str]:
    """The keys that differ from the base's. Refuses those that give its weights another meaning."""
    theirs = flat(stored_sections(base))
    own = {key: x for key, x in flat(recipe.sections()).items() if key.startswith(("model.", "data."))}
    fixed = set(recipe.task().fixed_by_base)
    if recipe.model.name in BUNDLED and str(theirs.get("model.name")) in BUNDLED:
        fixed.add("model.name")
    places = {"model.import_from", *(f"data.{key}" for key in recipe.data.files)}
    changed = [key for key in own if key not in places and theirs.get(key, own[key]) != own[key]]
    for key in changed:
        if key in fixed:
            raise InputError(
                f"train.init_from: the weights of {base} hold only for {key}={theirs[key]}, "
                f"but this recipe has {own[key]}. Give it the base's value."
            )
    return [f"{key} ({theirs[key]} to {own[key]})" for key in changed]
