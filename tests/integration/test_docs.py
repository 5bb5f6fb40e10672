"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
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


# The script gets a signal in the middle of its third epoch.
SIGNAL = """\
        if (epoch, batches.step) == (2, 3):
            __import__("signal").raise_signal(15)
"""


def test_the_complete_script_gives_one_ranks_results_on_several_and_after_a_signal(tmp_path, monkeypatch, capfd):
    def run(code, nprocs):
        devshim.spawn(lambda rank: exec(code, {"__name__": "__main__"}), nprocs=nprocs, backend="cpu")

    def results():
        return capfd.readouterr().out.splitlines(), torch.load("best.pt"), torch.load("run.pt")["best"]

    monkeypatch.chdir(tmp_path)
    (script,) = blocks("docs/training.md")
    run(script, 1)
    lines, *saved = results()
    assert len(lines) == 5 and int(re.search(r"accuracy (\d+)%", lines[-1])[1]) > 85
    for name in ("run.pt", "best.pt"):
        os.remove(name)

    with pytest.raises(SystemExit, match="143"):
        run(script.replace("        running.add(", SIGNAL + "        running.add("), 3)
    assert torch.load("run.pt")["batches"]["epoch"] == 2
    run(script, 2)
    resumed_lines, *resumed = results()
    assert [line for line in resumed_lines if line.startswith("epoch")] == lines
    torch.testing.assert_close(resumed, saved, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "page", ["recipes", "launching", "data", "checkpoints", "sharding", "troubleshooting", "migration", "verify"]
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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(folder, target):
    """Anchors follow GitHub's rule: a heading in lower case, without punctuation, and with hyphens for spaces."""
    name, _, anchor = target.partition("#")
    if not (anchor and (folder / name).is_file()):
        return not anchor and (folder / name).exists()
    headings = re.findall(r"^#+ (.*)", prose(folder / name), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_pages_links_lead_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/*/*.md")]
    links = [(page, target) for page in pages for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    links = [(page, page.name + target if target.startswith("#") else target) for page, target in links]
    assert [(page.name, target) for page, target in links if not leads_somewhere(page.parent, target)] == []
    linked_from_readme = {target.partition("#")[0] for page, target in links if page == ROOT / "README.md"}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= linked_from_readme


def test_the_pages_that_the_code_names_exist():
    files = [
        file for folder in ("devshim", "examples", "benchmarks", "tests") for file in (ROOT / folder).rglob("*.py")
    ]
    pattern = r"docs/[\w-]+\.md(?:#[\w-]+)?"
    named = [(file.name, target) for file in files for target in re.findall(pattern, file.read_text(encoding="utf-8"))]
    assert named and [(name, target) for name, target in named if not leads_somewhere(ROOT, target)] == []


@pytest.mark.needs("accelerate", "lightning_fabric")
def test_the_readmes_comparison_with_the_peers():
    rows = runpy.run_path(str(ROOT / "benchmarks" / "peers.py"))["measure"]()
    exact = {name for name, (weights, _, loss) in rows.items() if max(weights, abs(loss)) < 1e-4}
    by_hand = {f"{peer}, no repeated samples, loss divided by hand" for peer in ("Accelerate", "Fabric")}
    assert exact == {"one device", "devshim", *by_hand}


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
