"""Launching. These are the processes of one `spawn`, each with the module that it runs:

caller (supervisor.py)
  fork server (fork_server.py)    has imported torch, and is reused by later launches
    reaper (reaper.py)            reports the workers' exits, and ends them all with the launch or the caller
      worker (worker.py)          runs one rank, or several replica threads
        DataLoader workers

The function and its arguments reach the ranks as a job (job.py), and `devshim run` is a `spawn` of `run_script`. The
ranks send all else through requests.py: their results and exceptions (failure.py), their log records (logs.py), the
prompts of `breakpoint()` (debugger.py), and the news that they watch for stop signals (signal_relay.py).
"""

from .script import Script, ScriptExit, run_script
from .slurm import join_job_step
from .spawn import spawn

__all__ = ["Script", "ScriptExit", "join_job_step", "run_script", "spawn"]
