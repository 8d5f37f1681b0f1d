"""Export a finished run with float16 weights, as the zoo stores its larger models.

Usage: python -m scripts.gpu_export RUN_DIRECTORY OUTPUT_DIRECTORY

`ip.load` converts the weights back to float32. The stored scores are those of the rounded weights.
"""

import argparse
from pathlib import Path

import torch

import interp as ip
from interp.training import storage


def export_float16(run_directory, output_directory):
    """Save a float16 copy of the run in `output_directory`, and return that copy."""
    run = ip.load(run_directory)
    if not run.finished:
        raise ValueError(f"The run in {run_directory} stopped at step {run.step}. Resume it first.")
    weights = {name: weight.half() for name, weight in run.model.weights().items()}
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise ValueError(f"{name} exceeds {torch.finfo(torch.float16).max}, float16's maximum.")
    run.model.load_weights(weights)
    run.scores = run.evaluate().metrics
    output_directory = run.save(output_directory)
    with storage.claim(output_directory, replace=True, ways_out=""):
        card, tensors = storage.read(output_directory)
        storage.write(output_directory, card, tensors | weights, {})
    return ip.load(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    print(export_float16(**vars(parser.parse_args())))
