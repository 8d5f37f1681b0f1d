"""Machines against aalpy, models that are built from them, and machines extracted from models."""

import contextlib
import random
import tempfile
from functools import partial
from pathlib import Path

import torch
from aalpy import SUL, Dfa, Oracle, run_Lstar
from aalpy.utils import bisimilar, load_automaton_from_file, save_automaton_to_file

import interp as ip
from benchmarks.cases import DEVICE, Case, equal, measure, zoo

LETTERS = "abcd"


def table(n):
    """Random moves, and a cycle on the first letter so that every state is reached."""
    rng = random.Random(0)
    return [[(state + 1) % n, *rng.choices(range(n), k=len(LETTERS) - 1)] for state in range(n)]


def ours(moves):
    return ip.Machine.from_table(moves, alphabet=LETTERS, accepting=range(0, len(moves), 3))


def theirs(moves):
    rows = (dict(zip(LETTERS, map("s{}".format, row), strict=True)) for row in moves)
    return Dfa.from_state_setup({f"s{i}": (i % 3 == 0, row) for i, row in enumerate(rows)})


def both(n):
    return ours(table(n)), theirs(table(n))


def minimised(moves):
    machine = theirs(moves)
    machine.minimize()
    return machine


def same_size(machine, other):
    equal(machine.n_states, other.size)


