"""Building C++ of our own."""

from collections.abc import Sequence
from pathlib import Path


def build_library(source: Path, flags: Sequence[str]) -> Path:
    """Inductor knows the compiler, and how to target this CPU and to link the OpenMP that torch itself uses."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchOptions

    options = CppTorchOptions(warning_all=False)
    options.get_passthrough_args().extend(flags)  # these come last, and so override Inductor's
    builder = CppBuilder(source.stem, [str(source)], options, str(source.parent))
    builder.build()
    return Path(builder.get_target_file_path())
