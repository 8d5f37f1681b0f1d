"""Small tasks that between them take every path through the built-in `draw` methods."""

import torch

import interp as ip
from interp import tasks

ODD_ONES = ip.Machine.from_regex("0*1(0|10*1)*")
ROWS = torch.arange(40.0).view(20, 2).sin()

ON_DEVICE = {
    "dyck": tasks.Dyck(k=2, depth=3, length=8),
    "balanced": tasks.Balanced(length=8),
    "automaton": tasks.Automaton("S3", length=24),
    "weighted": tasks.Automaton("parity", length=4, weights=(1, 3), scratchpad=True),
    "linear": tasks.LinearRegression(d=2, points=4, pool=4, noise=0.5),
    "paired": tasks.LinearRegression(d=2, points=4, layout="paired", distribution="uniform"),
    "sparse": tasks.SparseRegression(d=3, points=4, covariance=(1, 2, 3), active=2),
    "tree": tasks.TreeRegression(d=2, points=4, depth=2),
    "relu": tasks.ReLURegression(d=2, points=4, hidden=3),
    "induction": tasks.Induction(symbols=5, length=8),
    "modular": tasks.ModularAddition(p=7),
    "hmm": tasks.HMMMixture(concepts=2, length=6, entities=2, properties=2),
    "pcfg": tasks.PCFG(length=5),
}
ON_HOST = {
    "whole": tasks.Dyck(k=2, depth=3, length=24, complete=True),
    "membership": tasks.Automaton(ODD_ONES, length=6, predict="membership"),
    "strings": tasks.LabelledStrings(["ab", "abb", "b", "ba"], ["x", "y", "y", "x"]),
    "table": tasks.Table(ROWS, ROWS.sum(1)),
}
TASKS = ON_DEVICE | ON_HOST
