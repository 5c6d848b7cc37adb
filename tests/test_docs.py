"""The manual's Python blocks run: each page as one script, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def script_of(markdown):
    """The page with everything but its Python blanked, so that a traceback gives the page's line numbers."""
    lines = []
    opening = None
    for line in markdown.splitlines():
        fence = re.fullmatch(r"(?P<indent> *)(?P<ticks>`{3,})\s*(?P<language>[\w-]*)[^`]*", line)
        code = ""
        if opening is None:
            opening = fence
        elif fence and not fence["language"] and len(fence["ticks"]) >= len(opening["ticks"]):
            opening = None
        elif opening["language"] in ("python", "py"):
            code = line.removeprefix(opening["indent"])
        lines.append(code)
    assert opening is None, "a code block is never closed"
    return "\n".join(lines) + "\n"


def pages_with_python():
    pages = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    return [page for page in pages if re.search(r"```\s*py", page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", pages_with_python(), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert first_unprinted(page.read_text(encoding="utf-8"), done.stdout) is None, done.stdout


def first_unprinted(markdown, printed):
    """Blocks marked `<!-- output -->` show what the page prints, in order. A line of dots stands for lines left out."""
    for block in re.findall(r"<!-- output -->\n```\w*\n(.*?)```", markdown, re.DOTALL):
        for part in filter(None, re.split(r"(?m)^\.\.\.\n", block)):
            _, found, printed = printed.partition(part)
            if not found:
                return part
    return None


def test_shown_output_must_be_printed_in_order():
    page = "<!-- output -->\n```text\na\n...\nc\nd\n```\n"
    assert first_unprinted(page, "a\nb\nc\nd\n") is None
    assert first_unprinted(page, "c\nd\na\n") == first_unprinted(page, "a\nc\nb\nd\n") == "c\nd\n"


def test_script_keeps_line_numbers_and_only_python():
    page = "Title\n```python\nif x:\n    y\n```\n```sh\nls\n```\n- item\n  ```python\n  z\n  ```\n"
    numbered = {number: line for number, line in enumerate(script_of(page).splitlines(), start=1) if line}
    assert numbered == {3: "if x:", 4: "    y", 11: "z"}


def test_the_readme_shows_the_real_report(tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    program = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    report = re.search(r"```text\nNanGuardError.*?```", readme, re.DOTALL)[0]
    (tmp_path / "train.py").write_text(program, encoding="utf-8")
    environment = {**os.environ, "SYMGRAPH_FLAGS": "mode=nanguard"}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert first_unprinted(f"<!-- output -->\n{report}", done.stderr) is None, done.stderr


def test_the_readmes_pytorch_program_is_the_example():
    excerpt = re.search(r"```python3\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    example = (ROOT / "examples" / "pytorch_nan.py").read_text(encoding="utf-8")
    assert excerpt == example
