import pytest

import interp as ip
from tests.faults.things import FEW_SAMPLES


@pytest.fixture(autouse=True)
def quick_scores(monkeypatch):
    """Scoring a tiny run on the usual sample would take longer than training it."""
    monkeypatch.setattr(ip.Run.sample, "__defaults__", FEW_SAMPLES)
