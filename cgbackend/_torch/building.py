"""Building C++ of our own."""

import shlex
from collections.abc import Sequence


def build_command(source: str, library: str, flags: Sequence[str]) -> list[str]:
    """Inductor finds the compiler, and the OpenMP that torch itself uses. None of its other options apply."""
    from torch._inductor import cpp_builder

    compiler = cpp_builder.get_cpp_compiler()
    compiling, linking, includes, folders, libraries, others = cpp_builder._get_openmp_args(compiler)
    openmp = [
        *shlex.split(" ".join([*(f"-{flag}" for flag in (*compiling, *linking)), *others])),
        *(f"-I{folder}" for folder in includes),
        *(f"-L{folder}" for folder in folders),
        *(f"-l{name}" for name in libraries),
    ]
    if cpp_builder._is_gcc(compiler):  # the loops that matter are written with vectors; no other compiler has this flag
        flags = [*flags, "-fno-tree-loop-vectorize"]
    return [*shlex.split(compiler), source, "-shared", "-fPIC", *flags, *openmp, "-o", library]
