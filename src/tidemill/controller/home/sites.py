"""Wherever this home ever tried a launch: `down` must find those places with no config and no store."""

from __future__ import annotations

from tidemill.config.home import Home
from tidemill.config.settings import Site
from tidemill.controller.home.private_files import read_json, write_json
from tidemill.model.errors import StoreError

FILE_NAME = "sites.json"
_FORMAT = 1


def used_sites(home: Home) -> dict[str, Site]:
    path = home.path / FILE_NAME
    try:
        return {each["key"]: Site.from_json(each) for each in (read_json(path) or {"sites": []})["sites"]}
    except (KeyError, TypeError):
        raise StoreError(f"{path} is damaged. Restore it from a backup.") from None


def save_sites(home: Home, sites: dict[str, Site]) -> None:
    write_json(
        home.path / FILE_NAME, {"format": _FORMAT, "sites": [site.to_json() for site in sites.values()]}
    )
