"""Reads the README, the manual and the examples' READMEs as a Markdown renderer would."""

import functools
import itertools
import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
_PROMPT = re.compile(r"\w*\$ ")
# The words after `tidemill`, up to a pipe, a redirection, a comment or the end of a `$(…)`.
_CALL = re.compile(r"""(?:^|(?<=[\s(/]))tidemill(?= ((?:'[^']*'|"[^"]*"|[^|>#)'"])*))""")


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page, *types):
    return [child for token in _tokens(page) for child in token.children or () if child.type in types]


def blocks(page, language):
    return [token.content for token in _tokens(page) if token.type == "fence" and token.info == language]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    return [link.attrs.get("href") or link.attrs["src"] for link in _inline(page, "link_open", "image")]


def table_rows(page):
    """The Markdown of each cell, in the rows below the headings of the page's tables."""
    rows = []
    for token, following in itertools.pairwise(_tokens(page)):
        if token.type == "tr_open" and following.type == "td_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append(following.content)
    return rows


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = _tokens(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_lines(page):
    """The lines of the page's shell blocks that call `tidemill`, in order, without their prompts."""
    lines = []
    for token in _tokens(page):
        if token.type == "fence" and token.info in ("sh", "console"):
            for line in token.content.replace("\\\n", "").splitlines():
                if prompt := _PROMPT.match(line):
                    lines.append(line[prompt.end() :])
                elif token.info == "sh":
                    lines.append(line)
    return [line for line in lines if calls(line)]


def sample_output(page):
    """The lines that the page's `console` blocks show on stdout, by the command that printed them."""
    shown = {}
    for text in blocks(page, "console"):
        for line in text.replace("\\\n", "").splitlines():
            if prompt := _PROMPT.match(line):
                output = shown[line[prompt.end() :]] = []
            elif not line.startswith("tidemill: "):
                output.append(line)
    return shown


def calls(line):
    """The arguments of each call of `tidemill` in a shell line."""
    found = [shlex.split(words) for words in _CALL.findall(line)]
    return [words for words in found if words[0] != "tidemill"]  # not a path that ends so
