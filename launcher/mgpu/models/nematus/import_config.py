"""Turning the options of a Nematus training into a recipe, with an account of what is lost."""

import dataclasses
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mgpu.errors import InputError
from mgpu.models.nematus.options import DEFAULTS, FILES, FIXED, KEYS, NEGATED, NO_EFFECT
from mgpu.models.nematus.original import RUNNING, Option, read
from mgpu.models.nematus.shell import UNKNOWN
from mgpu.recipe.load import Recipe, Sections, check


def import_config(source: Path) -> tuple[Recipe, list[str]]:
    """The recipe, whose files need not exist yet, and the lines that its user should read."""
    importer = _Importer(source)
    return importer.recipe, [line.replace(UNKNOWN, "") for line in importer.account()]


class _Importer:
    """Each step takes its options out of `left`, so that none can go unmentioned."""

    def __init__(self, source: Path) -> None:
        original = read(source)
        self.left, self.lost = original.options, original.lost
        self.notes: list[str] = []
        self.idle: dict[str, list[str]] = {}
        self.values: dict[str, Any] = {"model.name": "nematus", **DEFAULTS}
        if (kind := self.left.pop("model_type", None)) and kind.values != ["rnn"]:
            raise InputError(
                f"{source} has {str(kind).replace(UNKNOWN, '')!r}. mgpu has Nematus's RNN model, "
                "not its Transformer. Start from `mgpu init nematus_wmt17` instead."
            )
        self._dropout()
        self._settings()
        self.recipe = _checked(self.values)
        self._files(source.absolute().parent, original.folder)
        for name, option in self.left.items():
            self._leave(name, option)

    def account(self) -> list[str]:
        lists = {
            "Not carried over, so the training may differ:": self.lost,
            "Not carried over, with no effect on the training:": [
                f"{', '.join(names)}: {reason}" for reason, names in self.idle.items()
            ],
            "To check:": self.notes,
        }
        lines = []
        for title, items in lists.items():
            if items:
                lines += [title, *(f"  {item}" for item in items)]
        return lines

    def _dropout(self) -> None:
        rates = [self.left.get(f"rnn_dropout_{site}") for site in ("embedding", "hidden")]
        if "rnn_use_dropout" in self.left or not any(rates):
            return
        late = any(rate.spelling.startswith("rnn_") for rate in rates if rate)
        self.values["model.rnn_use_dropout"] = late
        if late:
            self.values |= {"model.rnn_dropout_embedding": 0, "model.rnn_dropout_hidden": 0}
        self.notes.append(
            "model.rnn_use_dropout: rates without --use_dropout do nothing in early versions of Nematus, "
            f"and apply in late ones. Going by the options' names, dropout is {'on' if late else 'off'}"
        )

    def _settings(self) -> None:
        schedule = self.left.get("learning_schedule", Option("", [None])).values[0]
        warms_up = schedule in ("transformer", "warmup-plateau-decay")
        if warms_up:
            del self.left["learning_schedule"]
            self.values |= {"train.schedule": "inverse_sqrt", "train.warmup_steps": 8000}
        for name, key in KEYS.items():
            # Configs hold warmup_steps even where the schedule ignores it.
            if name in self.left and (warms_up or name != "warmup_steps"):
                self._set(key, self.left.pop(name))
        if "valid_script" in self.left:
            # Nematus runs the script, but its patience counts the loss.
            self.values["train.validate_by"] = "loss"
        if schedule == "transformer":
            scale = self.values["model.state_size"] * max(self.values["train.warmup_steps"], 1)
            self.values["train.learning_rate"] = scale**-0.5
        if (sort := self.left.pop("sort_by_length", None)) and not _meaning(sort):
            self.values["data.maxibatch_size"] = 1

    def _set(self, key: str, option: Option) -> None:
        section, name = key.split(".")
        value = option.values[0] if key == "model.source_vocab_size" else _meaning(option)
        if UNKNOWN in str(option):
            self.lost.append(f"{option}: {RUNNING} {key}")
        elif not (name.endswith("vocab_size") and _same(value, -1)):
            try:
                recipe = _checked({"model.name": "nematus", key: value})
                self.values[key] = getattr(getattr(recipe, section), name)
            except InputError as error:
                self.lost.append(f"{option}: {str(error).splitlines()[0].rstrip('.')}")

    def _files(self, beside: Path, folder: Path) -> None:
        given: dict[str, list[Path]] = {}
        for key, names in FILES.items():
            options = [self.left.pop(name) for name in names if name in self.left]
            if not options:
                continue
            # Configs name the files both ways; dictionaries between the two are for further factors.
            files = [value for option in options for value in option.values]
            paths = [folder / str(file) for file in files[:1] + files[1:][-1:]]
            if any(UNKNOWN in str(path) for path in paths):
                self.lost.append(f"{', '.join(map(str, options))}: {RUNNING} {key}")
            elif len(paths) != (2 if key.startswith("data.") else 1) or not all(map(_is_name, files)):
                self.lost.append(f"{', '.join(map(str, options))}: not the files that {key} takes")
            else:
                given[key] = paths
        # Neither a script nor a config records the folder that Nematus was started in.
        relative = [path for paths in given.values() for path in paths if not path.is_absolute()]
        start = max(
            beside, Path.cwd(), key=lambda base: sum(os.path.isfile(base / path) for path in relative)
        )
        if relative:
            self.notes.append(f"Relative paths were taken to start in {start}")
        if "data.train" not in given:
            self.notes.append("data.train is not set, so the data is a built-in sample")
        for key, paths in given.items():
            section, name = key.split(".")
            paths = [start / path for path in paths]
            absent = [os.path.normpath(path) for path in paths if not os.path.isfile(path)]
            if absent:
                self.notes.append(f"{key}: there is no file {' or '.join(absent)}")
            value = tuple(paths) if len(paths) > 1 else paths[0]
            unchecked = getattr(self.recipe, section).model_copy(update={name: value})
            self.recipe = dataclasses.replace(self.recipe, **{section: unchecked})

    def _leave(self, name: str, option: Option) -> None:
        idle = next((why for names, why in NO_EFFECT.items() if re.fullmatch(names, option.spelling)), None)
        value = _meaning(option)
        resumes = name == "reload" and isinstance(value, bool)
        if name in FIXED and not resumes and not _same(value, FIXED[name][0]):
            self.lost.append(f"{option}: {FIXED[name][1]}")
        elif idle:
            self.idle.setdefault(idle, []).append(option.spelling)
        elif name not in FIXED:
            self.lost.append(f"{option}: mgpu does not know this option")


def _checked(values: dict[str, Any]) -> Recipe:
    sections: Sections = {}
    for key, value in values.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return check(sections)


def _meaning(option: Option) -> Any:
    if option.spelling in NEGATED:
        return False
    return option.values if len(option.values) > 1 else option.values[0]


def _same(value: Any, other: Any) -> bool:
    with suppress(TypeError, ValueError):
        return float(value) == other
    return bool(value == other)


def _is_name(file: Any) -> bool:
    return isinstance(file, str) and file.isprintable() and bool(file)
