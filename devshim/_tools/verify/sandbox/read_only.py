"""Has the kernel refuse every write outside one folder: with Landlock on Linux, and with Seatbelt on macOS."""

import ctypes
import os
import struct
import sys
from pathlib import Path

from . import libc

# Landlock's system calls have the same numbers on every processor.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_TRUNCATE = 1 << 14  # Linux has this from 6.2 on. An older one refuses the rules, and so is no false comfort.
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | _REMOVE_MAKE_AND_MOVE

SHARED_MEMORY = Path("/dev/shm")  # DataLoader workers can't do without it.
_SEATBELT_PROFILE = """
    (version 1)
    (allow default)
    (deny file-write*)
    (allow file-write* (subpath (param "SCRATCH")) (subpath "/dev"))
"""


def confine_writes(scratch: Path) -> None:
    """This holds for this process and its descendants, for good. Raise an `OSError` if the system can't do it."""
    if sys.platform == "darwin":
        parameters = (ctypes.c_char_p * 3)(b"SCRATCH", os.fsencode(scratch), None)
        message = ctypes.c_char_p()
        libc.call("sandbox_init_with_parameters", _SEATBELT_PROFILE, 0, parameters, ctypes.byref(message))
    else:
        _confine_with_landlock(scratch)


def _confine_with_landlock(scratch: Path) -> None:
    handled = struct.pack("=Q", _ALL_WRITES)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    kernel_files = dict.fromkeys((Path("/dev"), Path("/proc")), _WRITE_FILE | _TRUNCATE)  # GPU drivers write to both.
    for folder, rights in {scratch: _ALL_WRITES, SHARED_MEMORY: _ALL_WRITES, **kernel_files}.items():
        if folder.is_dir():
            descriptor = os.open(folder, os.O_RDONLY)
            libc.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
