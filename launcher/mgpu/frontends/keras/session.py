"""The state of a script's launch, in the script's own process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from mgpu.files import write_whole
from mgpu.frontends.keras.director import Director
from mgpu.frontends.keras.originals import Originals
from mgpu.frontends.keras.request import Halt, Request
from mgpu.frontends.keras.signals import Signals
from mgpu.frontends.keras.step_log import StepLog
from mgpu.plan import cache
from mgpu.plan.copies import AnyPlan
from mgpu.plan.profile import Rates
from mgpu.plan.report import Report


class Session:
    """What all of a script's steps share."""

    def __init__(self, request: Request, director: Director, signals: Signals, originals: Originals) -> None:
        self.request, self.director, self.signals, self.originals = request, director, signals, originals
        self.stepped = False
        """Whether anything has been trained."""
        self.distributed = False
        """Whether the devices have trained anything."""
        self.fits = 0
        """How often the script has called `fit`."""
        self.log = StepLog(director.restarts.job.run)
        self._said: set[str] = set()

    @property
    def is_the_device(self) -> bool:
        """One CPU rank has the same cores as this process, which can then run a step that fits as it is."""
        restarts = self.director.restarts
        needs_a_rank = restarts.hardware.gpu or restarts.job.devices[0].route or restarts.job.profile
        return restarts.hardware.count == 1 and not needs_a_rank

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.request.note(text)

    def announce(self, name: str, plan: AnyPlan) -> None:
        if self.request.dry_run:
            raise Halt(plan=plan)
        write_whole(self.director.restarts.job.run / "plan.json", plan.model_dump_json(indent=1))
        way = plan.layout if isinstance(plan, Report) else plan.description
        if (said := f"{name} {way} {plan.parameters}") not in self._said:
            self._said.add(said)
            self.request.announce(name, plan)

    def note_step(self) -> None:
        if self.originals.keeping:
            self.originals.discard()
        self.stepped = self.distributed = True

    def halt(self, halt: Halt) -> NoReturn:
        """A script that has trained nothing has nothing to save, and its `finally` could only do harm."""
        if not self.stepped:
            self.request.leave(halt)
        self.originals.restore()
        raise halt

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Tracing reads no variable's value, unless the script asks for that."""
        self.director.variables.capturing = True
        try:
            yield
        finally:
            self.director.variables.capturing = False

    def rates(self, precision: str) -> Rates:
        """Those of one rank's cores."""
        path = cache.rates_path(self.director.restarts.hardware.cores_a_rank, precision)
        if not (rates := cache.read(path, Rates)):
            rates = self.director.ask("rates", precision)[0]
            write_whole(path, rates.model_dump_json())
        return rates
