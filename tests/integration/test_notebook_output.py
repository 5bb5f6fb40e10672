import pytest

LONG_CELL = """
def train(rank, steps, stop=None):
    bar = devshim.progress(range(steps))
    for step in bar:
        bar.set_postfix(loss=torch.tensor(0.25))
        if step == stop:
            raise KeyboardInterrupt
"""


@pytest.mark.needs("nbclient", "ipykernel")
def test_one_small_bar_a_run_and_messages_reach_the_page():
    import nbclient
    import nbformat

    sources = [
        "import torch, devshim" + LONG_CELL,
        "train(0, 1000, stop=500)",
        "train(0, 1000)",
        "devshim.spawn(train, (20_000,), nprocs=8, backend='cpu');",
        "with devshim.check():\n    torch.nn.Tanh()(torch.tensor(torch.nan))",
        "with devshim.check():\n    torch.ones(2)[torch.tensor([2])]",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, timeout=200, allow_errors=True).execute()
    _, interrupted, again, spawned, finding, error = (
        "".join(output.get("text", "") + output.get("ename", "") for output in cell.outputs) for cell in notebook.cells
    )
    assert "KeyboardInterrupt" in interrupted
    assert again.count("\n") == 1 and again.count("1000/1000") == 1 and "500/1000" not in again
    assert spawned.count("20000/20000") == 1 and "8 ranks on cpu" in spawned and len(spawned) < 20_000
    assert "The first NaN" in finding and error == "BadIndexError"
