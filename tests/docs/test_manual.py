"""The manual says nothing that the product lacks, and its commands for tiny models run."""

import re
import shlex
import subprocess
import sys

import pytest
import typer

from monet_ds.cli.main import app
from monet_ds.config.keys import NAME, keys_of
from monet_ds.recipes.registry import SCHEMAS
from tests.commands.test_serve import serving
from tests.support.launching import ROOT
from tests.support.ranks import command

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
KEYS = {".".join(key.path) for schema in SCHEMAS.values() for key in keys_of(schema)}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def lines_of(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def arguments_of(words):
    """Of monet-ds, if the line runs it."""
    start = next(
        (
            n
            for n, word in enumerate(words)
            if word in ("monet-ds", "monet_ds") or word.endswith("job.sbatch")
        ),
        None,
    )
    return None if start is None else words[start + 1 :]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", PAGES[path], flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken, reached = [], set()
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
            reached |= {target} if path.name == "README.md" else set()
    assert not broken
    assert PAGES.keys() - reached == {ROOT / "README.md"}


def test_the_manual_stays_short():
    """The key reference is generated, and does not count."""
    assert sum(len(text.split()) for path, text in PAGES.items() if path.name != "keys.md") < 20_000


def test_every_key_that_is_named_exists():
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    named = {
        key
        for text in PAGES.values()
        for key in re.findall(rf"[`' ]((?:{sections})(?:\.\w+)+)(?=[`=:])", text)
    }
    named = {re.sub(r"^(data\.(?:train|warmup)|optimizer\.groups)\.\w+", rf"\1.{NAME}", key) for key in named}
    sources = {f"data.{split}.{NAME}{end}" for split in ("train", "warmup") for end in ("", ".weight")}
    named = {re.sub(r"^(data\.columns)\.\w+", r"\1", key) for key in named}  # It maps any names.
    assert len(named) > 80
    assert not {
        key for key in named - KEYS - sources if not re.search(r"\.(py|jsonl?|lock|safetensors)$", key)
    }


def test_every_command_and_flag_that_is_shown_exists():
    shown = [
        arguments_of(words)
        for text in PAGES.values()
        for block in blocks(text, "sh")
        for words in lines_of(block)
    ]
    assert len(shown) > 60
    for words in filter(None, shown):
        found = typer.main.get_command(app)
        while hasattr(found, "commands"):
            found, words = found.commands[words[0]], words[1:]
        words = words[: words.index("--")] if "--" in words else words  # The rest is another tool's.
        flags = {flag for each in found.params for flag in each.opts}
        assert {
            word.strip("[]").partition("=")[0] for word in words if word.lstrip("[").startswith("--")
        } <= flags


# media-recipe.md needs its module, and has a test of its own.
TINY = {
    f"{path.stem}-{number}": block
    for path, text in PAGES.items()
    for number, block in enumerate(blocks(text, "sh"))
    if "monet-ds init tiny-" in block and path.stem != "media-recipe"
}


@pytest.mark.slow
@pytest.mark.example
@pytest.mark.parametrize("name", TINY)
def test_the_commands_for_tiny_models_run(tmp_path, name):
    for line, words in zip(TINY[name].splitlines(), lines_of(TINY[name]), strict=True):
        if words[0] == "echo":
            subprocess.run(line, shell=True, cwd=tmp_path, check=True)
        elif words[:2] == ["monet-ds", "serve"]:
            with serving(*words[2:], cwd=tmp_path) as server:
                assert server.ask([{"role": "user", "content": "What?"}], max_tokens=4).choices
        elif words[0] != ".":
            ranks = int(words[words.index("--num_gpus") + 1]) if words[0] == "deepspeed" else 1
            output = command(ranks, *arguments_of(words), cwd=tmp_path)
            output = output.replace("Warning: The latents are bypassed", "")  # That is true of the toys.
            assert not re.search(r"Warning:|\[(INFO|WARNING)\]|\x1b|\r|it/s", output), output
    for code in blocks(PAGES[ROOT / "docs" / "media.md"], "python")[-1:] if name.startswith("media") else ():
        assert "<S>" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
