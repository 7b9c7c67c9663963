"""`python -m tests.simgpu ARGUMENTS` is `python ARGUMENTS` on the simulator, and so is every Python that it starts."""

import os
import sys

from tests.simgpu import build


def joined(*paths):
    return os.pathsep.join(str(path) for path in paths if path)


def environment():
    driver, ops, cache = build.build_driver(), build.build_ops(), build.cache_folder()
    defaults = {
        # Apart from the usual caches, since the choices of an autotuner without a clock must never reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of workers costs more to start than it saves on small kernels
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or that allocator would ask NVML, which is not simulated
    }
    required = {
        "SIMGPU_DRIVER": str(driver),
        "SIMGPU_OPS": str(ops),
        "LD_PRELOAD": joined(driver, os.environ.get("LD_PRELOAD")),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "PYTHONPATH": joined(build.HERE / "site", os.environ.get("PYTHONPATH"), build.HERE.parent.parent),
    }
    return defaults | dict(os.environ) | required


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
