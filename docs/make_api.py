"""Write reference/api.md from the docstrings: python docs/make_api.py"""

import dataclasses
import importlib
import inspect
import itertools
import pkgutil
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE_PATH = Path(__file__).parent / "reference" / "api.md"
# The page lists each package's `__all__`, and these classes that its functions take or return.
EXTRA_CLASSES = {
    "semx": [
        "semx.detection.options:SearchOptions",
        "semx.segmentation.options:SegmentOptions",
        "semx.metrics.report:DetectionReport",
        "semx.metrics.report:DetectionMetrics",
        "semx.metrics.error_analysis:FalsePositive",
        "semx.metrics.error_analysis:MissedObject",
        "semx.detection.trace:Trace",
        "semx.detection.trace:SolvedNetwork",
        "semx.features.dog_sift:DogSift",
    ],
    "semx.factors": [],
    "semx.inference": ["semx.inference.pgmpy_engines:BackendInference"],
    "semx.plots": [],
}
# Internal base classes, whose methods are listed with their direct subclass.
MIXIN_NAMES = {"CliqueMethods"}


def render_page() -> str:
    blocks = ["# API reference", "Generated from the docstrings by `python docs/make_api.py`."]
    for package, class_paths in EXTRA_CLASSES.items():
        module = importlib.import_module(package)
        members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        members |= {path.replace(":", "."): pkgutil.resolve_name(path) for path in class_paths}
        blocks += [f"## {package}", *render_docstring(module.__doc__)]
        for name, member in members.items():
            if inspect.isclass(member) or inspect.isfunction(member):
                blocks += render_member(name, member)
    return "\n\n".join(blocks) + "\n"


def render_member(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isfunction(member) or defines_constructor(member):
        yield f"```python\n{member.__name__}{format_parameters(member)}\n```"
    yield from render_docstring(member.__doc__)
    docstrings = dict(list_public_attributes(member)) if inspect.isclass(member) else {}
    if undocumented_members := [
        f"`{call_signature}`" for call_signature, docstring in docstrings.items() if not docstring
    ]:
        yield f"It also has {', '.join(undocumented_members)}."
    for call_signature, docstring in docstrings.items():
        if docstring:
            yield f"#### `{member.__name__}.{call_signature}`"
            yield from render_docstring(docstring)


def list_public_attributes(cls: type) -> Iterator[tuple[str, str | None]]:
    """Yield the signature and the docstring of each public method and property."""
    bases = [base for base in cls.__mro__[1:] if base.__name__ in MIXIN_NAMES]
    owners = [cls, *bases] if set(bases) & set(cls.__bases__) else [cls]
    for name, value in ChainMap(*map(vars, owners)).items():
        attribute = None if name.startswith("_") else getattr(cls, name, None)
        if inspect.isfunction(attribute) or inspect.ismethod(attribute):
            yield name + format_parameters(attribute), attribute.__doc__
        elif isinstance(attribute, property):
            yield name, value.__doc__


def defines_constructor(cls: type) -> bool:
    """Return False for errors, enumerations and protocols, whose constructors are inherited."""
    constructor_module = getattr(vars(cls).get("__init__"), "__module__", None)
    return dataclasses.is_dataclass(cls) or constructor_module == cls.__module__


def format_parameters(function: Any) -> str:
    """Return the names and defaults. The docstrings state the types in a more readable form."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def render_docstring(docstring: str | None) -> Iterator[str]:
    """Convert a numpydoc string to Markdown blocks."""
    text = inspect.cleandoc(docstring or "").replace("``", "`").replace("::\n", ":\n")
    # Unescaped, griffe reads a type in braces as a list of choices, and drops what follows it.
    for section in griffe.Docstring(text.replace(" : {", r" : \{")).parse("numpy", warnings=False):
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionAdmonition():
                yield from (f"*{section.title}*", section.value.description)
            case griffe.DocstringSectionExamples():
                code = "\n".join(example for _, example in section.value)
                yield from ("*Examples*", f"```\n{code}\n```")
            case _:
                yield f"*{section.kind.value.capitalize()}*"
                yield "\n".join(render_items(section.value))


def render_items(items: list[Any]) -> Iterator[str]:
    """Render a section's items as a list, merging adjacent ones that share a description."""
    groups = itertools.groupby(items, lambda item: (str(item.annotation or ""), item.description))
    for (annotation, description), group in groups:
        names = ", ".join(getattr(item, "name", "") for item in group)
        if not names:  # An exception, or a return value without a name.
            names, annotation = annotation, ""
        details = ". ".join(filter(None, [annotation, " ".join(description.split())]))
        yield f"- `{names}`" + (f": {details}" if details else "")


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
