"""The manual's code runs, and its links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import devshim

from support.worlds import on

ROOT = Path(__file__).parents[2]


def blocks(page, language="python", up_to="## With other libraries"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text().partition(up_to)[0], re.DOTALL)


def test_the_readmes_two_loops_give_the_same_weights(tmp_path, monkeypatch):
    def network():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 3)

    monkeypatch.chdir(tmp_path)
    before, after = blocks("README.md")
    names = {"torch": torch, "devshim": devshim, "F": torch.nn.functional, "DataLoader": torch.utils.data.DataLoader}
    names |= {"Net": network, "dataset": torch.utils.data.TensorDataset(torch.randn(101, 4), torch.arange(101) % 3)}
    weights = []
    for code in (before.replace(".cuda()", ""), after.replace("(dataset,))", "(dataset,), nprocs=3, backend='cpu')")):
        exec(code, dict(names))
        weights.append(torch.load("net.pt"))
        os.remove("net.pt")
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[1] in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize(
    "page", ["gradients", "recipes", "launching", "data", "checkpoints", "sharding", "migration", "verify"]
)
def test_a_pages_code_runs(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(f"docs/{page}.md"))
    assert "assert" in code
    exec(code, {"__name__": "__main__"})


@pytest.mark.needs("datasets", "torchmetrics", "transformers", "webdataset")
@pytest.mark.timeout(300)
def test_the_recipes_for_other_libraries_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/recipes.md", up_to="the end of the page")), {"__name__": "__main__"})
    assert (tmp_path / "llama" / "config.json").exists()


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        targets = re.findall(r"\]\((?!http)([\w./-]+)[^)]*\)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == []


@on("cpu1 threads2")
@pytest.mark.needs("nbclient", "ipykernel", "sklearn")
def test_the_quickstart_notebook(world, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
    variables = {"DEVSHIM_BACKEND": world.backend, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    NotebookClient(notebook).execute(cwd=tmp_path, env=os.environ | world.environment() | variables)
    text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert float(re.search(r"test accuracy: (.*)%", text)[1]) > 94 and "cross_entropy" in text
