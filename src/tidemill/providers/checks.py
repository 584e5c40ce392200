"""What `tidemill doctor` asks about a pool, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tidemill.config.settings import PoolConfig
from tidemill.model.errors import TidemillError
from tidemill.model.offers import Offer

OK, WARNING, ERROR = "ok", "warning", "error"

Results = Iterator[tuple[str, str]]  # a status and a message each


@dataclass(frozen=True)
class Finding:
    pool: str
    check: str
    status: str
    message: str  # unless all is well, with the cure
    region: str | None = None


class PoolChecks:
    """Makes, changes and rents nothing. A provider that has more to check than its offers extends it."""

    cleaned_up = "the provider confirms that the machine is gone"

    def __init__(self, pool: PoolConfig, list_offers: Callable[[], list[Offer]]) -> None:
        self._pool = pool
        self._list_offers = list_offers
        self.place = pool.site.key
        self.offers: list[Offer] = []  # once it has run; the cheapest first

    def run(self) -> Iterator[Finding]:
        check = "this machine" if self._pool.capabilities.is_controller_host else "offers"
        yield from self._findings(check, self._find_offers)

    def is_within_quota(self, offer: Offer) -> bool:
        return True

    def trial_settings(self, offers: Sequence[Offer]) -> dict[str, Any]:
        """The keys to change in a copy of the pool, for `--launch` to use one of these for a moment."""
        return {}

    def _find_offers(self) -> Results:
        self.offers = sorted(self._list_offers(), key=lambda offer: offer.hourly_usd)
        yield from ((OK, offer.capacity.describe()) for offer in self.offers)

    def _findings(self, check: str, function: Callable[[], Results]) -> Generator[Finding, None, bool]:
        """Returns whether the check could be carried out."""
        try:
            for status, message in function():
                yield Finding(self._pool.name, check, status, message)
        except TidemillError as error:
            yield Finding(self._pool.name, check, ERROR, str(error))
            return False
        return True
