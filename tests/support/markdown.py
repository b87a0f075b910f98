"""Running the code that the documentation shows."""

import re
from pathlib import Path

HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]+)$|^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)


def python_blocks(path, heading=None):
    """Compile a Markdown file's Python blocks: all, or those directly under `heading`."""
    text = Path(path).read_text(encoding="utf-8")
    blocks, section = [], None
    for match in HEADING_OR_BLOCK.finditer(text):
        section = match["heading"] or section
        if match["language"] == "python" and heading in (None, section):
            # Blank lines in front make a traceback point at the right line of the document.
            padding = "\n" * text.count("\n", 0, match.start("code"))
            blocks.append(compile(padding + match["code"], str(path), "exec"))
    assert blocks, f"{path} has no Python block under {heading or 'any heading'!r}"
    return blocks


def section(path, heading):
    """A Markdown file's text from `## heading` up to the next heading of that level."""
    _, text = Path(path).read_text(encoding="utf-8").split(f"\n## {heading}\n")
    return text.split("\n## ")[0]


def run_blocks(blocks, **names):
    """Run blocks in order in one namespace that starts with `names`, and return it."""
    namespace = {"__name__": "__main__", **names}
    for block in blocks:
        exec(block, namespace)
    return namespace