def against_aalpy(folder):
    versus = partial(Case, unit="states", sizes=(120, 1200), baseline="aalpy", agree=same_size)
    yield versus("Machine.from_table", ours=ours, data=table, theirs=theirs)
    yield versus(
        "from_table and minimise",
        sizes=(12, 120),
        ours=lambda moves: ours(moves).minimise(),
        data=lambda n: table(n // 2) * 2,
        theirs=minimised,
    )
    yield versus(
        "counterexample, of equal machines",
        ours=lambda twins: twins[0][0].counterexample(twins[1][0]) is None,
        data=lambda n: (both(n), both(n)),
        theirs=lambda twins: bisimilar(twins[0][1], twins[1][1]),
        agree=equal,
    )

    def written(n):
        ours(table(n)).write(folder / "given.dot")
        return folder / "given.dot"

    load = partial(load_automaton_from_file, automaton_type="dfa")
    yield versus("Machine.read", ours=ip.Machine.read, data=written, theirs=load)
    yield versus(
        "write, as DOT",
        ours=lambda pair: pair[0].write(folder / "ours.dot"),
        data=both,
        theirs=lambda pair: quietly(save_automaton_to_file, pair[1], folder / "theirs"),
        agree=lambda *_: equal(
            ip.Machine.read(folder / "ours.dot").counterexample(
                ip.Machine.read(folder / "theirs.dot")
            ),
            None,
        ),
    )
    machine, dfa = both(120)

    def words(n):
        ids = torch.randint(len(LETTERS), (n, 1000), generator=torch.Generator().manual_seed(0))
        return ids.to(DEVICE), [[LETTERS[i] for i in word] for word in ids.tolist()]

    yield Case(
        "emit, 120 states",
        "words of 1,000",
        (1, 100, 1000),
        lambda given: machine.emit(given[0]),
        words,
        "aalpy",
        lambda given: [dfa.execute_sequence(dfa.initial_state, word) for word in given[1]],
        lambda ids, answers: equal(ids.bool().tolist(), answers),
    )
    yield Case(
        "run, 120 states", "words of 1,000", (1, 100, 1000), lambda g: machine.run(g[0]), words
    )
    text = partial(Case, unit="symbols", sizes=(100, 1000), data=lambda n: LETTERS * (n // 4))
    yield text(
        "accepts, 120 states",
        ours=machine.accepts,
        baseline="aalpy",
        theirs=lambda word: dfa.execute_sequence(dfa.initial_state, word)[-1],
        agree=equal,
    )
    yield text("encode, 120 states", ours=machine.encode)
    yield text("trace, 120 states", ours=machine.trace)
    yield Case(
        "write, as SVG",
        "states",
        (4, 40),
        lambda machine: machine.write(folder / "machine.svg"),
        lambda n: ours(table(n)),
    )


def constructions():
    def symmetric(n):
        return ip.Machine.from_generators([[1, 0, *range(2, n)], [*range(1, n), 0]])

    def remainders(n):
        return ip.Machine.from_step(lambda state, bit: (2 * state + bit) % n, 0, [0, 1])

    def regex(n):
        return ip.Machine.from_regex("(0|1)*1" + "(0|1)" * (n.bit_length() - 2))

    yield Case("Machine.from_step", "states", (120, 1200), remainders)
    yield Case("Machine.from_regex", "states", (128, 1024), regex)
    yield Case("Machine.from_generators", "points, so 120 / 720 states", (5, 6), symmetric)
    yield Case("is_solvable", "points", (5, 6), lambda n: symmetric(n).is_solvable())
    yield Case(
        "catalogue, every name, once built",
        "",
        (len(ip.automata.names()),),
        lambda _: [ip.automata.catalogue(name) for name in ip.automata.names()],
    )


def by_hand(folder):
    def automaton(name):
        return partial(ip.tasks.Automaton, name)

    long = partial(Case, unit="as the length", sizes=(100, 1000))
    yield long("built.counter", ours=ip.built.counter, data=automaton("C5"))
    yield long("built.flipflop", ours=ip.built.flipflop, data=automaton("flipflop"))
    yield long("built.dyck", ours=ip.built.dyck, data=lambda n: ip.tasks.Dyck(length=n))
    yield long("built.prefix_scan, S3", ours=ip.built.prefix_scan, data=automaton("S3"))

    def scan(length):
        return ip.built.prefix_scan(ip.tasks.Automaton("S3", length))

    yield long("built.disguise, the same", ours=ip.built.disguise, data=scan)
    yield long(
        "built.load, the same", ours=ip.built.load, data=lambda n: scan(n).save(folder / str(n))
    )
    descent = partial(ip.built.gradient_descent, ip.tasks.LinearRegression(), lr=0.5)
    yield Case("built.gradient_descent", "steps", (3, 30), descent)


class Model(SUL):
    """A whole word takes one forward pass."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def query(self, word):
        return self.run.outputs(torch.tensor([word]))[0].argmax(1).tolist()

    pre = post = step = None


def quietly(function, *arguments):
    with contextlib.redirect_stdout(None):
        return function(*arguments)


class Samples(Oracle):
    """Tests a hypothesis on as many symbols as we do, which the model reads in one batch."""

    def __init__(self, model, symbols):
        task = model.run.task
        super().__init__(list(range(len(task.vocabulary))), model)
        words = task.sample(symbols // task.length).inputs
        self.tests = list(
            zip(words.tolist(), model.run.outputs(words).argmax(2).tolist(), strict=True)
        )

    def find_cex(self, hypothesis):
        for word, answers in self.tests:
            if hypothesis.execute_sequence(hypothesis.initial_state, word) != answers:
                return word
        return None


def lstar(run):
    oracle = Samples(Model(run), 2**15)
    options = {"cache_and_non_det_check": False, "print_level": 0}
    return run_Lstar(oracle.alphabet, oracle.sul, oracle, "mealy", **options)


def extraction():
    yield Case(
        "extract_automaton, a counter, reading three times aalpy's test symbols",
        "states",
        (12, 120),
        lambda run: ip.extract_automaton(run).machine,
        lambda n: ip.built.counter(ip.tasks.Automaton(f"C{n}", 256)).to(DEVICE),
        "aalpy's L*",
        lstar,
        same_size,
    )
    grid = zoo("gridworld")
    for method in ("lstar", "clusters"):
        extract = partial(ip.extract_automaton, grid, method)
        work = f"extract_automaton, gridworld, {method}"
        yield Case(work, "symbols", (3277, 32_768), lambda n, f=extract: f(symbols=n))
    failures = partial(ip.find_failures, zoo("dyck"))
    yield Case("find_failures, dyck", "tokens", (52_429, 524_288), lambda n: failures(tokens=n))

    def scan(length):
        return ip.built.prefix_scan(ip.tasks.Automaton("A5", length)).to(DEVICE)

    for tool in (ip.extract_automaton, ip.find_failures):
        yield Case(f"{tool.__name__}, the prefix scan of A5", "as the length", (16,), tool, scan)


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(against_aalpy(Path(folder)))
        yield from measure(constructions())
        yield from measure(by_hand(Path(folder)))
    yield from measure(extraction())
