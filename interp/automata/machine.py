"""The `Machine` type."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from jaxtyping import Int
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from torch import Tensor

from interp.automata import build, dot, equivalence, regex
from interp.automata.checks import check_fields, check_ids, symbol_ids
from interp.automata.scan import Scanner
from interp.core.config import explain
from interp.core.files import naming
from interp.core.saving import write_file

if TYPE_CHECKING:
    from interp.training import Run
    from interp.views.trace import Trace


class Machine(BaseModel):
    """A complete deterministic finite-state machine, frozen and serialisable.

    States, symbols and outputs are numbered by their place in `state_names`, `alphabet` and
    `output_names`. `transitions[state][symbol]` is the next state. A DFA or Moore machine has
    `state_outputs[state]`, a Mealy machine `edge_outputs[state][symbol]`, and a semiautomaton
    outputs its state.

    >>> parity = Machine.from_table([[0, 1], [1, 0]])
    >>> parity.run(torch.tensor([[1, 0, 1]]))
    tensor([[1, 1, 0]])
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)
    __slots__ = ("_tensors",)  # a slot is left out of comparisons, copies and pickles

    kind: Literal["semiautomaton", "dfa", "moore", "mealy"] = "semiautomaton"
    alphabet: tuple[str, ...]
    state_names: tuple[str, ...]
    transitions: tuple[tuple[int, ...], ...]
    start: int = 0
    output_names: tuple[str, ...] = ()
    state_outputs: tuple[int, ...] = ()
    edge_outputs: tuple[tuple[int, ...], ...] = ()

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ValueError(explain(error, type(self).model_fields)) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        implied = {"semiautomaton": self.state_names, "dfa": build.VERDICTS}.get(self.kind)
        if implied is not None:
            if self.output_names not in ((), implied):
                raise ValueError(f"The outputs of a {self.kind} are fixed: omit output_names.")
            object.__setattr__(self, "output_names", implied)
        check_fields(self)
        return self

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        start: Hashable | None = None,
        alphabet: Iterable[Any] | None = None,
        accepting: Iterable[Hashable] | None = None,
        outputs: Any = None,
        edge_outputs: Any = None,
    ) -> Self:
        """Build from `table[state][symbol]`: dicts, lists, an array or a tensor.

        `start` defaults to the first state. `accepting` states make a DFA, whose missing
        transitions reject; `outputs[state]` a Moore machine; `edge_outputs[state][symbol]` a
        Mealy machine.

        >>> Machine.from_table({"p": {"a": "q"}, "q": {"b": "p"}}, accepting=["p"]).state_names
        ('p', 'q', 'dead')
        """
        return cls(
            **build.from_table(
                table,
                start=start,
                alphabet=alphabet,
                accepting=accepting,
                outputs=outputs,
                edge_outputs=edge_outputs,
            )
        )

    @classmethod
    def from_step(
        cls,
        step: build.Step,
        start: Hashable,
        alphabet: Iterable[Any],
        *,
        states: Iterable[Hashable] = (),
        accepting: Callable[[Any], Any] | None = None,
        output: Callable[[Any], Any] | None = None,
        edge_output: Callable[[Any, Any], Any] | None = None,
        name: Callable[[Any], str] = str,
    ) -> Self:
        """Build from `step(state, symbol) -> state`, following it from `start`.

        `accepting(state)` makes a DFA, `output(state)` a Moore machine and
        `edge_output(state, symbol)` a Mealy machine. `states` fixes the numbering of those it
        lists, and `name(state)` their names.

        >>> Machine.from_step(lambda n, bit: (2 * n + bit) % 3, 0, [0, 1]).n_states
        3
        """
        return cls(
            **build.from_step(
                step,
                start,
                alphabet,
                states=states,
                accepting=accepting,
                output=output,
                edge_output=edge_output,
                name=name,
            )
        )

    @classmethod
    def from_generators(cls, generators: Any) -> Self:
        """Build the group of some permutations, given as a list or as a dict by symbol.

        The state is an arrangement of 0 to n-1, and generator `g` makes `new[i] = old[g[i]]`.

        >>> Machine.from_generators({"swap": [1, 0, 2], "turn": [1, 2, 0]}).n_states
        6
        """
        return cls(**build.from_generators(generators))

    @classmethod
    def from_regex(cls, pattern: str, alphabet: Iterable[Any] | None = None) -> Self:
        """Build the minimal DFA that accepts what `re.fullmatch(pattern, ...)` matches.

        `alphabet` defaults to the characters that the pattern spells out.

        >>> Machine.from_regex("(ab)*").accepts("abab")
        True
        """
        minimal = cls(**regex.from_regex(pattern, alphabet)).minimise()
        return cls(**dict(minimal) | {"state_names": [f"q{s}" for s in range(minimal.n_states)]})

    @classmethod
    def read(
        cls, path: str | Path, *, kind: str | None = None, separator: str | None = None
    ) -> Self:
        """Read a DOT file, as AALpy, LearnLib or `write` saves it: `Machine.read("m.dot")`.

        `kind` overrides the kind that the labels suggest. `separator=","` reads the label "a,b"
        as two symbols, and `separator=""` takes every label literally. Otherwise a label such as a
        list, a Boolean guard or a stack operation raises `ValueError`.
        """
        with naming(path):
            return cls(**dot.read(Path(path).expanduser(), kind, separator))

    def write(self, path: str | Path) -> None:
        """Save as DOT, `machine.write("m.dot")`, or as a diagram: .svg, .pdf or .png."""
        path = Path(path).expanduser()
        if (suffix := path.suffix.lower()[1:]) in ("svg", "pdf", "png"):
            from interp.views.machine_diagram import draw

            write_file(path, draw(self, suffix))
        else:
            write_file(path, dot.to_text(self))

    def save(self, path: str | Path) -> Path:
        """`write`, under the name that runs and results use. It returns the path."""
        self.write(path)
        return Path(path).expanduser()

    @property
    def n_states(self) -> int:
        """The number of states, reachable or not."""
        return len(self.state_names)

    @property
    def output_table(self) -> tuple[tuple[int, ...], ...]:
        """`[state][symbol]`: the id of the output after that transition, for every kind."""
        if not self.state_outputs:
            return self.edge_outputs or self.transitions
        return tuple(tuple(self.state_outputs[s] for s in row) for row in self.transitions)

    def run(self, ids: Int[Tensor, "*batch pos"]) -> Int[Tensor, "*batch pos"]:
        """Return the state after each symbol, on the device of `ids`.

        Ids outside the alphabet raise on a CPU. Elsewhere nothing waits for the device, so they
        go unchecked.

        >>> Machine.from_table([[0, 1], [1, 0]]).run(torch.tensor([1, 1, 1]))
        tensor([1, 0, 1])
        """
        check_ids(ids, len(self.alphabet))
        if ids.numel() == 0:
            return torch.empty_like(ids, dtype=torch.long)
        scanner, _ = self._on(ids.device)
        return scanner(ids.reshape(-1, ids.shape[-1])).view(ids.shape)

    def emit(
        self, ids: Int[Tensor, "*batch pos"], states: Int[Tensor, "*batch pos"] | None = None
    ) -> Int[Tensor, "*batch pos"]:
        """Return the id of the output after each symbol. Pass `states = run(ids)` if known.

        >>> Machine.from_table([[0, 1], [1, 0]], accepting=[0]).emit(torch.tensor([1, 1, 1]))
        tensor([0, 1, 0])
        """
        if states is None:
            states = self.run(ids)
        elif states.shape != ids.shape:
            raise ValueError(f"states has shape {list(states.shape)}, ids {list(ids.shape)}.")
        if self.kind == "semiautomaton" or states.numel() == 0:
            return states
        if self.kind == "mealy":
            before = torch.nn.functional.pad(states[..., :-1], (1, 0), value=self.start)
            states = before.mul_(len(self.alphabet)).add_(ids)
        _, outputs = self._on(ids.device)
        return outputs.index_select(0, states.flatten()).view(ids.shape)

    def encode(self, word: str | Iterable[Any]) -> Int[Tensor, "pos"]:
        """Return the ids of some symbols, given as a sequence, as "0110" or as "coin button"."""
        return torch.tensor(symbol_ids(word, self.alphabet), dtype=torch.long)

    def accepts(self, word: str | Iterable[Any]) -> bool:
        """Say whether the output after `word` is "accept": `machine.accepts("0110")`."""
        if not set(self.output_names) <= set(build.VERDICTS):
            raise ValueError(f"{self!r} does not accept or reject. Use emit() for its outputs.")
        if ids := symbol_ids(word, self.alphabet):  # for one word, a loop is quicker than tensors
            before = state = self.start
            for symbol in ids:
                before, state = state, self.transitions[state][symbol]
            edges = self.edge_outputs
            output = edges[before][ids[-1]] if edges else self.state_outputs[state]
            return self.output_names[output] == "accept"
        if self.kind not in ("dfa", "moore"):
            raise ValueError(f"{self!r} has no output on the empty string.")
        return equivalence.first_output(self) == "accept"

    def trace(self, word: str | Iterable[Any], model: Run | Iterable[Any] | None = None) -> Trace:
        """Mark the path of `word` on the diagram, and where a model first leaves it.

        `model` is a run, or its answer after each symbol.

        >>> Machine.from_table([[0, 1], [1, 0]]).trace("110", [1, 0, 1]).leaves_at
        2
        """
        from interp.views.trace import trace

        return trace(self, word, model)

    def minimise(self) -> Self:
        """Return the smallest machine of this kind with the same outputs on every input.

        >>> Machine.from_table([[1], [2], [1]], accepting=[1]).minimise().n_states
        2
        """
        return type(self)(**equivalence.minimise(self))

    def counterexample(self, other: Machine) -> tuple[str, ...] | None:
        """Return a shortest input after which the outputs differ, or None if there is none.

        Symbols and outputs are matched by name, so the kinds may differ. The empty input, `()`,
        counts between DFAs and Moore machines, and between two semiautomata.

        >>> Machine.from_regex("a*").counterexample(Machine.from_regex("a{0,2}"))
        ('a', 'a', 'a')
        """
        if not isinstance(other, Machine):
            raise TypeError(f"Compare with a Machine, such as catalogue('parity'), not {other!r}.")
        return equivalence.counterexample(self, other)

    def is_solvable(self) -> bool:
        """Say whether every group in the transition semigroup is solvable.

        If so, a transformer of constant depth can track the state at any length.

        >>> Machine.from_generators([[1, 2, 3, 4, 0], [1, 0, 2, 3, 4]]).is_solvable()
        False
        """
        from interp.automata.solvability import is_solvable

        return is_solvable(self.transitions)

    def __repr__(self) -> str:
        symbols = " ".join(map(repr, self.alphabet[:8])) + " ..." * (len(self.alphabet) > 8)
        return f"<Machine: {self.n_states:,}-state {self.kind} over {symbols}>"

    __str__ = __repr__

    def _repr_svg_(self) -> str | None:
        from interp.views.machine_diagram import draw, fits

        return draw(self).decode() if fits(self) else None

    def _on(self, device: torch.device) -> tuple[Scanner, Tensor]:
        if not hasattr(self, "_tensors"):
            object.__setattr__(self, "_tensors", {})
        cache = object.__getattribute__(self, "_tensors")
        if device not in cache:
            table = torch.tensor(self.transitions, device=device)
            outputs = torch.tensor(self.edge_outputs or self.state_outputs, device=device)
            cache[device] = Scanner(table, self.start), outputs.flatten()
        return cache[device]
