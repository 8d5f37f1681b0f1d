"""A run whose weights were set by hand, with the circuit that they implement."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from pydantic import ValidationError

from interp.core.config import Config, explain
from interp.core.files import read_json
from interp.core.limits import unknown
from interp.core.saving import latest
from interp.nn import HookedModel
from interp.tasks import Task
from interp.training import Run, storage, zoo
from interp.training.card import Card

Edge = tuple[str, str]
CIRCUIT = "circuit.json"
_BY_HAND = "built by hand"


class _Record(Config):
    circuit: list[Edge]
    carriers: dict[str, list[Edge]]

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


class BuiltRun(Run):
    """A hand-built model with its task and its true `circuit`: a set of (source, destination).

    Sources are "embed" (token plus position), heads such as "L0H1" and MLPs such as "L0MLP".
    Destinations are head inputs such as "L1H0.q", MLPs and "logits". No other edge has any effect.

    >>> import interp as ip
    >>> sorted(ip.built.flipflop(ip.tasks.Automaton("flipflop")).circuit)
    [('L0H0', 'logits'), ('embed', 'L0H0.k'), ('embed', 'L0H0.v')]
    """

    def __init__(
        self,
        model: HookedModel,
        task: Task,
        circuit: Iterable[Edge],
        carriers: Mapping[str, Iterable[Edge]] = {},
        description: str = "",
    ) -> None:
        super().__init__(model, task)
        self.circuit = frozenset(circuit)
        self.carriers = {name: frozenset(edges) for name, edges in carriers.items()}
        self.description, self.trained_on = description, _BY_HAND

    def circuit_for(self, variable: str) -> frozenset[Edge]:
        """The true edges along which the two sides of `task.pairs(variable)` differ.

        Patching can find only these. The others are equal on both sides, as far as the answer
        depends on them.

        >>> import interp as ip
        >>> sorted(ip.built.dyck(ip.tasks.Dyck()).circuit_for("top"))
        [('L1H0', 'logits'), ('embed', 'L1H0.v')]
        """
        if variable not in self.carriers:
            raise unknown("circuit for the variable", variable, self.carriers)
        return self.carriers[variable]

    def _other_files(self) -> dict[str, bytes]:
        carriers = {name: sorted(edges) for name, edges in self.carriers.items()}
        record = _Record(circuit=sorted(self.circuit), carriers=carriers)
        return {CIRCUIT: record.to_bytes()}

    def _facts(self) -> dict[str, str]:
        built = f"{self.description} Its circuit has {len(self.circuit)} edges."
        return super()._facts() | {"built": built.strip()}


def load(
    folder: str | Path,
    task: Task | type[Task] | None = None,
    *,
    device: torch.device | str | None = None,
    allow_changed_task: bool = False,
) -> BuiltRun:
    """Open a saved hand-built run with its circuit. `ip.load` opens it as a plain `Run`.

    >>> import interp as ip, tempfile
    >>> run = ip.built.flipflop(ip.tasks.Automaton("flipflop"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     load(run.save(folder)).circuit == run.circuit
    True
    """
    run = zoo.load(folder, task, device=device, allow_changed_task=allow_changed_task)
    directory = zoo.find(folder).parent
    path = latest(directory / CIRCUIT)
    if run.trained_on != _BY_HAND or not path.is_file():
        raise ValueError(f"{folder} holds no hand-built run, so it has no circuit. Use ip.load.")
    try:
        record = _Record.model_validate(read_json(path))
    except ValidationError as error:
        raise ValueError(f"{path} does not describe a circuit. {explain(error)}") from None
    # The checksum is of the canonical form, so converted line endings do not count as damage.
    storage.verify_checksum(Card.read(directory / storage.CARD), path, record.to_bytes())
    return BuiltRun(run.model, run.task, record.circuit, record.carriers, run.description)
