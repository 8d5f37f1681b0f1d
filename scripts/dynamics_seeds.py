"""When induction heads form, and when modular addition generalises, for several seeds.

Usage: python scripts/dynamics_seeds.py induction|grokking [seeds] [--weight-decay W]
"""

import argparse

import pandas as pd

import interp as ip


def induction(seed, **changes):
    run = ip.retrain("induction", seed=seed, checkpoints=[*range(10, 800, 10)], **changes)
    batch, heads = run.task.sample(256), ip.lm.induction_heads(run, length=12)
    curves = ip.over_checkpoints(
        run,
        lambda then: {
            "matching": ip.lm.induction_heads(then, length=12).table["prefix matching"].max(),
            **then.evaluate(batch).metrics,
        },
    )
    circuit = ip.find_circuit(run, run.task.pairs("source", length=24), faithfulness=0.9)
    return {
        "accuracy": run.scores["accuracy"],
        "matching": heads.table["prefix matching"].max(),
        "matching halfway": curves.halfway("matching"),
        "in-context halfway": curves.halfway("in_context_score"),
        "strongest edge between heads": next(
            (f"{a} to {b}" for a, b in circuit.edges if a != "embed" and b != "logits"), None
        ),
    }


def grokking(seed, **changes):
    run = ip.retrain("grokking", seed=seed, checkpoints=[*range(50, 4000, 50)], **changes)
    curves, found = ip.over_checkpoints(run, lambda then: then.evaluate().metrics), ip.fourier(run)
    return {
        "test accuracy": run.scores["test_accuracy"],
        "train reaches 99%": curves.reaches("train_accuracy", 0.99),
        "test reaches 99%": curves.reaches("test_accuracy", 0.99),
        "frequencies": found.frequencies,
        **found.losses["model"][["restricted", "excluded"]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["induction", "grokking"])
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--weight-decay", type=float)
    given = parser.parse_args()
    changes = {} if given.weight_decay is None else {"weight_decay": given.weight_decay}
    study = {"induction": induction, "grokking": grokking}[given.model]
    rows = {seed: study(seed, progress=False, **changes) for seed in given.seeds}
    print(pd.DataFrame.from_dict(rows, orient="index").rename_axis("seed").to_string())


if __name__ == "__main__":
    main()
