"""Run a function on real gloo processes, joined over loopback.

def cases(rank, world_size):        # at the top level of a test file
    return {"sum": ..., "error": ranks.caught(lambda: ...)}

@pytest.fixture(scope="module")     # a launch costs seconds: let it serve many tests
def results():
    return ranks.run(cases)         # [rank 0's result, rank 1's]
"""

import importlib.util
import inspect
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# FSDP2 on the CPU needs this, which older versions of torch lack.
CAN_SHARD = hasattr(torch.cpu.Stream, "record_event")


def run(function, *args, world_size=2, timeout=120):
    """Call `function(rank, world_size, *args)` in a process group, and return each rank's result.

    Arguments and results must pickle without the test file: tensors, builtins and curv's own classes.
    A rank that raises, dies or outlasts `timeout` seconds fails the test, and the others are stopped.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # imported once for all ranks and launches
    target = (inspect.getfile(function), function.__name__, pickle.dumps(args))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_rank_main, args=(*target, rank, world_size, folder, timeout))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _join(processes, folder, time.monotonic() + timeout)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def caught(action):
    """The exception that `action()` raises, or None: lets a rank hand an expected error to the test."""
    try:
        action()
    except Exception as error:
        return error
    return None


def _join(processes, folder, deadline):
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            break
        if not wait(running, max(0, deadline - time.monotonic())):
            raise TimeoutError(f"{len(running)} of {len(processes)} ranks did not finish")
    codes = [process.exitcode for process in processes]
    errors = "".join(f"\n{path.name}:\n{path.read_text()}" for path in sorted(folder.glob("*.error")))
    assert not any(codes), f"exit codes {codes}{errors}"


def _rank_main(file, name, args, rank, world_size, folder, timeout):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        WANDB_MODE="offline",
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        # pytest's name for a test module cannot be imported, so load its file.
        spec = importlib.util.spec_from_file_location("rank_cases", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        dist.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )
        result = getattr(module, name)(rank, world_size, *pickle.loads(args))
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)  # gloo's threads can abort an orderly exit
