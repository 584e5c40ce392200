"""A config.yaml in the making. It takes only settings that load and hold no secret, and notes the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tidemill.config.pools import build_pool
from tidemill.config.value_types import BadValue
from tidemill.integrations.importers.secrets import Secrets
from tidemill.integrations.importers.writing import dump_yaml

MAX_POOL_NAME_CHARS = 90
FALLBACK_REGION = "us-east-1"
MAY_HOLD_A_SECRET = (
    "it may hold a secret. Copy by hand what is needed, and give jobs their secrets with --secret"
)
# Free text. The other settings are ids and names, checked for their form.
_FREE_FORM = ("tags", "launch_overrides")


@dataclass(frozen=True)
class Imported:
    text: str
    notes: tuple[str, ...]  # a line for each key that was left out, or that behaves differently


class Draft:
    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.pools: dict[str, dict[str, Any]] = {}
        self.queues: dict[str, list[str]] = {}
        self._notes: list[str] = []

    def note(self, place: str, remark: str) -> None:
        self._notes.append(f"{place}: {remark}.")

    def unmapped(self, places: Iterable[str], why: str = "") -> None:
        for place in places:
            self.note(place, f"not mapped; {why}" if why else "not mapped")

    def script(self, place: str, script: str) -> str | None:
        """The script, if it is safe to copy."""
        if not self.secrets.found_in(script):
            return script
        self.unmapped([place], MAY_HOLD_A_SECRET)
        return None

    def add_pool(self, wanted_name: str, settings: Mapping[str, Any], place: str) -> str:
        """Returns the name that the pool got."""
        name = self._free_name(wanted_name)
        settings = {key: value for key, value in settings.items() if value not in (None, [], {})}
        for key in _FREE_FORM:
            for entry in [k for k, v in settings.get(key, {}).items() if self.secrets.found_in({k: v})]:
                settings[key] = {k: v for k, v in settings[key].items() if k != entry}
                self.unmapped([f"{place} ({key}.{entry})"], MAY_HOLD_A_SECRET)
        self.pools[name] = self._loadable(name, settings, place)
        return name

    def finish(self, heading: str) -> Imported:
        body = dump_yaml({"pools": self.pools, "queues": self.queues})
        notes = dict.fromkeys(self.secrets.without_known(note) for note in self._notes)
        return Imported(f"# {heading}\n{body}", tuple(notes))

    def _free_name(self, wanted: str) -> str:
        stem = re.sub(r"[^\w.\-]+", "-", wanted).strip(".-")[:MAX_POOL_NAME_CHARS] or "pool"
        names = [stem, *(f"{stem}-{number}" for number in range(2, len(self.pools) + 2))]
        return next(name for name in names if name not in self.pools)

    def _loadable(self, name: str, settings: dict[str, Any], place: str) -> dict[str, Any]:
        """Each round drops the one setting that is refused, so it ends."""
        while True:
            if "region" not in settings:
                settings = {"provider": settings["provider"], "region": FALLBACK_REGION, **settings}
                self.note(
                    place, f"the file gives no usable region, so {FALLBACK_REGION} was written. Check it"
                )
            try:
                build_pool(name, settings, {}, registered=False)
            except BadValue as problem:
                key = str(problem.path[0])
                del settings[key]
                self.unmapped([f"{place} ({key})"], problem.message.rstrip("."))
            else:
                return {key: value for key, value in settings.items() if value != {}}
