"""What to do when the ranks fail: the one policy for recipes and scripts."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from mgpu.cluster import pool
from mgpu.cluster.supervisor import OutOfMemory, OutOfMemoryInValidation, ReserveTooSmall
from mgpu.cluster.watchdog import Lost
from mgpu.errors import MgpuError
from mgpu.plan.hardware import Hardware
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report
from mgpu.units import size
from mgpu.worker.job import Job

T = TypeVar("T")

_MEMORY_RETRIES, _RESTARTS = 5, 20


class Origin(NamedTuple):
    """Where new ranks would go on from."""

    step: int
    words: str


class Restarts:
    """Tries again with a leaner plan, a larger reserve, new ranks or fewer devices, while that may help."""

    def __init__(
        self, job: Job, hardware: Hardware, least: int | None, warn: Callable[[str], None], step: int = 0
    ) -> None:
        """Lost devices are left out while `least` remain. The job starts after `step`."""
        self.job, self.hardware, self.least_devices, self._warn = job, hardware, least, warn
        self._restarts, self._reached = 0, step
        self.follow(None, None)

    def follow(self, planner: Planner | None, report: Report | None) -> None:
        """From now on the ranks work to this plan. A script's step may need none."""
        self._planner, self.report, self._retries = planner, report, 0

    def run(self, attempt: Callable[[], T], origin: Callable[[], Origin]) -> T:
        """Calls `attempt`, which reads the `job` and the `report` anew, until it succeeds."""
        in_vain = 0
        while True:
            before = self._reached
            try:
                return attempt()
            except OutOfMemory as error:
                self._reached = origin().step
                self._spare_memory(error, advanced=self._reached > before)
            except ReserveTooSmall as error:
                self._enlarge_reserve(error)
            except Lost as error:
                now = origin()
                self._reached = now.step
                self._restarts, in_vain = self._restarts + 1, 1 if now.step > before else in_vain + 1
                if self._leave_out_the_lost(error, now.words):
                    in_vain = 0
                elif (self._restarts > _RESTARTS and not self.job.script) or in_vain > error.tries:
                    again = "" if self.job.script else f" Launch again to go on from {now.words}."
                    raise MgpuError(f"{error}\nGiving up after {self._restarts} failures.{again}") from None
                else:
                    self._warn(f"{error}\nRestarting from {now.words}.")

    def _spare_memory(self, error: OutOfMemory, advanced: bool) -> None:
        if not (self._planner and self.report):
            raise error
        parts = self.report.validation_parts
        if isinstance(error, OutOfMemoryInValidation) and parts < self._planner.problem.batch_size:
            self._warn(f"{error} Going on with smaller batches for validation.")
            self.report = self.report.model_copy(update={"validation_parts": 4 * parts})
            return
        self._retries, tighter = self._retries + 1, self._planner.tighter(self.report)
        # A restart also undoes fragmentation, so the leanest plan goes on for as long as it gets further.
        if self._retries > _MEMORY_RETRIES or (tighter is None and not advanced):
            raise MgpuError(f"{error} Leaner plans do not help. Use more memory or devices.") from None
        self._warn(
            f"{error} Going on with {'a leaner' if tighter else 'this'} plan and the same mathematics."
        )
        self.report = (tighter or self.report).model_copy(update={"validation_parts": parts})

    def _enlarge_reserve(self, error: ReserveTooSmall) -> None:
        """What NCCL takes lies outside the allocator's memory."""
        self._retries += 1
        if self._retries > _MEMORY_RETRIES:
            raise MgpuError(
                f"{error} A larger reserve does not help. See {self.job.log(0).parent}."
            ) from None
        self.hardware = self.hardware.with_larger_reserve()
        self.job = self.job.with_memory(self.hardware.memory)
        if self._planner:
            self._planner = self._planner.on(self.hardware)
            self.report = report = self._planner.plan()
            if not report.fits:
                raise MgpuError(
                    f"{error} With more left to NCCL, the model does not fit in {size(report.memory_limit)} "
                    "a GPU. Use larger GPUs, or let NCCL take less with a low NCCL_MAX_NCHANNELS."
                )
        self._warn(f"{error} Going on with more memory left to NCCL, and the same mathematics.")

    def _leave_out_the_lost(self, error: Lost, origin: str) -> bool:
        """Returns whether some devices no longer answer."""
        kept, hardware, names = pool.survivors(self.job.devices, self.hardware)
        if not names:
            return False
        news = f"{error}\nNo answer from {', '.join(names)}."
        if self.least_devices is None or len(kept) < self.least_devices:
            again = "" if self.job.script else f" Launch again, on any devices, to go on from {origin}."
            option = f" With --min-devices {len(kept)}, mgpu goes on by itself." if kept else ""
            raise MgpuError(f"{news}{again}{option}")
        self._warn(f"{news} Going on from {origin}, with {len(kept)} of {len(self.job.devices)} devices.")
        self.job, self.hardware = self.job.model_copy(update={"devices": kept}), hardware
        if self._planner:
            self._planner = self._planner.on(hardware)
            self.report = self._planner.plan()
            if not self.report.fits:
                raise MgpuError(self.report.refusal())
        return True
