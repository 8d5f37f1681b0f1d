import random
from pathlib import Path

import pytest

from interp.automata import Machine

KINDS = ("semiautomaton", "dfa", "moore", "mealy")


@pytest.fixture
def random_machine():
    """Make a seeded machine of a given kind and size."""

    def make(seed, kind="semiautomaton", n=5, k=2):
        rng = random.Random(seed)

        def grid(values):
            return [rng.choices(values, k=k) for _ in range(n)]

        outputs = {
            "semiautomaton": {},
            "dfa": {"accepting": [s for s in range(n) if rng.random() < 0.3]},
            "moore": {"outputs": rng.choices("xxyz", k=n)},
            "mealy": {"edge_outputs": grid("xxxy")},
        }
        return Machine.from_table(grid(range(n)), start=rng.randrange(n), **outputs[kind])

    return make


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def trace():
    """The states and the output names along a list of ids, one plain step at a time."""

    def follow(machine, ids):
        state, states, outputs = machine.start, [], []
        for a in ids:
            before, state = state, machine.transitions[state][a]
            if machine.kind == "mealy":
                output = machine.edge_outputs[before][a]
            else:
                output = machine.state_outputs[state] if machine.state_outputs else state
            states.append(state)
            outputs.append(machine.output_names[output])
        return states, outputs

    return follow


@pytest.fixture
def read(tmp_path):
    """Read a machine from the statements `body` of a DOT graph that starts with `head`."""

    def from_text(body, head="digraph {\n__start0 -> p;\n", **options):
        path = tmp_path / "m.dot"
        path.write_text(f"{head}{body}\n}}", encoding="utf-8")
        return Machine.read(path, **options)

    return from_text


@pytest.fixture
def published():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("other people's files (../shared/data) are absent")
    return folder
