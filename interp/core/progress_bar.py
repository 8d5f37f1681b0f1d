"""A progress bar that starts no helper process."""

import threading

from tqdm import auto


class tqdm(auto.tqdm):
    """tqdm with a thread lock.

    The default lock is a named semaphore. It starts multiprocessing's resource tracker, which
    delays the shutdown of a Jupyter kernel and then reports the semaphore as leaked.
    """

    _lock = threading.RLock()
