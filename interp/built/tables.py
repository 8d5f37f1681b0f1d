"""What the constructions need to know about an automaton task."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from interp.automata.outputs import with_last_output
from interp.tasks import Automaton


@dataclass(frozen=True)
class Table:
    """A machine over the task's tokens, in which each state fixes the target.

    The states are numbered in order of their class. Start and scratchpad tokens change nothing.
    """

    moves: Int[Tensor, "state token"]
    start: int
    classes: Int[Tensor, " state"]
    positions: int  # in the longest input

    @classmethod
    def of(cls, task: Automaton) -> "Table":
        machine = task.machine
        if task.predict == "state":
            targets = list(range(machine.n_states))
        elif machine.kind == "mealy":
            first = machine.edge_outputs[machine.start][0]
            machine = with_last_output(machine, first, output=lambda state: state[1])
            targets = [int(machine.output_names[i]) for i in machine.state_outputs]
        else:
            targets = list(machine.state_outputs or range(machine.n_states))
        classes, order = torch.tensor(targets).sort(stable=True)
        number = order.argsort()
        moves = number[torch.tensor(machine.transitions)[order]]
        idle = torch.arange(len(moves))[:, None].expand(-1, len(task.vocabulary) - moves.shape[1])
        positions = len(task.tokenize(machine.alphabet[:1] * task.length))
        return cls(torch.cat([moves, idle], 1), int(number[machine.start]), classes, positions)


def paired_change(task: Automaton) -> tuple[int, Int[Tensor, "side pair"]] | None:
    """How far before the answer the task's minimal pairs differ, and the tokens that stand there.

    None if the task has no minimal pairs.
    """
    try:
        pairs = task.pairs("state", 256)
    except ValueError:
        return None
    sides = torch.stack([pairs.clean, pairs.corrupt])
    at = int((pairs.clean != pairs.corrupt).any(0).nonzero()[0])
    return sides.shape[2] - 1 - at, sides[:, :, at]
