"""How an attempt ends that cannot have its inputs."""

from tidemill.common.outcome import Outcome


class InputFailedError(Exception):
    """Its text is for the user."""

    def __init__(self, detail: str, outcome: str = Outcome.ERROR) -> None:
        super().__init__(detail)
        self.outcome = outcome
