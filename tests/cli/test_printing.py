import os
import sys

from tidemill.cli import output
from tidemill.cli.commands.fleet import _as_text


def as_terminal(monkeypatch, columns=80):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((columns, 24)))
    monkeypatch.setenv("TERM", "xterm")


def test_control_characters_never_reach_the_terminal(capfd):
    text = "a\x1b[2J\r\x9b\u202e\udcffb"
    output.print_table(["NAME"], [[text + "\n"]])
    output.print_fields([("Name", text)])
    output.note(text)
    captured = capfd.readouterr()
    lines = (captured.out + captured.err).removesuffix("\n").split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)


def test_a_table_is_cut_to_fit_a_terminal_and_whole_in_a_pipe(capfd, monkeypatch):
    table = (["ID", "STATE", "DETAIL"], [["1" * 30, "failed", "界" * 200]])
    output.print_table(*table, cut=["DETAIL"])
    assert capfd.readouterr().out.splitlines()[1].split() == table[1][0]

    as_terminal(monkeypatch)
    monkeypatch.setenv("NO_COLOR", "1")
    output.print_table(*table, cut=["DETAIL"])
    assert capfd.readouterr().out.splitlines()[1] == f"{'1' * 30}  failed  {'界' * 19}…"

    monkeypatch.delenv("NO_COLOR")
    output.print_table(*table, cut=["DETAIL"])
    assert "\x1b[31mfailed" in capfd.readouterr().out


def test_a_cell_is_never_a_formula():
    assert [_as_text(text) for text in ("=1+1", " @x", "-2", "\t+1", "ann")] == [
        "'=1+1",
        "' @x",
        "'-2",
        "'\\t+1",
        "ann",
    ]
