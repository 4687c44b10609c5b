"""Tell training steps from the steps of optimizers.

A new training step begins when an optimizer steps for the second time. So a GAN's two optimizers,
or one optimizer for each parameter, make one step together.

A discriminator may also step several times on one batch before the generator steps. That is one
step too. Without a DataLoader it cannot be told from several steps, and it counts as unclear. So
do the steps of an inner loop that has a short-lived optimizer of its own.
"""

from __future__ import annotations

_MAX_REPEATS = 20
_MAX_OPTIMIZERS = 100_000


class StepCounter:
    def __init__(self) -> None:
        self.steps = 0
        self.unclear_steps = 0
        self.batches = 0
        self._batches_before_step = 0
        # How many more repeats of an optimizer may belong to the current step.
        self._repeats_left = 0
        # The ids of the current step's optimizers. How many the last step had, and any step had.
        self._optimizers: set[int] = set()
        self._last_count = self._highest_count = 0
        # The optimizers that have begun a step, and the count of batches at any optimizer's step.
        self._beginners: set[int] = set()
        self._batches_seen = 0
        # The optimizers that had stepped before the newest was created, and the step at that time.
        self._older: set[int] = set()
        self._step_of_creation: int | None = None

    def optimizer_created(self, optimizer: int) -> None:
        """Let the next optimizer begin a step, as one of a new phase of training does."""
        # The new optimizer may have the id of one that was deleted.
        self._older = (self._optimizers | self._beginners or self._older) - {optimizer}
        self._step_of_creation = self.steps
        self._optimizers, self._beginners = set(), set()
        self._last_count = self._highest_count = 0

    def begins_step(self, optimizer: int) -> bool:
        """Take note of an optimizer's step, and return whether it begins a training step."""
        if self._step_of_creation is not None and optimizer in self._older:
            # An older optimizer goes on, so the newer one's steps were those of an inner loop.
            self.unclear_steps += self.steps - self._step_of_creation
            self._step_of_creation = None
        count = len(self._optimizers)
        # Optimizers that take turns in any order, as for several tasks, each make a whole step.
        takes_turn = self.batches != self._batches_seen and optimizer in self._beginners
        self._batches_seen = self.batches
        if count and optimizer not in self._optimizers and not takes_turn:
            self._add_optimizer(optimizer)
            return False
        has_new_batch = self.batches != self._batches_before_step
        if not has_new_batch:
            if self._repeats_left and 0 < count < self._highest_count:
                self._repeats_left -= 1
                return False
            if self._last_count and count != self._last_count:
                self.unclear_steps += 1
        self._repeats_left = _MAX_REPEATS if has_new_batch else 0
        self._batches_before_step = self.batches
        self._last_count = count
        self._optimizers = {optimizer}
        self._beginners.add(optimizer)
        self.steps += 1
        return True

    def _add_optimizer(self, optimizer: int) -> None:
        if not self._highest_count and self.batches == 1 and self.steps <= _MAX_REPEATS:
            # The first optimizer has only been repeating itself on the first batch.
            self.steps = 1
        self._optimizers.add(optimizer)
        self._highest_count = max(self._highest_count, len(self._optimizers))
        if self._highest_count > _MAX_OPTIMIZERS:
            raise OverflowError("no optimizer steps twice")
