"""How pytest-xdist distributes the tests."""

import pytest
from xdist.scheduler import LoadFileScheduling


class NotebookScheduling(LoadFileScheduling):
    """Keeps each file on one worker, except the notebook runs: they are long and share no state."""

    def _split_scope(self, nodeid):
        return nodeid if "::test_notebook_runs[" in nodeid else super()._split_scope(nodeid)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return NotebookScheduling(config, log) if config.getvalue("dist") == "loadfile" else None
