"""Launching scripts, and comparing them with plain Python."""

import json
import subprocess
import sys

import numpy as np

from helpers import COMMAND, TESTS

SCRIPTS = TESTS / "scripts"


def results(output):
    lines = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]
    found = {name: figures for line in lines for name, figures in line.items()}
    assert len(found) == len(lines), "a script's output appears once"
    return found


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)


def launch(folder, *words, status=0, **options):
    """Scripts print tracebacks of their own, which `helpers.mgpu` would take for mgpu's."""
    result = python(*COMMAND[1:], "launch", *words, cwd=folder, timeout=1800, **options)
    assert result.returncode == status, result.stderr
    return result


def script(folder, text):
    (folder / "train.py").write_text(text)
    return "train.py"


def plain_results(*words, **options):
    result = python(*words, **options)
    assert result.returncode == 0, result.stderr
    return results(result.stdout)


def differences(found, expected):
    """The figures of one script that are not those of plain Python, each with its largest error.

    Losses must agree within 1e-5 and all else within 1e-4, both relative where a figure is above 1.
    """
    assert found.keys() == expected.keys()
    wrong = {}
    for key, x in expected.items():
        error = (np.abs(np.subtract(found[key], x)) / np.maximum(np.abs(x), 1)).max(initial=0)
        if not error <= (0.02 if "float16" in key else 1e-5 if "loss" in key else 1e-4):
            wrong[key] = error
    return wrong


def assert_as_in_python(folder, flags, *names, expected=None):
    """Runs the named files of `SCRIPTS` both ways. Returns what mgpu has said."""
    expected = expected or plain_results(SCRIPTS / "several.py", *names)
    result = launch(folder, *flags.split(), SCRIPTS / "several.py", "--", *names)
    found = results(result.stdout)
    wrong = {name: errors for name in names if (errors := differences(found[name], expected[name]))}
    assert not wrong, f"{wrong}\n{result.stderr}"
    assert "differs from its own" not in result.stderr
    return result.stderr
