"""`Verification`, and the phrases that all its sentences share."""

import dataclasses
import os
import textwrap

from ..._utils.text import counted


@dataclasses.dataclass
class Verification:
    """What `verify()` found. `str()` gives the text that it prints.

    Attributes:
        findings: One sentence or a few for each fault: what differs, where, the likely cause and the cure.
        compared: The comparisons that were made.
        not_compared: What could not be compared, and why.
        notes: What `verify` changed in its own runs to make them comparable.
    """

    __module__ = "devshim"

    findings: list[str] = dataclasses.field(default_factory=list)
    compared: list[str] = dataclasses.field(default_factory=list)
    not_compared: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no finding. A program that takes no step has one."""
        return not self.findings

    def __str__(self) -> str:
        sections = {
            "Findings": self.findings,
            "Compared": self.compared,
            "Not compared": self.not_compared,
            "Notes": self.notes,
        }
        lines = [f"devshim verify: {counted(len(self.findings), 'finding') if self.findings else 'no findings'}"]
        for title, sentences in sections.items():
            if sentences:
                lines += ["", f"{title}:", *(textwrap.indent(f"- {sentence}", "    ")[2:] for sentence in sentences)]
        return "\n".join(lines)


def add_once(sentences: list[str], sentence: str) -> None:
    if sentence not in sentences:
        sentences.append(sentence)


def with_relative_paths(sentence: str) -> str:
    """Name the files in the current folder as the user would type them."""
    folder = os.path.join(os.getcwd(), "")
    return sentence if folder == os.sep else sentence.replace(f" {folder}", " ").replace(f"({folder}", "(")


def percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else f"{100 * fraction:.0f}%"
