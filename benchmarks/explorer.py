"""The explorer's redraw in JupyterLab and Chromium, from the user's event to the painted frame."""

import statistics
from functools import partial

from tests.browser.lab import ExplorerView, notebook_of

TARGET_MS = 200
ROUNDS = 9
CELLS = {
    "dyck": 'ip.explore(ip.load("dyck"))',
    "gridworld": 'ip.explore(ip.load("gridworld"))',
    "regression": 'ip.explore(ip.load("regression"))',
    "linear-attention": 'ip.explore(ip.load("linear-attention"))',
    "dyck, 128 tokens, all rows": 'ip.explore(ip.load("dyck"), length=128, lens=True, probe="top")',
    "dyck's size, with checkpoints": 'task = ip.load("dyck").task\n'
    "ip.explore(ip.train(task, steps=64, batch_size=4, checkpoints=24, progress=False))",
}


def moves(view):
    """By name, the moves that a view has. Each takes the number of the round."""
    heads = [name.split()[1] for name in view.part("switch").all_text_contents() if "H" in name]

    def slide(name, key, _):
        return view.slide(name, key)

    if view.part("step").count():
        return {"checkpoint": partial(slide, "step", "ArrowLeft")}
    found = {"sample": lambda _: view.click("Sample")}
    if len(heads) > 1:
        found["enlarge a head"] = lambda i: view.click(f"Enlarge {heads[i % len(heads)]}")
    found["switch a head"] = lambda i: view.click(f"Switch {heads[i % len(heads)]}")
    if view.part("input").count():
        symbols = view.part("input").locator("input").input_value().split()
        found["type"] = lambda i: view.type(" ".join(symbols[: -1 - i]))
    else:
        found["noise"] = partial(slide, "noise", "ArrowRight")
        found["GD steps"] = partial(slide, "gd_steps", "ArrowRight")
        found["examples"] = partial(slide, "examples", "ArrowLeft")
    return found


def run():
    with notebook_of("import interp as ip", *CELLS.values()) as notebook:
        notebook.run(0)
        for index, model in enumerate(CELLS, 1):
            notebook.run(index)
            for name, move in moves(ExplorerView(notebook, index)).items():
                times = [move(i) for i in range(ROUNDS)]
                median, worst = round(statistics.median(times)), round(max(times))
                measured = {"median ms": median, "worst ms": worst, "target ms": TARGET_MS}
                yield {"model": model, "move": name, **measured}
            notebook.select(index)
            notebook.command("notebook:clear-cell-output")
