"""Every public name is documented, with its shapes and an example that the suite runs."""

import doctest
import functools
import importlib
import inspect
import pkgutil
import re

import interp as ip

MODULES = [ip, ip.tasks, ip.learners, ip.built, ip.automata, ip.nn, ip.icl, ip.lm]
# One reads another program's folder, and the other takes seconds. Each has tests of its own.
SKIPPED = {"interp.import_run", "interp.report"}
BARE_TENSOR = re.compile(r"""Tensor\b(?!, ['"])""")  # with no shape from jaxtyping
SHAPE = re.compile(r"\[[\w.*+]+(, [\w.*+]+)*\]|shape")


def exported():
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in MODULES
        for name in module.__all__
    }


def callables():
    return {name: each for name, each in exported().items() if callable(each)}


def ours(thing):
    return thing.__module__.startswith("interp.")


def classes():
    """The exported classes, every kind of result, and their bases."""
    for module in pkgutil.walk_packages(ip.__path__, "interp."):
        if module.name != "interp.__main__":
            importlib.import_module(module.name)
    results = [ip.Result]
    for kind in results:
        results += kind.__subclasses__()
    found = [*results, *filter(inspect.isclass, exported().values())]
    return {base for kind in filter(ours, found) for base in kind.__mro__ if ours(base)}


def members():
    """Each public method or property, with its docstring or that of what it overrides."""
    found = {}
    for kind in classes():
        for name, member in vars(kind).items():
            if not name.startswith("_") and (function := function_of(member)):
                versions = (vars(base).get(name) for base in kind.__mro__)
                docs = (each.__doc__ for each in versions if function_of(each))
                found[f"{kind.__name__}.{name}"] = function, next(filter(None, docs), "")
    return found


def function_of(member):
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    member = getattr(member, "__func__", member)
    return member if inspect.isfunction(member) else None


def own_doc(thing):
    """Not an inherited docstring, nor the signature that a dataclass makes up."""
    doc = (vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__) or ""
    return "" if doc.startswith(f"{thing.__name__}(") else doc


def lacks_shapes(thing, doc):
    annotations = inspect.get_annotations(inspect.unwrap(thing)).values()
    prose = doc.partition(">>>")[0]
    return any(BARE_TENSOR.search(str(each)) for each in annotations) and not SHAPE.search(prose)


def examples(thing):
    return doctest.DocTestParser().get_examples(own_doc(thing))


def test_every_public_module_function_and_class_has_a_docstring():
    public = [*MODULES, *callables().values(), *(k for k in classes() if k.__name__[0] != "_")]
    assert not [each.__name__ for each in public if not own_doc(each)]


def test_every_public_method_has_a_docstring():
    # A task's attributes are described in Task, and a result's table in its class's docstring.
    described = {*ip.Task.__class_vars__, "table", "settings"}
    missing = [name for name, (_, doc) in members().items() if not doc]
    assert not sorted(name for name in missing if name.partition(".")[2] not in described)


def test_every_public_function_and_class_has_an_example_that_runs():
    assert not [name for name, each in callables().items() if not examples(each)]
    skipped = {
        name
        for name, each in callables().items()
        if any(doctest.SKIP in example.options for example in examples(each))
    }
    assert skipped == SKIPPED


def test_tensors_have_their_shapes_in_the_annotation_or_the_docstring():
    public = {name: (each, own_doc(each)) for name, each in callables().items()} | members()
    assert not sorted(name for name, (each, doc) in public.items() if lacks_shapes(each, doc))


def test_a_tensor_without_a_shape_is_noticed():
    def double(x: "Tensor") -> "Float[Tensor, 'pos']": ...

    assert lacks_shapes(double, "Twice x.\n\n>>> double(x)[0]")
    assert not lacks_shapes(double, "Twice x [pos].")
