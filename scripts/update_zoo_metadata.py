"""Write the weights' checksum and the task's fingerprint into each run.json of the model zoo.

Run it after replacing a model's weights by any means other than `run.save`:

    python scripts/update_zoo_metadata.py [NAME ...]

No weights file is modified. An existing task fingerprint is kept, because it is what detects an
accidental change to a built-in task.
"""

from pathlib import Path

import tyro

from interp.core.saving import write_file
from interp.tasks.renumbered import plain
from interp.training import storage
from interp.training.card import Card
from interp.training.task_fingerprint import TaskFingerprint

MODELS = Path(__file__).parents[1] / "models"


def update_metadata(directory: Path) -> None:
    card = Card.read(directory / storage.CARD)
    checksum = storage.compute_checksum((directory / storage.WEIGHTS).read_bytes())
    fingerprint = card.task_fingerprint or TaskFingerprint.from_task(plain(card.task.build()))
    card = card.replace(
        version=Card.model_fields["version"].default,
        checksums={storage.WEIGHTS: checksum},
        task_fingerprint=fingerprint,
    )
    write_file(directory / storage.CARD, card.as_bytes())


def main(names: tuple[str, ...] = (), /) -> None:
    """Update the named models, by default all."""
    for name in names or [path.parent.name for path in MODELS.glob(f"*/{storage.CARD}")]:
        update_metadata(MODELS / name)


if __name__ == "__main__":
    tyro.cli(main)
