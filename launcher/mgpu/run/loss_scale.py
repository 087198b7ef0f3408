"""Dynamic loss scaling, which keeps float16 gradients in range."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 1000
_SMALLEST = 2.0**-24


@dataclass
class LossScale:
    """The factor on the loss, which halves at an overflow and doubles after many good steps."""

    value: float = 2.0**12
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0

    def overflowed(self) -> bool:
        """Returns whether a smaller scale could still help."""
        self.value, self.good_steps = self.value / 2, 0
        return self.value >= _SMALLEST
