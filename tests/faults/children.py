"""Child processes that are cheap to start: each is a fork of one that has already trained."""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import traceback
from pathlib import Path
from unittest import mock

import psutil

PATIENCE = 300  # seconds after which a child counts as stuck


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.faults.warm"])
    root = str(Path(__file__).parents[2])
    settings = {"PYTHONPATH": root, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, settings, INTERP_WARM_UP="1"):
        multiprocessing.forkserver.ensure_running()
    return context


@contextlib.contextmanager
def child(function, *arguments):
    """Run `function(pipe, *arguments)`, and kill it when the block ends."""
    ours, theirs = _context().Pipe()
    process = _context().Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def receive(pipe):
    assert pipe.poll(PATIENCE), "The child is stuck."
    return pipe.recv()


def in_child(function, *arguments):
    """What `function(*arguments)` returns in a process of its own."""
    with child(_report, function, arguments) as pipe:
        failure, result = receive(pipe)
    assert not failure, failure
    return result


def _report(pipe, function, arguments):
    try:
        pipe.send(("", function(*arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def cap_memory(room, kind=resource.RLIMIT_AS):
    """Let this process take only so many more bytes."""
    used = psutil.Process().memory_info()
    limit = room + (used.vms if kind == resource.RLIMIT_AS else used.data)
    resource.setrlimit(kind, (limit, limit))


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def cpu_limit(seconds):
    """Raise TooSlow after so much processor time, however busy the machine is."""

    def stop(*_):
        raise TooSlow

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
