"""Writes `api.md` from the public docstrings. Run it after you change one: python docs/make_api.py"""

import inspect
import re
import textwrap
from pathlib import Path

import devshim
import devshim.testing

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API

<!-- make_api.py generates this page from the docstrings. -->

Every call works without `spawn`, in a world of one. Where all ranks must make a call, they make it in the same order.
A *nest* is any mix of lists, tuples, namedtuples, mappings, deques, dataclasses, `SimpleNamespace`s and registered
torch pytrees, at most 200 deep. The examples assume `import os, torch, devshim`, and run on one CPU rank.
[Launching](launching.md#variables) lists the environment variables."""
CORE = ["to_device", "spawn", "reduce", "mark_step", "save", "loader"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))


def section_as_markdown(title, body):
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title == "Returns":
        return f"**Returns:** {body}"
    entries = re.sub(r"^(\S+):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n{entries}"


def docstring_as_markdown(value):
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", inspect.getdoc(value), flags=re.M)
    return [text.strip(), *map(section_as_markdown, sections[::2], sections[1::2])]


def describe(name, value, heading="###"):
    if not inspect.isclass(value):
        shown = name if isinstance(value, property) else name + signature(value)
        return [f"{heading} `{shown}`", *docstring_as_markdown(value)]
    blocks = [f"{heading} `{name}`", *docstring_as_markdown(value)]
    for member_name, member in vars(value).items():
        if not member_name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            blocks += describe(f"{name}.{member_name}", member, heading + "#")
    return blocks


def error_table(errors):
    rows = ["| name | is a | meaning |", "|---|---|---|"]
    for name, cls in errors.items():
        bases = ", ".join(f"`{base.__name__}`" for base in cls.__bases__)
        rows.append(f"| `{name}` | {bases} | {inspect.getdoc(cls)} |")
    return "\n".join(rows)


def render():
    public = {name: getattr(devshim, name) for name in devshim.__all__}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    errors = {name: cls for name, cls in classes.items() if issubclass(cls, Exception)}
    groups = {
        "Core functions": {name: public[name] for name in CORE},
        "Other functions": {name: value for name, value in public.items() if name not in [*CORE, *classes]},
        "Classes": {name: cls for name, cls in classes.items() if name not in errors},
        "`devshim.testing`": {f"testing.{name}": getattr(devshim.testing, name) for name in devshim.testing.__all__},
    }
    blocks = [INTRODUCTION]
    for title, members in groups.items():
        blocks.append(f"## {title}")
        for name, value in members.items():
            blocks += describe(name, value)
    blocks += ["## Errors", "A wrong argument is a plain `ValueError` or `TypeError`.", error_table(errors)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
