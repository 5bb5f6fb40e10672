"""devshim as one rank, in a Python from which what Windows lacks has been taken away."""

from support.worlds import python, script

AS_ON_WINDOWS = """
    import os, select, signal, socket, sys
    import cloudpickle, psutil, torch, torch._dynamo, tqdm.auto

    for module, names in {
        os: "fork register_at_fork geteuid killpg setpgid wait4 memfd_create O_ASYNC WNOHANG",
        signal: "SIGUSR1 SIGUSR2 SIGALRM SIGHUP SIGURG SIGKILL SIGCHLD SIGSTOP pthread_sigmask",
        socket: "AF_UNIX send_fds recv_fds",
        select: "poll",
        torch.distributed: "HashStore",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd"]))
    sys.platform = "win32"

    def replace_unless_open(source, target, replace=os.replace):
        assert os.fspath(source) not in {file.path for file in psutil.Process().open_files()}
        replace(source, target)

    os.replace = replace_unless_open

    import devshim, devshim.testing

    model = devshim.replicate(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    batches = devshim.loader(torch.utils.data.DataLoader(torch.ones(4, 1), 2))
    for x in batches:
        optimizer.zero_grad()
        devshim.backward(model(x).mean())
        optimizer.step()
        devshim.save({"model": model, "rng": devshim.seed(0)}, "run.pt", on_signal=True)
    print(devshim.load("run.pt")["model"]["weight"].item(), devshim.reduce(3), os.listdir())

    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    for call in (devshim.barrier, os.environ.clear, lambda: devshim.spawn(print), lambda: devshim.verify(print)):
        try:
            call()
        except devshim.BackendError as error:
            print(error)
"""


def test_one_rank_works_and_more_are_refused(tmp_path):
    (tmp_path / "work").mkdir()
    result = python(script(tmp_path, AS_ON_WINDOWS), cwd=tmp_path / "work", env={"DEVSHIM_BACKEND": "cpu"})
    assert result.returncode == 0, result.stderr
    trained, *refusals = result.stdout.splitlines()
    assert trained == "-2.0 3.0 ['run.pt']"
    assert len(refusals) == 3 and all("On Windows, devshim runs as one rank" in line for line in refusals)
