"""Shortens a Start that is much like the last one on its connection, as those of an array are."""

from __future__ import annotations

from dataclasses import dataclass

from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol.messages import Start


@dataclass(frozen=True)
class NextStart:
    """The connection's last Start again, but for these fields."""

    key: AttemptKey
    argv: list[str]
    env: dict[str, str]  # only those with another value


class StartSequence:
    """Each end of a connection has one, and both see every start in the same order."""

    def __init__(self) -> None:
        self.last: Start | None = None

    def shorten(self, start: Start) -> Start | NextStart:
        """Set `last` once it is on its way."""
        last = self.last
        if last is None or last.env.keys() != start.env.keys():
            return start
        if vars(last) != {**vars(start), "key": last.key, "argv": last.argv, "env": last.env}:
            return start
        return NextStart(start.key, start.argv, dict(start.env.items() - last.env.items()))

    def expand(self, message: Start | NextStart) -> Start:
        if isinstance(message, Start):
            self.last = message
        elif self.last:
            env = {**self.last.env, **message.env}
            self.last = self.last.but(key=message.key, argv=message.argv, env=env)
        else:
            raise ConnectionError("a connection's first start must be whole")
        return self.last
