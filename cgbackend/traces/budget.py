"""What tracing a changed model again has cost, against what its steps have saved. Both are counted in steps.

Seconds would differ from rank to rank and from run to run, and so would the modes that follow from them.
"""

STEPS_TO_REPAY = 200
"""A trace with its capture takes about as long as 100 eager steps, and a replayed step saves at least half of one."""
MOST_UNPAID = 8
"""The traces that may be owed at one time."""
SHARE_WHILE_UNTRACED = 0.1
"""A step without a trace saves nothing. It earns this much all the same, so that a model which settles is traced."""


class Budget:
    def __init__(self) -> None:
        self.debt = 0.0

    def earn(self, steps: float = 1) -> None:
        self.debt = max(self.debt - steps, 0)

    def spend(self) -> bool:
        """Returns whether one more trace can be afforded, and if so counts it."""
        is_affordable = self.debt <= (MOST_UNPAID - 1) * STEPS_TO_REPAY
        if is_affordable:
            self.debt += STEPS_TO_REPAY
        return is_affordable
