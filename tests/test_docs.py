"""Run the Python blocks of the README and the manual, top to bottom for each page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"(?P<indent> *)(?P<ticks>`{3,})\s*(?P<language>.*)")


def python_of(markdown):
    """The page's Python with all other lines blanked, so that a traceback gives the page's line numbers."""
    lines, opening = [], None
    for line in markdown.splitlines():
        fence = FENCE.fullmatch(line)
        code = ""
        if opening is None:
            opening = fence
        elif fence and fence["ticks"] == opening["ticks"] and not fence["language"]:
            opening = None
        elif opening["language"].split()[-1:] in (["python"], ["py"]):
            code = line.removeprefix(opening["indent"])
        lines.append(code)
    assert opening is None, "a code block is never closed"
    return "\n".join(lines)


def test_only_python_blocks_are_taken():
    page = "Text\n```python\na = 1\n```\n```bash\nls\n```\n- item\n  ```{code-block} python\n  b = 2\n  ```"
    assert python_of(page).split("\n") == ["", "", "a = 1", "", "", "", "", "", "", "b = 2", ""]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page.read_text("utf-8")).strip()], ids=lambda p: p.name
)
def test_code_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page.read_text("utf-8")), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr


def test_every_page_is_in_the_table_of_contents():
    listed = set((ROOT / "docs" / "index.md").read_text("utf-8").split("{toctree}", 1)[1].split())
    assert {page.stem for page in PAGES} - {"README", "index"} <= listed


def test_the_readmes_links_lead_somewhere():
    """Sphinx checks those of the other pages."""
    links = re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], path
