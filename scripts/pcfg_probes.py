"""The figures for the zoo's `pcfg` in docs/reproductions.md.

Usage: python scripts/pcfg_probes.py
"""

import pandas as pd

import interp as ip

SENTENCES = 2000


def main():
    run = ip.load("pcfg")
    batch = run.task.sample(SENTENCES, seed=2)
    shown = run.task.unmasked(batch)
    print(ip.masked_prediction(run, batch), end="\n\n")
    print(trees := ip.parse_probe(run, batch=shown), end="\n\n")
    site = trees.best
    print(ip.parse_probe(run, batch=shown, sites=site, method="mlp"), end="\n\n")
    print(ip.structural_probe(run, batch=shown, sites=site, depths="depth"), end="\n\n")

    spans, tables = shown.latents["spans"], {}
    for words in (2, 3, 4, 5, 10):
        for method in ("linear", "mlp"):
            options = {"offsets": (0, words - 1), "method": method}
            tables[words, method] = ip.probe(
                run, spans[..., words - 1], shown, site, **options
            ).table
    # Here token_position has the span's four words and one on each side, as a local rule would.
    around = ip.probe(run, spans[..., 3], shown, site, offsets=range(-1, 5), method="mlp")
    tables[4, "mlp, six positions"] = around.table
    print(pd.concat(tables).droplevel("site").round(3).to_string())


if __name__ == "__main__":
    main()
