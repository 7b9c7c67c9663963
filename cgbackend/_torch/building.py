"""Building C++ of our own."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path


def build_library(source: Path, flags: Sequence[str]) -> Path:
    """Inductor finds the compiler, and the OpenMP that torch itself uses. None of its other options apply."""
    from torch._inductor import cpp_builder

    compiler, library = cpp_builder.get_cpp_compiler(), source.with_suffix(".so")
    compiling, linking, includes, folders, libraries, others = cpp_builder._get_openmp_args(compiler)
    openmp = [
        *shlex.split(" ".join([*(f"-{flag}" for flag in (*compiling, *linking)), *others])),
        *(f"-I{folder}" for folder in includes),
        *(f"-L{folder}" for folder in folders),
        *(f"-l{name}" for name in libraries),
    ]
    if cpp_builder._is_gcc(compiler):  # the loops that matter are written with vectors; no other compiler has this flag
        flags = [*flags, "-fno-tree-loop-vectorize"]
    command = [*shlex.split(compiler), str(source), "-shared", "-fPIC", *flags, *openmp, "-o", str(library)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{finished.stderr}")
    return library
