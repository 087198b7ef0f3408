"""Runs tapes of `export.py` through JAX's XLA, and prints their time and memory beside the planner's."""

import argparse
import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np
from jaxlib import xla_client
from tape import Tape, sample, sample_name

MIB = 1 << 20
REPEATS = 10


def compile_options(flags: str) -> xla_client.CompileOptions:
    def typed(text: str) -> bool | int | str:
        return {"true": True, "false": False}.get(text, int(text) if text.isdecimal() else text)

    options = xla_client.CompileOptions()
    pairs = (flag.removeprefix("--").split("=") for flag in flags.split())
    options.env_option_overrides = list({name: typed(text) for name, text in pairs}.items())
    return options


class Replay:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._values: dict[str, jax.Array] = {}
        self._programs: list[Any] = []
        made: set[str] = set()
        for call in tape.calls:
            for name in set(call.inputs) - made - set(self._values):
                self._values[name] = jax.device_put(tape.initial(name))
            made.update(call.outputs)
        last_use = {name: i for i, call in enumerate(tape.calls) for name in call.inputs + call.outputs}
        self._dead = [
            [
                name
                for name in {*call.inputs, *call.outputs}
                if last_use[name] == i and name not in self._values
            ]
            for i, call in enumerate(tape.calls)
        ]

    def compile(self, flags: str, threads: int) -> list[float]:
        """Returns each program's seconds."""
        backend, devices = jax.extend.backend.get_backend(), xla_client.DeviceList((jax.devices()[0],))

        def timed(text: str) -> tuple[Any, float]:
            start = time.perf_counter()
            return backend.compile_and_load(
                text, devices, compile_options(flags)
            ), time.perf_counter() - start

        with ThreadPoolExecutor(threads) as pool:
            self._programs, seconds = map(list, zip(*pool.map(timed, self._tape.programs), strict=True))
        return seconds

    def run(self, indices: Iterable[int]) -> float:
        """The seconds until these calls have finished."""
        values, start = self._values, time.perf_counter()
        for index in indices:
            call = self._tape.calls[index]
            results = self._programs[call.program].execute([values[name] for name in call.inputs])
            values.update(zip(call.outputs, results, strict=True))
            for name in self._dead[index]:
                del values[name]
        results[0].block_until_ready()  # The device works in order.
        self._results = results
        return time.perf_counter() - start

    def errors(self) -> dict[str, float]:
        """Each part's largest relative distance from TensorFlow's results. Only the first step has those."""
        worst: dict[str, float] = {}
        for index, call in enumerate(self._tape.calls):
            self.run([index])
            for name, result in zip(call.outputs, self._results, strict=True):
                if (expected := self._tape.arrays.get(sample_name(index, name))) is not None:
                    error = np.linalg.norm(sample(result) - expected) / (np.linalg.norm(expected) or 1)
                    worst[call.label] = np.maximum(worst.get(call.label, 0), error)
        return worst

    def step_seconds(self) -> list[float]:
        return [self.run(range(len(self._tape.calls))) for _ in range(2 + REPEATS)][2:]

    def part_seconds(self) -> dict[str, float]:
        """Waiting for each part stops the host from running ahead, so these add up to more than a step."""
        calls, rounds = self._tape.calls, [defaultdict[str, float](float) for _ in range(REPEATS)]
        for seconds in rounds:
            for label, indices in itertools.groupby(range(len(calls)), lambda i: calls[i].label):
                seconds[label] += self.run(indices)
        return {label: statistics.median(seconds[label] for seconds in rounds) for label in rounds[0]}

    def part_bytes(self) -> Counter[str]:
        """The most memory besides the state during each part: live tensors, and XLA's scratch."""
        values, peaks = self._tape.values, Counter[str]()
        live = {name for name in self._values if not values[name].state}
        for call, dead in zip(self._tape.calls, self._dead, strict=True):
            live.update(name for name in call.outputs if not values[name].state)
            scratch = self._programs[call.program].get_compiled_memory_stats().temp_size_in_bytes
            peaks[call.label] = max(peaks[call.label], scratch + sum(values[name].bytes for name in live))
            live.difference_update(dead)
        return peaks


def report(tape: Tape, variants: list[str], threads: int, brief: bool) -> None:
    replay = Replay(tape)
    for number, flags in enumerate(variants):
        print(f"\n{tape.title} {flags}")
        compiling = replay.compile(flags, threads)
        errors = {} if number else replay.errors()
        steps, seconds, peaks = replay.step_seconds(), replay.part_seconds(), replay.part_bytes()
        if not brief:
            print(f"{'':28}{'ms':>9}{'planned':>9}{'MiB':>9}{'compile s':>11}{'error':>9}")
        for label in [] if brief else seconds:
            programs = {call.program for call in tape.calls if call.label == label}
            print(
                f"{label:28}{1e3 * seconds[label]:9.2f}{1e3 * tape.planned_seconds.get(label, 0):9.2f}"
                f"{peaks[label] / MIB:9.0f}{sum(compiling[i] for i in programs):11.1f}"
                + (f"{errors[label]:9.0e}" if errors else "")
            )
        print(
            f"step {1e3 * statistics.median(steps):.2f} ms "
            f"({1e3 * min(steps):.2f} to {1e3 * max(steps):.2f}; "
            f"planned {1e3 * sum(tape.planned_seconds.values()):.2f}), "
            f"state {tape.state_bytes / MIB:.0f} MiB + {max(peaks.values()) / MIB:.0f} "
            f"(planned {tape.planned_bytes / MIB:.0f}), compiled in {sum(compiling):.0f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tapes", nargs="+", type=Path)
    parser.add_argument(
        "--flags", action="append", help="XLA flags in place of the engine's. Repeat it to compare several"
    )
    parser.add_argument("--threads", type=int, default=1, help="programs to compile at once")
    parser.add_argument("--brief", action="store_true", help="print only the whole step")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for tape in map(Tape.load, options.tapes):
        report(tape, options.flags or [tape.flags], options.threads, options.brief)


if __name__ == "__main__":
    main()
