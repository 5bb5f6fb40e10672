"""Compiles the simulator, and says which environment variables switch it on.

Nothing here imports torch, so a process can call it before it has decided which torch to be.
"""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from ._library import MAX_DEVICES

DEFAULT_DEVICES = 3

_PACKAGE = Path(__file__).resolve().parent
_SOURCES = _PACKAGE / "native"
_STARTUP = _PACKAGE / "startup"
_LIBRARY = "libsimcuda.so"
_KEEP_PATH = "libkeep_path.so"
_OLDEST_TORCH = (2, 13)
_USE_CPU_TORCH = "install the CPU build of torch, whose version ends in +cpu"


class BuildError(RuntimeError):
    """The simulator can't be built here. The message says what to do about it."""


class Unavailable(BuildError):
    """This machine lacks what the simulator needs. Nothing is wrong with the simulator itself."""


def default_cache():
    """Builds are named by their sources and their torch, so all of a user's checkouts share one folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devshim", "simcuda")


def environment(devices=DEFAULT_DEVICES, cache=None):
    """Builds the simulator if need be, and returns the variables that give every new interpreter `devices` GPUs.

    For example: `subprocess.run(command, env=os.environ | environment(devices=2))`.
    """
    if not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"The simulator has 1 to {MAX_DEVICES} devices, not {devices}.")
    torch_folder = _find_torch()
    folder = _build(torch_folder, Path(cache or default_cache()).resolve())
    variables = {
        "SIMCUDA_DEVICES": str(devices),
        "SIMCUDA_LIBRARY": str(folder / _LIBRARY),
        "SIMCUDA_STARTUP": str(_STARTUP),
        "SIMCUDA_TORCH": str(torch_folder),
        "PYTHONPATH": _prepend(_STARTUP, "PYTHONPATH"),
    }
    if " " not in str(folder):  # LD_PRELOAD splits at spaces, and can't escape them.
        variables["LD_PRELOAD"] = _prepend(folder / _KEEP_PATH, "LD_PRELOAD")
    return variables


def _prepend(path, variable):
    others = [entry for entry in os.environ.get(variable, "").split(":") if entry not in ("", str(path))]
    return ":".join([str(path), *others])


def _find_torch():
    if sys.platform != "linux":
        raise Unavailable("The CUDA simulator runs on Linux only. Use a Linux container.")
    spec = importlib.util.find_spec("torch")
    if spec is None:
        raise Unavailable(f"The CUDA simulator needs torch, which {sys.executable} lacks. With pip, {_USE_CPU_TORCH}.")
    folder = Path(spec.origin).resolve().parent
    about = runpy.run_path(str(folder / "version.py"))
    version = about["__version__"]
    if any(about.get(accelerator) for accelerator in ("cuda", "hip", "xpu")):
        raise Unavailable(
            f"The CUDA simulator needs a CPU build of torch, but {version} is built for GPUs and has their kernels. "
            f"In another environment, {_USE_CPU_TORCH}."
        )
    if tuple(int(number) for number in version.split(".")[:2]) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise Unavailable(f"The CUDA simulator needs torch {oldest} or later, not {version}. Upgrade it.")
    return folder


def _cache_key(torch_folder):
    # The library names torch's folder, and this file holds the compiler's flags.
    digest = hashlib.sha256(os.fsencode(torch_folder))
    sources = sorted(path for path in _SOURCES.rglob("*") if path.is_file())
    for path in [torch_folder / "version.py", Path(__file__), *sources]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(torch_folder, cache):
    folder = cache / _cache_key(torch_folder)
    if folder.exists():
        return folder
    compiler = shutil.which("g++")
    if compiler is None:
        raise Unavailable("The CUDA simulator needs g++, which is not on PATH. Install it, as with: apt install g++")
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():  # Another process may have built it while this one waited.
            # The folder gets its name last, so that a build that is killed leaves nothing that looks finished.
            unfinished = folder.with_suffix(".unfinished")
            unfinished.mkdir(exist_ok=True)
            _compile(compiler, "keep_path.cpp", unfinished / _KEEP_PATH, ["-Wl,--as-needed"])
            _compile(compiler, "library.cpp", unfinished / _LIBRARY, _torch_flags(torch_folder))
            unfinished.rename(folder)
    return folder


def _torch_flags(torch_folder):
    libraries = torch_folder / "lib"
    headers = ["-DAT_PER_OPERATOR_HEADERS", f"-I{_SOURCES / 'slim'}", "-isystem", str(torch_folder / "include")]
    return [*headers, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]


def _compile(compiler, source, output, flags):
    # The arithmetic is in torch's kernels, so optimizing would only slow the build.
    command = [compiler, "-std=c++20", "-O0", "-shared", "-fPIC", str(_SOURCES / source), "-o", str(output), *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(
            "The CUDA simulator did not compile. It needs g++ 11 or later. If torch's headers have changed, "
            f"adapt {_SOURCES} or install the torch that its README names.\n{result.stderr}"
        )
