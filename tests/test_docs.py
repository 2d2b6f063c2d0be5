"""The manual's examples run, its commands and links exist, and its reference is the code's."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import api_reference
import isolation
import numpy as np
import pytest
import soundfile
import transformers
import typer
from commands import command  # noqa: F401
from generating_models import export_folder, save_generator, save_whisper
from image_models import save_image_model, save_pictures
from saved_models import save_embedder
from tiny_models import tiny_model  # noqa: F401

import blockwright as bw
from blockwright import masks, patterns
from blockwright.cli.app import app
from blockwright.cpu import c_interface
from blockwright.cpu.catalog import KernelRequest
from blockwright.jit import target
from blockwright.workflows.export import ExportSettings, run_export

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
REVIEWS = "a fine film\ndull\nthe story of it\n"
_TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
LAUNCHERS = {
    "docs/guides/train-on-several-machines.md": _TORCHRUN,
    "docs/guides/score-on-a-cluster.md": (),
}
"""Pages whose examples need a process of their own, with Python's arguments for it."""


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def readers_files(tiny_model, tmp_path_factory):  # noqa: F811
    """What the guides expect their reader to have, made from a tiny classifier."""
    folder = tmp_path_factory.mktemp("reader")
    dense = tiny_model("DistilBertForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(dense)
    bw.save(bw.sparsify(model, 0.5), f"{folder}/pruned/")
    transformers.AutoTokenizer.from_pretrained(dense).save_pretrained(folder / "pruned")
    run_export(ExportSettings(str(folder / "pruned")), folder / "model.bwx", print)
    (folder / "reviews.txt").write_text(REVIEWS)
    return folder


def write_pipelines_files(tiny_model):  # noqa: F811
    tags, verdicts = (dict(enumerate(x)) for x in (["O", "B-PER"], ["contradiction", "entailment"]))
    for name, folder in {
        "embedder": save_embedder(tiny_model("BertModel")),
        "reranker": tiny_model("BertForSequenceClassification", num_labels=1),
        "nli": tiny_model("BertForSequenceClassification", id2label=verdicts),
        "ner": tiny_model("BertForTokenClassification", id2label=tags),
        "reader": tiny_model("BertForQuestionAnswering"),
        "resnet": save_image_model(Path("resnet"), "ResNetForImageClassification"),
        "dino": save_image_model(Path("dino"), "Dinov2Model"),
    }.items():
        run_export(ExportSettings(str(folder)), Path(f"{name}.bwx"), print)
    save_pictures(Path("photos"), 2)[0].rename("photos/goldfish.jpg")


def write_generators_files(page):
    if page.endswith("generate-text.md"):
        export_folder(save_generator(Path("chat"), "LlamaForCausalLM")).rename("chat.bwx")
    if page.endswith("transcribe-speech.md"):
        export_folder(save_whisper(Path("whisper"))).rename("whisper.bwx")
        soundfile.write("talk.wav", np.sin(np.arange(9000)), 8000)


@pytest.fixture
def as_a_reader(readers_files, tmp_path, monkeypatch):
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.usefixtures("as_a_reader")
@pytest.mark.parametrize(
    "page",
    sorted(
        {page for page in PAGES if code_blocks(page, "python")} - {*LAUNCHERS, "CONTRIBUTING.md"}
    ),
)
def test_the_examples_run_and_print_what_the_page_shows(page, capsys, tiny_model):  # noqa: F811
    """A `text` block is the output of the example before it. A `console` one is a real model's."""
    if page.endswith("use-a-pipeline.md"):
        write_pipelines_files(tiny_model)
    write_generators_files(page)
    names = {"__name__": "page"}
    examples = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", PAGES[page], re.DOTALL)
    for source, shown in examples:
        capsys.readouterr()
        exec(compile(source, page, "exec"), names)
        assert not shown or capsys.readouterr().out == shown
    assert [shown for _, shown in examples if shown] == code_blocks(page, "text")


@pytest.mark.slow
@pytest.mark.usefixtures("as_a_reader")
@pytest.mark.parametrize("page", LAUNCHERS)
def test_the_examples_that_need_their_own_processes_run(page, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("page.py").write_text("\n".join(code_blocks(page, "python")))
    isolation.run_python(*LAUNCHERS[page], "page.py")


def _apply_diff(hunks, file):
    text = file.read_text(encoding="utf-8")
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        context = "".join(line[1:] for line in lines if line[0] == " ")
        assert text.count(context) == 1, context
        text = text.replace(context, "".join(line[1:] for line in lines))
    file.write_text(text, encoding="utf-8")


@pytest.mark.slow
def test_the_worked_examples_extend_a_copy_of_the_package(tmp_path):
    """A block that starts with a path is a new file, or a change to one. The others use them."""
    package = shutil.copytree(ROOT / "src/blockwright", tmp_path / "blockwright")
    script = ""
    for language in ("python", "diff"):
        for block in code_blocks("CONTRIBUTING.md", language):
            if not (found := re.fullmatch(r"# (\S+\.py)\n(.*)", block, re.DOTALL)):
                script += block
            elif language == "diff":
                _apply_diff(found[2], package / found[1])
            else:
                (package / found[1]).write_text(found[2], encoding="utf-8")
    # Python imports from the current folder first, so this runs the copy.
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(shown in done.stdout for shown in code_blocks("CONTRIBUTING.md", "text"))


def test_no_example_escapes_the_tests_under_another_name():
    languages = {name for text in PAGES.values() for name in re.findall(r"^```(\w+)", text, re.M)}
    assert languages <= {"python", "text", "console", "sh", "c", "toml", "json", "diff"}


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_c_example_runs(tmp_path):
    request = KernelRequest("gemm", target.host(), shape=(16, 4096, 4096, "NT"))
    c_interface.write(request, tmp_path / "small_gemm")
    (source,) = code_blocks("docs/guides/tune-and-ship-kernels.md", "c")
    (tmp_path / "program.c").write_text(source)
    subprocess.run(["cc", "program.c", "small_gemm.o"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.usefixtures("as_a_reader")
def test_the_c_library_example_runs(command):  # noqa: F811
    page = "docs/guides/call-a-model-from-c.md"
    compiling, building = code_blocks(page, "sh")[0].splitlines()
    assert command(*compiling.split()[1:])[0] == 0
    Path("own.c").write_text(*code_blocks(page, "c"))
    assert b"out_logits: " in subprocess.check_output(building, shell=True)
    found = subprocess.check_output(building.replace("lib/example.c", "own.c"), shell=True)
    wanted = bw.runtime.load("model.bwx")([[2, 9, 8, 3]], [[1] * 4])["logits"][0]
    np.testing.assert_allclose(list(map(float, found.split())), wanted, 1e-5)


@pytest.mark.usefixtures("as_a_reader")
def test_the_json_examples_are_records_that_run_reads(command):  # noqa: F811
    (records,) = code_blocks("docs/reference/data-files.md", "json")
    for record in records.splitlines():
        Path("records.jsonl").write_text(record)
        status, out, err = command("run", "model.bwx", "records.jsonl")
        assert (status, out.count('"label"')) == (0, 1), err


def _command_lines():
    for page, text in PAGES.items():
        yield from re.findall(r"^blockwright (.*)", "".join(code_blocks(page, "sh")), re.MULTILINE)
        yield from re.findall(r"`blockwright\s([^`]*)`", text)


def _flags(group):
    direct = {flag for option in group.params for flag in (*option.opts, *option.secondary_opts)}
    return direct.union(*map(_flags, getattr(group, "commands", {}).values()))


def test_every_command_line_uses_flags_that_exist():
    commands, lines = typer.main.get_command(app).commands, list(_command_lines())
    assert len(lines) > 50
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        assert {word for word in words if word.startswith("-")} <= _flags(commands[name]), line


def _anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        linked = (ROOT / page).parent / file if file else ROOT / page
        assert linked.exists(), file
        assert not anchor or anchor in _anchors(linked.read_text(encoding="utf-8")), (file, anchor)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_source_file_that_is_named_exists(page):
    named = set(re.findall(r"\b(\w+(?:/\w+)+\.py)", PAGES[page]))
    named -= set(re.findall(r"^```python\n# (\S+)", PAGES[page], re.MULTILINE))
    roots = ROOT, ROOT / "src/blockwright"
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_manual_lists_every_page():
    names = [page.removeprefix("docs/") for page in PAGES if page.startswith("docs/")]
    assert [name for name in names if f"({name})" not in PAGES["docs/README.md"]] == ["README.md"]


def test_every_pattern_and_mask_is_in_its_guide():
    for module, guide in ((patterns, "build-a-sparse-model"), (masks, "use-sparse-attention")):
        page = PAGES[f"docs/guides/{guide}.md"]
        assert [name for name in module.__all__ if f"`{name}`" not in page] == []


def test_every_public_name_has_a_docstring_with_its_arguments_and_result():
    assert api_reference.ApiPage().gaps == []


def test_the_reference_pages_are_those_that_the_code_gives():
    assert api_reference.ApiPage().text == PAGES["docs/api.md"]
    assert api_reference.commands_page() == PAGES["docs/reference/commands.md"]
