"""Launching. These are the processes of one `spawn`, each with the module that it runs:

caller (supervisor.py)
  fork server (fork_server.py)    has imported torch, and is reused by later launches
    reaper (reaper.py)            reports the workers' exits, and ends them all with the launch or the caller
      worker (worker.py)          runs one rank, or several replica threads
        DataLoader workers

`devshim run` is a `spawn` of `run_script`. While the ranks run, they reach the caller through requests.py, for their
log records (logs.py), for `breakpoint()` (debugger.py) and to have stop signals passed on (signal_relay.py).
"""

from .script import Script, ScriptExit, run_script
from .slurm import join_job_step
from .spawn import spawn

__all__ = ["Script", "ScriptExit", "join_job_step", "run_script", "spawn"]
