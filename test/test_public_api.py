"""What programs may rely on. `python test/test_public_api.py` prints the list: lines may be added, never lost."""

import ast
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import autograd_lib
import curv
from curv._critical.result import BatchSizes, ParameterSizes
from curv._curvature.density import Density
from curv._curvature.operator import Diagonal
from curv._linalg.lanczos import Eigenpairs
from curv._tune.result import Branch, Cost, Tuning

RETURNED = [BatchSizes, ParameterSizes, Density, Diagonal, Eigenpairs]  # not exported, but their members are public
RETURNED += [Tuning, Cost, Branch]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def describe(name, value, constructible=True):
    yield name + (signature(value) if constructible else "")
    if not inspect.isclass(value):
        return
    members = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    members.update(*(vars(base) for base in value.__mro__ if base.__module__.startswith("curv")))
    for member in sorted(members):
        if not member.startswith(("_", "on_")):
            attribute = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(attribute) if inspect.isfunction(attribute) else "")


def public_api():
    results = {"Block", "Report", "Estimate", "Operator", "CurvError"}
    lines = [
        line for name in curv.__all__ for line in describe(f"curv.{name}", getattr(curv, name), name not in results)
    ]
    lines += [line for kind in RETURNED for line in describe(kind.__name__, kind, False)]
    lines += [f"curv.{name}.MonitorCallback{signature(getattr(curv, name).MonitorCallback)}" for name in FRAMEWORKS]
    lines += [f"curv.huggingface.tune{signature(curv.huggingface.tune)}"]
    functions = {name: getattr(autograd_lib, name) for name in autograd_lib.__all__}
    return lines + [f"autograd_lib.{name}{signature(value)}" for name, value in functions.items() if callable(value)]


FRAMEWORKS = "huggingface", "lightning"


def test_names_and_signatures_are_pinned():
    assert public_api() == (Path(__file__).parent / "public_api.txt").read_text().splitlines()


def parameters_in(line):
    """`(name, positional, keyword)` of a line of the list. The last two map names to defaults, as text."""
    name, bracket, rest = line.partition("(")
    args = ast.parse(f"def f({rest or ')'}: ...").body[0].args
    ordered = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults

    def named(arguments, values):
        return {argument.arg: value and ast.unparse(value) for argument, value in zip(arguments, values, strict=True)}

    starred = {star: "" for star, present in (("*", args.vararg), ("**", args.kwarg)) if present}
    return name + bracket, named(ordered, defaults), named(args.kwonlyargs, args.kw_defaults) | starred


def accepts(now, released):
    """Whether each call of the `released` line means the same under the line `now`."""
    (name, positional, keyword), (old_name, old_positional, old_keyword) = map(parameters_in, (now, released))
    new, old = positional | keyword, old_positional | old_keyword
    return (
        name == old_name
        and list(positional)[: len(old_positional)] == list(old_positional)
        and all(key in new and default in (None, new[key]) for key, default in old.items())
        and all(new[key] is not None for key in new.keys() - old.keys())
    )


def test_released_signatures_are_still_accepted():
    now = {line.partition("(")[0]: line for line in public_api()}
    released = (Path(__file__).parent / "fixtures/public-api-0.1.txt").read_text().splitlines()
    assert [line for line in released if not accepts(now.get(line.partition("(")[0], ""), line)] == []


def test_a_broken_signature_is_noticed():
    released = "f(a, b=1, *, c=2)"
    assert accepts("f(a=0, b=1, c=2, *, d=3)", released)
    broken = ["f(b, a=1, *, c=2)", "f(a, *, b=1, c=2)", "f(a, b=1)", "f(a, b=1, *, c=3)", "f(a, b=1, *, c=2, d)", "f"]
    assert not any(accepts(line, released) for line in broken)


def test_import_loads_no_logger_or_framework():
    heavy = {"wandb", "tensorboard", "plotly", "matplotlib", "scipy", "transformers", "lightning"}
    code = f"import sys, curv; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


if __name__ == "__main__":
    print("\n".join(public_api()))
