"""A mechanistic-interpretability workbench in which every answer can be checked.

>>> import interp as ip
>>> run = ip.load("dyck")
>>> run.evaluate(run.task.sample(16)).metrics["close_accuracy"] > 0.99
True
"""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
