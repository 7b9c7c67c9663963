"""Run a function on several real processes, joined by gloo on loopback."""

import multiprocessing.connection
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

# The server imports these once, and every rank is a fork of it.
CONTEXT = torch.multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.ranks_preload", "pytest", "cgbackend", "transformers.models.llama.modeling_llama"]
)


@dataclass
class RankDied(Exception):
    """Stands for the result of a rank that ended without giving one."""

    exitcode: int | None


def run_ranks(fn, world_size, *args, timeout=60.0, group_timeout=None, check=False):
    """Call `fn(rank, world_size, *args)` on each rank, and return each one's result or exception, in rank order.

    `fn` is a module-level function. The default group is ready when it starts, and its collectives give up after
    `group_timeout` seconds (half of `timeout` unless set). A rank that dies gives `RankDied`, and one that still
    runs after `timeout` seconds is killed and gives `TimeoutError`. With `check`, the first exception is raised.
    """
    deadline = time.monotonic() + timeout
    results = [TimeoutError(f"rank {rank} did not finish in {timeout} s") for rank in range(world_size)]
    call = pickle.dumps((fn, args))  # plain pickle: each rank gets its own copy of a tensor, not shared memory
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                ours, theirs = CONTEXT.Pipe()
                setup = (rank, world_size, f"{folder}/store", timeout, group_timeout or timeout / 2)
                process = CONTEXT.Process(target=_main, args=(theirs, call, *setup))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            waiting = list(pipes)
            while waiting and (left := deadline - time.monotonic()) > 0:
                for pipe in multiprocessing.connection.wait(waiting, left):
                    waiting.remove(pipe)
                    rank = pipes.index(pipe)
                    try:
                        results[rank] = pickle.loads(pipe.recv_bytes())
                    except (EOFError, ConnectionError):
                        processes[rank].join(5)
                        results[rank] = RankDied(processes[rank].exitcode)
        finally:
            for process in processes:
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()
    errors = [result for result in results if isinstance(result, BaseException)]
    if check and errors:
        for other in errors[1:]:  # the first may only be the echo of another rank's fault
            errors[0].add_note("Another rank:\n" + "".join(traceback.format_exception(other)))
        raise errors[0]
    return results


def _main(pipe, call, rank, world_size, store, timeout, group_timeout):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCH_FR_BUFFER_SIZE="20000")  # gloo's own log
    torch.set_num_threads(1)
    try:
        fn, args = pickle.loads(call)
        # A short group timeout must not also bound how long the ranks take to start.
        file_store = dist.FileStore(store, world_size)
        file_store.set(f"started {rank}", "")
        file_store.wait([f"started {other}" for other in range(world_size)], timedelta(seconds=timeout))
        dist.init_process_group(
            "gloo", store=file_store, rank=rank, world_size=world_size, timeout=timedelta(seconds=group_timeout)
        )
        result = pickle.dumps(fn(rank, world_size, *args))
    except BaseException as error:  # pytest's failures are not Exceptions
        result = _pickle_error(error, f"On rank {rank}:\n{traceback.format_exc()}")
    pipe.send_bytes(result)
    # Stay connected for the ranks that are still running. The pipe closes if the parent dies.
    pipe.poll(timeout)


def _pickle_error(error, trace):
    error.add_note(trace)
    try:
        data = pickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return pickle.dumps(RuntimeError(trace))
    return data


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(*args):
    """What a script or module prints on two ranks."""
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *args]
    env = os.environ | LOOPBACK_ONLY | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.terminate()  # not kill: torchrun must get to stop its workers
    assert process.returncode == 0
    return output
