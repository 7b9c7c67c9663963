"""Changes to the C++ that Inductor writes for the CPU, before it is built: two faults are mended, and a note is added.

An exception that leaves an OpenMP construct ends the process, and Inductor's checks of indices throw wherever they
stand. So each construct catches its own, the remaining work is skipped, and the first error is thrown again once the
threads have joined.
"""

import contextlib
import re
from typing import Any
from unittest import mock

READS = "cgbackend_reads"
"""The name of a string beside each plain kernel, which says for each argument whether the kernel reads it."""

_SIGNATURE = re.compile(r'extern "C" +void +[\w.]+\(([^()]*)\)')
_THROWS = re.compile(r"_CHECK\(|\bthrow\b")
_REGION = re.compile(r"#\s*pragma omp parallel\b.*")
_SHARED_WORK = re.compile(r"#\s*pragma omp (?:parallel for|for|single)\b.*")
_BRACES = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|[{}]')
"""Strings and comments match too, so that the braces in them do not count."""

_DECLARE = "std::atomic<bool> omp_failed{false}; std::exception_ptr omp_error;"
_CATCH = "catch (...) { if (!omp_failed.exchange(true)) omp_error = std::current_exception(); }"
_UNLESS_FAILED = "if (!omp_failed.load(std::memory_order_relaxed))"
_RETHROW = "if (omp_error) std::rethrow_exception(omp_error);"

_WHOLE_VECTORS = "K % Vectorized::size() == 0 && N % Vectorized::size() == 0 &&"
_WHOLE_BLOCK = "K % Vectorized::size() == 0 && N == BLOCK_N &&"
"""Flex attention's product of queries and keys has a fast form that reads and writes a whole block of 16 keys.

Inductor also takes it for a last, shorter block of whole vectors. On AVX2 that has 8 keys, and other rows' scores are
overwritten.
"""


def mending_cpp() -> contextlib.AbstractContextManager[Any]:
    """The caller holds the compile lock. Inductor's caches then hold the mended source."""
    from torch._inductor.codegen.cpp import CppScheduling

    original = CppScheduling.define_kernel

    def define_kernel(self: Any, source: str, nodes: Any, kernel_args: Any = None) -> Any:
        source = _carry_errors_out(source).replace(_WHOLE_VECTORS, _WHOLE_BLOCK)
        # Only a template has `kernel_args`. It may count on the number of threads that it was written for.
        return original(self, _SIGNATURE.sub(_with_note, source) if kernel_args is None else source, nodes, kernel_args)

    return mock.patch.object(CppScheduling, "define_kernel", define_kernel)


def _with_note(signature: re.Match[str]) -> str:
    reads = "".join(str(int(" in_" in argument)) for argument in signature[1].split(","))
    return f'extern "C" const char {READS}[] = "{reads}";\n{signature[0]}'


def _carry_errors_out(source: str) -> str:
    """Regions that cannot throw stay as they are. Going backwards keeps the earlier positions valid."""
    for pragma in reversed(list(_REGION.finditer(source))):
        start, end = _block_after(source, pragma.end())
        region = source[pragma.start() : end]
        if not _THROWS.search(region):
            continue
        if not _SHARED_WORK.match(region):
            # Every thread must reach the region's barriers, so none may skip its body.
            region = f"{source[pragma.start() : start]}{{ try {source[start:end]} {_CATCH} }}"
        source = (
            f"{source[: pragma.start()]}{{ {_DECLARE}\n{_catch_in_shared_work(region)}\n{_RETHROW} }}{source[end:]}"
        )
    return source


def _catch_in_shared_work(region: str) -> str:
    for pragma in reversed(list(_SHARED_WORK.finditer(region))):
        start, end = _block_after(region, pragma.end())
        collapsed = re.search(r"collapse\((\d+)\)", pragma.group())
        for _ in range(int(collapsed[1]) - 1 if collapsed else 0):  # nothing may stand between collapsed loops
            start, end = _block_after(region, start + 1)
        region = f"{region[:start]}{{ {_UNLESS_FAILED} try {region[start:end]} {_CATCH} }}{region[end:]}"
    return region


def _block_after(source: str, position: int) -> tuple[int, int]:
    """Where the next block in braces starts and ends."""
    opened = []
    for token in _BRACES.finditer(source, position):
        if token.group() == "{":
            opened.append(token.start())
        elif token.group() == "}":
            start = opened.pop()
            if not opened:
                return start, token.end()
    raise ValueError("Inductor's C++ has an OpenMP pragma without a block")
