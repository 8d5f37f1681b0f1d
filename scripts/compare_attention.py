"""What do windowed and kernel attention lose? python scripts/compare_attention.py OUT [SEEDS]

Trains each of four models on each of three tasks. Seed 0 gave the zoo's `cheap-TASK-MODEL`.
"""

import sys

import interp as ip

TASKS = {
    "dyck": ip.tasks.Dyck(k=4, depth=8, length=64),
    "flipflop": ip.tasks.Automaton("flipflop", length=64, weights=(30, 1, 1)),
    "induction": ip.tasks.Induction(length=64),
}
MODELS = {
    "full": {},
    "window": {"window": 8},
    "kernel": {"attention": "kernel"},
    "lstm": {"architecture": "lstm"},
}

if __name__ == "__main__":
    runs = ip.sweep(
        TASKS,
        {"model": MODELS, "seed": range(int(sys.argv[2]) if sys.argv[2:] else 3)},
        model={"n_layers": 2, "d_model": 32, "n_heads": 2, "attn_only": False},
        recipe=ip.Recipe(steps=1500, batch_size=16, lr=1e-2),
        out=sys.argv[1],
    )
    main = runs.map(lambda run: {"main metric": list(run.scores.values())[1]})
    print(main.table.round(4).to_string())
