"""Masked-word prediction on the sentences of a probabilistic context-free grammar."""

from interp.tasks.pcfg.task import PCFG

__all__ = ["PCFG"]
