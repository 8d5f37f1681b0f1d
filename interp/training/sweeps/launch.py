"""Where jobs run: in this process, in local processes, or on a cluster."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

import loky
import submitit
import torch
from tqdm.auto import tqdm

from interp.training.sweeps.jobs import Job, Outcome, work

Done = Generator[tuple[Job, Outcome], None, None]
SLURM = {"cluster": "slurm", "timeout_min": 60, "name": "interp-sweep"}
MOST_IN_ARRAY = 1000  # Slurm's default MaxArraySize is 1,001


def devices_for(device: torch.device, workers: int | None) -> list[torch.device]:
    """A device for each worker: by default one worker for each GPU, or else for each core."""
    every = [device]
    if device.type == "cuda" and device.index is None:
        every = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if workers is None:
        workers = loky.cpu_count(only_physical_cores=True) if device.type == "cpu" else len(every)
    return [every[worker % len(every)] for worker in range(workers)]


def here(jobs: Sequence[Job], device: torch.device) -> Done:
    for job in jobs:
        outcome = work(job, device)
        yield job, outcome
        yield from here(outcome.instead, device)


def in_processes(jobs: Sequence[Job], devices: Sequence[torch.device]) -> Done:
    """Each worker is a pool of its own, since a process that dies takes its whole pool with it."""
    waiting, idle = collections.deque(jobs), list(reversed(range(len(devices))))
    threads = max(1, loky.cpu_count(only_physical_cores=True) // len(devices))
    pools: dict[int, Any] = {}
    running: dict[Future[Outcome], tuple[int, Job]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                worker, job = idle.pop(), waiting.popleft()
                if worker not in pools:
                    pools[worker] = loky.ProcessPoolExecutor(1, initializer=_prepare_worker)
                running[pools[worker].submit(work, job, devices[worker], threads)] = worker, job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, job = running.pop(future)
                error = future.exception()
                if isinstance(error, KeyboardInterrupt):
                    raise error
                outcome = Outcome.failed(job, error) if error else future.result()
                if error or (outcome.errors and devices[worker].type == "cuda"):
                    pools.pop(worker).shutdown(kill_workers=True)  # a CUDA error outlives its job
                idle.append(worker)
                waiting.extendleft(reversed(outcome.instead))
                yield job, outcome
    finally:
        for pool in pools.values():
            pool.shutdown(kill_workers=True)


def _prepare_worker() -> None:
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a kill would leak

    def watch(parent: int = os.getppid()) -> None:
        """A worker that outlived a killed kernel would keep its cells' folders locked."""
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Resumable(submitit.helpers.Checkpointable):
    """submitit requeues such a job when it is pre-empted or out of time, and its runs resume."""

    def __call__(self, job: Job, device: torch.device | str | None) -> Outcome:
        return work(job, device)


def on_cluster(
    jobs: Sequence[Job], device: torch.device | str | None, logs: Path, options: Mapping[str, Any]
) -> Done:
    """Submit the jobs in arrays, and wait for them."""
    options = {**SLURM, **options}
    cluster = options.pop("cluster")
    if cluster == "slurm" and submitit.SlurmExecutor.affinity() < 0:
        raise FileNotFoundError("Slurm's srun is not on the PATH. Leave out slurm to train here.")
    executor = submitit.AutoExecutor(logs, cluster=cluster, slurm_max_num_timeout=100)
    executor.update_parameters(**options)
    waiting = list(jobs)
    running: dict[submitit.Job[Outcome], Job] = {}
    try:
        while waiting or running:
            if not running:
                some, waiting = waiting[:MOST_IN_ARRAY], waiting[MOST_IN_ARRAY:]
                handles = executor.map_array(_Resumable(), some, [device] * len(some))
                running = dict(zip(handles, some, strict=True))
            for handle in submitit.helpers.as_completed(list(running), poll_frequency=1):
                job = running.pop(handle)
                error = handle.exception()
                outcome = Outcome.failed(job, error) if error else handle.result()
                waiting += outcome.instead
                yield job, outcome
    finally:
        for handle in running:
            with contextlib.suppress(OSError):
                handle.cancel(check=False)
