"""Turning a machine over the ids of answers into one that a person can read and compare."""

from typing import Any

from interp.analysis.extraction.teacher import ILLEGAL
from interp.analysis.extraction.words import Spelling
from interp.automata import Machine
from interp.automata.build import VERDICTS
from interp.automata.outputs import with_last_output


def named(machine: Machine, spelling: Spelling) -> Machine:
    """A minimal Mealy machine with the task's classes as outputs, or the DFA of legal prefixes."""
    if spelling.generative:
        return _on_states(machine, ILLEGAL + 1, accepting=lambda state: state[1] != ILLEGAL)
    classes = spelling.task.classes or spelling.task.vocabulary or ()
    return _numbered(Machine(**dict(machine) | {"output_names": tuple(classes)}))


def moore(machine: Machine) -> Machine | None:
    """The machine with its outputs on its states. None if no transition shows the start's output.

    If the outputs are verdicts it is a DFA, and if they tell the states apart they are their names.
    """
    if machine.kind != "mealy":
        return machine
    names = machine.output_names
    entries = [
        output
        for targets, outputs in zip(machine.transitions, machine.edge_outputs, strict=True)
        for target, output in zip(targets, outputs, strict=True)
        if target == machine.start
    ]
    if not entries:
        return None
    if set(names) <= set(VERDICTS):
        return _on_states(machine, entries[0], accepting=lambda state: names[state[1]] == "accept")
    found = _on_states(machine, entries[0], output=lambda state: names[state[1]])
    outputs = tuple(found.output_names[output] for output in found.state_outputs)
    if len(set(outputs)) < found.n_states:
        return found
    return Machine(
        alphabet=found.alphabet,
        state_names=outputs,
        transitions=found.transitions,
        start=found.start,
    )


def _on_states(machine: Machine, first: int, **label: Any) -> Machine:
    return _numbered(with_last_output(machine, first, **label).minimise())


def _numbered(machine: Machine) -> Machine:
    names = tuple(f"q{state}" for state in range(machine.n_states))
    return Machine(**dict(machine) | {"state_names": names})
