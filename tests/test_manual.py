"""Runs every code block of the manual as it is written, page by page, and follows every link.

A listing must be in what the block before it has printed, where `...` stands for any text. In the
quick run, small random models lie in folders that have the published ones' names.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import transformers as hf
from causal_models import GROUPED, saved
from published_models import saved_embedder
from support import in_sweep, run_command

from stepwell.compiler.cli import main, opt

ROOT = Path(__file__).parents[1]
PAGES = {x.name: x for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# tests/test_contributing.py and tests/compiler/rewrites/test_manual.py run these.
TESTED_ELSEWHERE = "CONTRIBUTING.md", "rewrites.md"
COMMANDS = {"stepwell": main.main, "stepwell-opt": opt.main}
EMBEDDER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def cases():
    for page in sorted(x for x in PAGES if blocks_of(x) and x not in TESTED_ELSEWHERE):
        yield page, "small"
        if any(name in text for _, text in blocks_of(page) for name in (EMBEDDER, CHAT)):
            yield in_sweep(page, "published")


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    embedder = saved_embedder(folder, vocab_size=hf.BertConfig().vocab_size)
    chat = saved(folder / "chat", "llama", num_hidden_layers=1, **GROUPED)
    tokenizer = hf.AutoTokenizer.from_pretrained(chat, pad_token="<end>")
    tokenizer.save_pretrained(chat)
    return {EMBEDDER: embedder, CHAT: chat}


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program in COMMANDS:
        run = run_command(COMMANDS[program], *arguments, stdin="Hello\n")
        assert run.status == 0, run.errors
    elif program == "make":  # one runs this very test, and test_demo.py runs the other's program
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    else:
        subprocess.run([program, *arguments], check=True)


def assert_in_order(listing, printed):
    printed, position = " ".join(printed.split()), 0
    for part in (" ".join(x.split()) for x in listing.split("...")):
        assert part in printed[position:]
        position = printed.index(part, position) + len(part)


@pytest.mark.usefixtures("own_registries")
@pytest.mark.parametrize(("page", "models"), list(cases()))
def test_the_blocks_of_a_page(page, models, small_models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    links = {"examples": ROOT / "examples", **(small_models if models == "small" else {})}
    for name, target in links.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)

    names, printed = {"__name__": "__main__"}, ""
    for language, text in blocks_of(page):
        if language == "python":
            exec(compile(text, page, "exec"), names)
            printed = capsys.readouterr().out
        elif language == "sh":
            for line in text.splitlines():
                run_line(line)
        else:
            assert_in_order(text, printed)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_of_a_page(page):
    for path, anchor in re.findall(r"]\((?!https:)([^#)]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)
