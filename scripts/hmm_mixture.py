"""The figures on in-context learning as Bayesian inference in docs/reproductions.md.

Usage: python scripts/hmm_mixture.py    (about a minute on one core)
"""

import interp as ip

PROMPTS = 1000


def main():
    runs = [ip.load("hmm-mixture"), ip.load("hmm-mixture-lstm")]
    task, ngram = runs[0].task, ip.learners.NGram
    predictors = [*runs, ngram(5), ngram(3).in_context()]
    documents = task.sample(PROMPTS, seed=1)
    # One group that holds every position.
    print(ip.icl.side_by_side(predictors, documents, by="length", metric="kl"), end="\n\n")

    prompts = {
        "length 5": task.prompts(PROMPTS, 1),
        "unseen": task.prompts(PROMPTS, 1, "unseen concepts"),
    }
    print(ip.icl.side_by_side(predictors, prompts, by="examples", metric="kl"), end="\n\n")
    print(ip.icl.side_by_side(predictors, prompts, by="examples", metric="accuracy"), end="\n\n")
    informed = {"Bayes for the unseen concepts": task.unseen()}
    options = {"by": "examples", "metric": "accuracy", "task": task}
    print(ip.icl.side_by_side(informed, prompts["unseen"], **options), end="\n\n")
    # Twelve examples and a query, for every length.
    lengths = {
        f"length {k}": task.replace(length=13 * (k + 1) - 1).prompts(PROMPTS, 1, example_length=k)
        for k in (3, 5, 8)
    }
    print(ip.icl.side_by_side(runs, lengths, **options), end="\n\n")

    short = task.replace(length=16).sample(4000, seed=1)
    unsure = short.latents["posterior"].amax(2) < 0.8
    for run in runs:
        print(ip.probe(run, "posterior"), end="\n\n")
        print(ip.probe(run, "posterior", short, where=unsure), end="\n\n")


if __name__ == "__main__":
    main()
