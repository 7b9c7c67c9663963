"""Which of the caller's caches have static memory, when the caller runs the decode loop.

Nothing says when such a loop has ended, and its cache may be kept for ever. So a new cache takes the memory of the one
that has rested longest, and with it the graphs. Only a cache that soon comes back for its memory shows that several are
in use at once, and gets a new one.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from cgbackend import scope
from cgbackend.integrations.transformers.static_cache.memory import Memory
from cgbackend.scope import forking

SOON = 32
"""In decode steps of the model. So this is also the most caches that can take turns and keep their memory."""


class Borrower(Protocol):
    def cache(self) -> Any:
        """None once it has been freed."""

    def move_to(self, memory: Memory) -> None:
        """Give the cache its tensors back, and use this memory from now on."""

    def has_large_cache(self) -> bool: ...


@dataclass(eq=False)
class _Loan:
    memory: Memory = field(default_factory=Memory)
    borrower: Borrower | None = None
    last_step: int = 0
    is_in_use: bool = False
    """A step is running on it."""
    watcher: weakref.ref[Any] | None = None
    """Acts when the borrower's cache is freed."""

    def is_free(self) -> bool:
        borrower = self.borrower  # the watcher may clear it, in any thread
        return borrower is None or borrower.cache() is None

    def end(self) -> None:
        if (borrower := self.borrower) is not None:
            borrower.move_to(Memory())
        self.borrower = self.watcher = None


class Loans:
    """One model's. There are as many as there have been caches in use at one time."""

    def __init__(self) -> None:
        self.lock = forking.new_lock()
        self.loans: list[_Loan] = []
        self.steps = 0
        self.last_steps: weakref.WeakKeyDictionary[Borrower, int] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def step_of(self, borrower: Borrower) -> Iterator[None]:
        """In the block it has memory that no other thread will take."""
        with self.lock:
            loan = next((each for each in self.loans if each.borrower is borrower), None) or self._lend(borrower)
            self.steps += 1
            self.last_steps[borrower] = loan.last_step = self.steps
            loan.is_in_use = True
        try:
            loan.memory.use_current_streams()
            yield
        finally:
            loan.is_in_use = False
            if scope.is_warming_up():
                loan.memory.reserve()

    def _lend(self, borrower: Borrower) -> _Loan:
        loan = next(filter(_Loan.is_free, self.loans), None)
        is_back_soon = self.steps - self.last_steps.get(borrower, -SOON) < SOON
        if loan is None and not is_back_soon:
            loan = self._least_used_loan()
        if loan is None:
            self.loans.append(loan := _Loan())
        loan.end()
        borrower.move_to(loan.memory)
        loan.borrower = borrower
        loan.watcher = weakref.ref(borrower.cache(), _dropping_large_memory(weakref.ref(loan)))
        return loan

    def _least_used_loan(self) -> _Loan | None:
        """Not one of another stream: its cache would get the tensors back on ours, and its owner would not wait."""
        resting = [loan for loan in self.loans if not loan.is_in_use and loan.memory.is_on_current_streams()]
        return min(resting, key=lambda loan: loan.last_step, default=None)

    def release(self) -> None:
        with self.lock:
            for loan in [loan for loan in self.loans if not loan.is_in_use]:
                loan.end()
                self.loans.remove(loan)


def _dropping_large_memory(reference: weakref.ref[_Loan]) -> Any:
    def drop(_: Any) -> None:
        loan = reference()
        if loan is not None and (borrower := loan.borrower) is not None and borrower.has_large_cache():
            loan.memory, loan.borrower = Memory(), None

    return drop
