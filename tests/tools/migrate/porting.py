"""What the tests of `devshim migrate` share. The tool is imported late, so that a test without its extra is skipped."""

import textwrap

HEADER = """\
import os, random
import numpy as np
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.data import DataLoader
import devshim
"""


def port(source, header=HEADER):
    """Return the ported text, and the notes as (line, message) pairs. A second run must change nothing."""
    from devshim._tools.migrate.port import port

    ported, notes = port(header + textwrap.dedent(source), new_line_numbers=False)
    assert port(ported, new_line_numbers=False)[0] == ported
    return ported.removeprefix(header), [(line - header.count("\n"), message) for line, message in notes]
