"""Links between the pages lead somewhere, and so do the pages' and the source's paths."""

import re

import pytest

from tests.support import ROOT
from tests.support.markdown import HEADING_OR_BLOCK

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = [match["heading"] for match in HEADING_OR_BLOCK.finditer(page.read_text("utf-8"))]
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings if each]


def links(page):
    return [link for link in re.findall(r"\]\((.*?)\)", prose(page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_to_one_heading(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in links(ROOT / "README.md")}


def test_every_path_in_internals_exists():
    spans = re.findall(r"`([^`]+)`", prose(ROOT / "docs" / "internals.md"))
    paths = [span for span in spans if re.search(r"/|\.(py|proto|toml)$", span)]
    assert "replay_common/views/view.py" in paths
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []


def test_every_page_that_a_comment_names_exists():
    files = [*ROOT.glob("replay_*/**/*.py"), *ROOT.glob("docker/kubernetes/*")]
    named = {
        page for file in files for page in re.findall(r"docs/\S+\.md", file.read_text("utf-8"))
    }
    assert "docs/storage.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []
