import inspect
import json
import re

import pytest

import jaxloader as jl
from jaxloader.cli.main import COMMANDS, main
from tests.forked import XLA_FLAGS, output_of
from tests.pages import ROOT, examples
from tests.released import CHATS, GPT2, SMOL, TEXTS
from tests.text_helpers import hub_folder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def run_examples(page, folder):
    """Runs a page's code blocks as one program, and returns what it printed."""
    program = "import subprocess as _shell\n" + "".join(
        code if language == "python" else f"_shell.run(['bash', '-euc', {code!r}], check=True)\n"
        for language, code in examples(page)
    )
    (script := folder.parent / "page.py").write_text(program)
    return output_of(folder, script)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    run_examples(page, folder)


@pytest.mark.slow
def test_the_readmes_examples_run_on_a_users_files(tmp_path, unavailable):
    for name in (GPT2, SMOL):
        hub_folder(name, unavailable)
    (texts := tmp_path / "project/texts").mkdir(parents=True)
    (texts / "book.txt").write_text("\n".join(TEXTS * 3), encoding="utf-8")
    (texts.parent / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    assert "⟦Document 1 says:" in run_examples(PAGES[0], texts.parent)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = PAGES[0].read_text(), (ROOT / "docs/reference/api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    assert [
        name for name in [*jl.__all__, *jl.causal_lm.__all__] if not re.search(rf"`{name}\b", reference)
    ] == []


def test_the_reference_gives_each_signature_as_it_is():
    text = " ".join((ROOT / "docs/reference/api.md").read_text().split()).replace('"', "'")
    shared = re.search(r"`…` stands for `(.*?)`", text)[1]
    written = {name: given for name, given in re.findall(r"`(\w+)\((.*?)\)`", text) if name in jl.__all__}
    assert len(written) > 35
    for name, given in written.items():
        listed = inspect.signature(getattr(jl, name)).parameters.values()
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in listed])
        assert f"({given.replace('…', shared)})" == str(bare), name


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_gives_every_option_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    general, *sections = (ROOT / "docs/reference/commands.md").read_text().split("\n## ")
    [section] = [text for text in sections if text.startswith(f"{command}\n")]
    assert options and options <= set(re.findall(r"--[\w-]+", general + section))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_the_plots_that_it_stores(path, tmp_path, monkeypatch, needs):
    nbformat, nbclient = needs("nbformat"), needs("nbclient")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", XLA_FLAGS)
    notebook = nbformat.read(path, as_version=4)

    def pictures():
        return [
            sum("image/png" in output.get("data", {}) for output in cell.get("outputs", []))
            for cell in notebook.cells
        ]

    stored = pictures()
    nbclient.NotebookClient(notebook, timeout=500).execute()
    assert any(stored) and pictures() == stored, "Run `make notebooks` to store the current output."
