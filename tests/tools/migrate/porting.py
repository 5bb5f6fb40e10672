"""What the tests of `devshim migrate` share. LibCST is imported late, so that a test without it is skipped."""

import textwrap

HEADER = """\
import os, random
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
import devshim
__all__ = ["dist", "F", "nn", "DataLoader"]
"""


def port(source, header=HEADER):
    """Return the ported text, and the notes as (line, name) pairs. A second run must change nothing."""
    from devshim._tools.migrate.script import port_script

    content = (header + textwrap.dedent(source)).encode()
    first = port_script(content, "f.py", new_line_numbers=False)
    ported = first.content or content
    compile(ported, "f.py", "exec")
    assert port_script(ported, "f.py", new_line_numbers=False).content is None
    notes = [note.split(":", 3)[1:3] for note in first.notes]
    return ported.decode().removeprefix(header), {
        (int(line) - header.count("\n"), name.strip()) for line, name in notes
    }
