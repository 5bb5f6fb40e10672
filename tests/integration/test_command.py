"""`python -m devshim`."""

import pytest
import torch

from support.worlds import on, python, script


def test_it_says_what_it_finds_and_why():
    result = python("-m", "devshim", env={"DEVSHIM_BACKEND": "cpu"})
    assert f"torch {torch.__version__.split('+')[0]}" in result.stdout and "  xla: " in result.stdout
    assert (result.returncode, result.stdout.splitlines()[-1]) == (
        0,
        "devshim chooses cpu, because DEVSHIM_BACKEND names it.",
    )


@pytest.mark.xla
def test_a_torch_xla_of_another_release_gets_its_cure(tmp_path):
    (tmp_path / "torch_xla-2.1.0.dist-info").mkdir()
    script(tmp_path / "torch_xla-2.1.0.dist-info", "Name: torch_xla\nVersion: 2.1.0\n", "METADATA")
    result = python("-m", "devshim", "--backend", "xla", cwd=tmp_path)
    assert result.returncode == 1 and "pip install 'torch==2.1.*'" in result.stdout


@on("cpu3 threads2 cuda1")
def test_the_self_test_passes(world):
    result = python(
        "-m", "devshim", "--test", "--backend", world.backend, "--nprocs", world.size, env=world.environment()
    )
    assert (result.returncode, result.stdout.count("\nok: ")) == (0, 3), result.stderr


def test_the_self_test_can_fail(tmp_path):
    sabotage = "import devshim\nbackward = devshim.backward\ndevshim.backward = lambda loss: backward(2 * loss)"
    script(tmp_path, sabotage, "sabotage.py")
    text = """
        import runpy, devshim
        from devshim._cli import self_test

        def with_a_wrong_gradient(rank, *args):
            import sabotage, devshim._cli.self_test
            devshim._cli.self_test.check_training(rank, *args)

        self_test.check_training = with_a_wrong_gradient
        runpy.run_module("devshim", run_name="__main__")
    """
    result = python(script(tmp_path, text), "--test", "--backend", "cpu", "--nprocs", 2)
    assert result.returncode == 1 and "FAILED: training" in result.stdout and "not close" in result.stderr
