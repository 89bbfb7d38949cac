"""The one rule that every member follows."""

from typing import NamedTuple

from jax import Array


class Terms(NamedTuple):
    """What a member supplies at each step of the rule

        state' = keep ⊙ state + write ⊙ candidate

    Attributes:
      keep: β. An array that broadcasts against the state, or a plain number.
      write: α, likewise.
      candidate: f.
      output, reset: the member's other gates, if it has them. Traces record them.
    """

    keep: Array | float
    write: Array | float
    candidate: Array
    output: Array | None = None
    reset: Array | None = None

    def update(self, state: Array) -> Array:
        """The next state."""
        written = self.write * self.candidate
        if isinstance(self.keep, int | float) and self.keep == 0:  # no path at all, even for an infinite state
            return written
        return self.keep * state + written
