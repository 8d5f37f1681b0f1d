"""Moving a Mealy machine's outputs from its edges to its states."""

from typing import Any

from interp.automata.machine import Machine


def with_last_output(machine: Machine, first: int, **label: Any) -> Machine:
    """The machine whose states are (state, id of the latest output), starting with `first`.

    `label` is the `accepting` or the `output` of `Machine.from_step`.
    """
    moves, outputs = machine.transitions, machine.edge_outputs
    column = {symbol: i for i, symbol in enumerate(machine.alphabet)}
    return Machine.from_step(
        lambda state, a: (moves[state[0]][column[a]], outputs[state[0]][column[a]]),
        (machine.start, first),
        machine.alphabet,
        **label,
    )
