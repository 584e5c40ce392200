"""`tidemill completion`."""

from __future__ import annotations

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command(
    epilog="""\b
Examples:
  eval "$(tidemill completion bash)"     # in ~/.bashrc; likewise for zsh
  tidemill completion fish | source      # in ~/.config/fish/config.fish"""
)
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell."""
    print(_SHELLS[shell](ctx.find_root().command, {}, "tidemill", "_TIDEMILL_COMPLETE").source())
