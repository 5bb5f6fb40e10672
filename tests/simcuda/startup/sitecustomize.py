"""Arranges for the simulator to join torch when a program imports it.

Python runs this file as it starts, because its folder is on PYTHONPATH. It imports neither torch nor the
simulator, so a program without torch stays as it was. The simulator joins at three moments:

1. Before torch._C loads, since torch asks only once whether CUDA is there.
2. Before torch.cuda loads, since that looks for the native functions of a CUDA build.
3. After torch has loaded, for what needs all of it.
"""

import importlib.machinery
import importlib.util
import os
import sys

STARTUP = os.path.dirname(os.path.realpath(__file__))
TESTS = os.path.dirname(os.path.dirname(STARTUP))


class TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from simcuda import _kernels, _nccl, _torch_cuda

        _torch_cuda.finish()
        _kernels.install()
        _nccl.install()


class Finder:
    is_simulating = False

    def find_spec(self, name, path=None, target=None):
        if name == "simcuda":
            # The rest of tests/ stays off the path, where it could hide a program's own modules.
            return importlib.machinery.PathFinder.find_spec(name, [TESTS])
        if name == "torch":
            return self.find_torch()
        if name == "torch._C" and self.is_simulating:
            importlib.import_module("simcuda._library").load()
        if name == "torch.cuda" and self.is_simulating:
            importlib.import_module("simcuda._torch_cuda").prepare()
        return None

    def find_torch(self):
        spec = importlib.machinery.PathFinder.find_spec("torch")
        if spec is None or spec.origin is None or "SIMCUDA_LIBRARY" not in os.environ:
            return None
        # A test may start another environment's Python, whose torch the library would crash.
        self.is_simulating = os.path.dirname(os.path.realpath(spec.origin)) == os.environ.get("SIMCUDA_TORCH")
        if not self.is_simulating:
            return None
        spec.loader = TorchLoader("torch", spec.origin)
        return spec


def run_hidden_sitecustomize():
    """Python imports one sitecustomize only, so the one that it would have found is run from here."""
    folders = [os.path.realpath(entry) for entry in sys.path]
    later = folders[folders.index(STARTUP) :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in later if path != STARTUP])
    if spec is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


sys.meta_path.insert(0, Finder())
run_hidden_sitecustomize()
