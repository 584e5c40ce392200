"""The name of one rank of one attempt, which the controller and the agent share."""

import re
from typing import NamedTuple

_JOB_ID = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class AttemptKey(NamedTuple):
    job_id: str
    attempt: int
    rank: int

    def check(self) -> None:
        """It becomes part of file names on both sides."""
        if not (_JOB_ID.fullmatch(self.job_id) and type(self.attempt) is int and type(self.rank) is int):
            raise ValueError(f"{self!r:.200} does not name an attempt")
