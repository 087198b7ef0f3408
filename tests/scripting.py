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


def plain_results(*words):
    result = python(*words)
    assert result.returncode == 0, result.stderr
    return results(result.stdout)


def differences(found, expected, tolerance=1e-4):
    """The figures of one script that are not those of plain Python, each with its largest error."""
    assert found.keys() == expected.keys()
    errors = {key: np.abs(np.subtract(found[key], x)).max(initial=0) for key, x in expected.items()}
    return {key: error for key, error in errors.items() if not error <= tolerance}


def assert_as_in_python(folder, flags, *names):
    """Runs the named files of `SCRIPTS` both ways. Returns what mgpu has said."""
    expected = plain_results(SCRIPTS / "several.py", *names)
    result = launch(folder, *flags.split(), SCRIPTS / "several.py", "--", *names)
    found = results(result.stdout)
    wrong = {name: errors for name in names if (errors := differences(found[name], expected[name]))}
    assert not wrong, f"{wrong}\n{result.stderr}"
    return result.stderr
