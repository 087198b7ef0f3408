"""Whether a recipe may go on in a run folder, from where, and what the user should know about that."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from mgpu.data.prepared import Prepared, prepare, splits
from mgpu.errors import InputError
from mgpu.files import digest
from mgpu.recipe.changes import Changes, changes, described, forbidden, spelled
from mgpu.recipe.load import Recipe, Sections, check
from mgpu.recipe.overrides import Resolved
from mgpu.run.checkpoints import Progress
from mgpu.run.folder import Marker, RunFolder


@dataclass(frozen=True)
class Start:
    """The state that a launch starts from, and what to tell the user about it."""

    recipe: Recipe
    """It has the run's precision in place of `auto`."""
    marker: Marker
    progress: Progress | None
    notes: list[str]


def start(run: RunFolder, resolved: Resolved, data: Prepared) -> Start:
    """Reads the run, and changes nothing."""
    recipe, earlier, progress = resolved.recipe, run.earlier(), run.checkpoints.latest()
    signature = _signature(recipe)
    scale = _scale(recipe, data, signature)
    marker = Marker(data=data.digest, training=data.training, overrides=resolved.overrides, scale=scale)
    changed = changes(earlier.sections, recipe) if earlier else {}
    notes = [f"Validation by {recipe.train.criterion}: {signature}"] if signature else []
    if progress and earlier:
        _require_same_training(run, earlier.sections, recipe, data, changed)
        if recipe.train.precision == "auto":
            recipe = replace(recipe, train=recipe.train.model_copy(update={"precision": progress.precision}))
        changed.pop("train.precision", None)
        if recipe.train.precision != progress.precision:
            changed["train.precision"] = progress.precision, recipe.train.precision
        marker.earlier_scale = run.marker.earlier_scale
        if not run.marker.scale and run.marker.data == data.digest and not _new_script(recipe, changed):
            # Such a run scored BLEU without a tokeniser.
            marker.earlier_scale = _scale(recipe, data, re.sub(r"\btok:[^|]*", "tok:none", signature))
        best = progress.best_step
        if progress.rescale(recipe.train.criterion, scale, marker.earlier_scale) and best:
            notes.append(
                f"Validation has changed ({_validation(recipe)}), so its best score and the patience start "
                f"again. The former best, step {best}, is kept."
            )
    if changed:
        notes.insert(0, f"Changed: {described(changed)}")
    if resolved.kept:
        kept = ", ".join(f"{key}={spelled(value)}" for key, value in resolved.kept.items())
        notes.insert(0, f"Kept from an earlier --set: {kept}")
    return Start(recipe, marker, progress, notes)


def _signature(recipe: Recipe) -> str:
    """How the criterion is computed, if it is a metric that has several ways."""
    task, criterion = recipe.task(), recipe.train.criterion
    if criterion not in task.metrics:
        return ""
    with splits(task) as files:
        return task.signatures(files["valid"], task.decoding()).get(criterion, "") if "valid" in files else ""


def _scale(recipe: Recipe, data: Prepared, signature: str) -> str:
    """Files count by their contents, so they may move, and the scoring library may be upgraded."""
    criterion, script = recipe.train.criterion, recipe.train.valid_script
    scorer = digest(script) if script and criterion == "script" else signature.partition("|version:")[0]
    return hashlib.sha256(f"{criterion} {data.digest} {scorer}".encode()).hexdigest()


def _new_script(recipe: Recipe, changed: Changes) -> bool:
    """Whether the script differs, in a run that did not record its scale and so knows it only by name."""
    if recipe.train.criterion != "script" or "train.valid_script" not in changed:
        return False
    old, new = (Path(str(name)) for name in changed["train.valid_script"])
    return not (old.is_file() and digest(old) == digest(new))


def _validation(recipe: Recipe) -> str:
    train, files = recipe.train, recipe.sections()["data"]["valid"]
    if recipe.data.train and not files:
        return "there is no data.valid now"
    measure = train.valid_script if train.criterion == "script" else train.criterion
    return f"it is now by {measure} on {spelled(files) if files else 'the built-in sample'}"


def _require_same_training(
    run: RunFolder, stored: Sections, recipe: Recipe, data: Prepared, changed: Changes
) -> None:
    if refused := forbidden(changed, recipe):
        change = described(refused)
    elif _same_training_data(run.marker, stored, recipe, data):
        return
    else:
        # Without a digest of the training data alone, any of the files may be the one that has changed.
        keys = [key for key in recipe.data.files if key != "valid" or not run.marker.training]
        files = recipe.sections()["data"]
        named = [f"data.{key} ({spelled(files[key])})" for key in keys if files[key]]
        change = f"the contents of {' or '.join(named) or 'data.train, which is now the built-in sample'}"
    raise InputError(
        f"The run in {run.path} cannot resume with a change to {change}. "
        "Undo that, or start a new run with --out."
    )


def _same_training_data(marker: Marker, stored: Sections, recipe: Recipe, data: Prepared) -> bool:
    if marker.data == data.digest:
        return True
    if marker.training:
        return marker.training == data.training
    # An older run has one digest for both splits, so today's training data joins its validation data.
    sections = recipe.sections()
    sections["data"]["valid"] = stored["data"].get("valid")
    try:
        return prepare(check(sections).task()).digest == marker.data
    except InputError:
        return False
