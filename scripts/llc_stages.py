"""The learning coefficient at every checkpoint of `regression-stages`, in about four minutes.

    python scripts/llc_stages.py [FIGURE]

One step size serves every checkpoint, so that the sampler does not change along the curve.
"""

import sys

import interp as ip


def coefficient(run):
    found = ip.llc(run, step_size=1e-4, settle=True)
    print(f"{run.step:>6} {found.estimate:7.2f}  control {found.control:6.2f}  {found.status}")
    return found


if __name__ == "__main__":
    curves = ip.over_checkpoints(ip.load("regression-stages"), coefficient, errors="gap")
    print(curves.table.to_string())
    if sys.argv[1:]:
        curves.save(sys.argv[1])
