"""What the pages link to, name and quote exists."""

import re
from urllib.parse import urlsplit

import click
import pytest

from tests.docs import pages
from tests.docs.pages import PAGES, ROOT
from tidemill.cli import tidemill
from tidemill.config.jobs.jobs_file import read_jobs_file
from tidemill.config.loader import parse_config
from tidemill.providers.ec2.catalog.price_files import read_prices

CONTEXT = click.Context(tidemill)
COMMANDS = {name: tidemill.get_command(CONTEXT, name) for name in tidemill.list_commands(CONTEXT)}


def flags_of(command):
    own = {flag for param in command.params if not getattr(param, "hidden", False) for flag in param.opts}
    return own.union({"--help"}, *map(flags_of, getattr(command, "commands", {}).values()))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text.partition(" -- ")[0]))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in map(urlsplit, pages.links(page)):
        if link.scheme:
            continue
        target = ((ROOT / page).parent / link.path).resolve() if link.path else ROOT / page
        if not target.exists() or (link.fragment and link.fragment not in pages.anchors(target)):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize("page", [page for page in PAGES if not page.startswith("examples/")])
def test_paths_of_the_repository_exist(page):
    named = [re.match(r"(src|tests|benchmarks|scripts)/[\w./-]+", span) for span in pages.code_spans(page)]
    assert [path[0] for path in named if path and not (ROOT / path[0]).exists()] == []


def test_the_readme_links_to_every_page_of_the_manual():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(pages.links("README.md"))


@pytest.mark.parametrize("page", PAGES)
def test_commands_named_in_prose_exist_with_their_options(page):
    for span in pages.code_spans(page):
        if named := re.match(r"tidemill ([a-z-]+)(.*)", span):
            assert named[1] in COMMANDS, span
            assert flags_in(named[2]) <= flags_of(COMMANDS[named[1]]), span


def test_every_command_is_listed():
    listed = {span.split()[0] for span in pages.code_spans("docs/reference/commands.md")}
    assert set(COMMANDS) - listed == set()


def test_every_option_is_described():
    described = flags_in(" ".join((ROOT / page).read_text().replace(" -- ", " ") for page in PAGES))
    offered = {flag for command in COMMANDS.values() for flag in flags_of(command) if flag.startswith("--")}
    assert offered - described == set()


@pytest.mark.parametrize(
    ("page", "text"), [pytest.param(p, text, id=p) for p in PAGES for text in pages.blocks(p, "yaml")]
)
def test_yaml_blocks_load(page, text, tmp_path):
    if text.startswith("jobs:"):
        (tmp_path / "grid.csv").write_bytes((ROOT / "examples/train/grid.csv").read_bytes())
        (tmp_path / "jobs.yaml").write_text(text)
        assert len(read_jobs_file(tmp_path / "jobs.yaml")) == text.count("command:")
    elif text.startswith("provider:"):  # Ray's own format, which the example shows whole
        example = (ROOT / "examples/ray/cluster.yaml").read_text()
        assert [line for line in text.splitlines() if line not in example] == []
    else:
        assert parse_config(text, page).pools


def test_the_price_list_loads(tmp_path):
    (text,) = pages.blocks("docs/cloud/aws.md", "csv")
    (tmp_path / "prices.csv").write_text(text)
    assert len(read_prices(tmp_path / "prices.csv")) == len(text.splitlines()) - 1


@pytest.mark.parametrize("page", PAGES)
def test_python_blocks_compile(page):
    for text in pages.blocks(page, "python"):
        compile(text, page, "exec")
