"""Where packages come from, by the project's files and the submitter's settings, and the logins for that."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tidemill.client.environments.declarations.project_files import ProjectFiles, table
from tidemill.inputs.text import error_at

# uv's settings that bear on building a package from its source.
_BUILD_SETTINGS = (
    *("config-settings", "config-settings-package", "no-build-isolation", "no-build-isolation-package"),
    *("extra-build-dependencies", "extra-build-variables", "no-binary", "no-binary-package"),
    *("no-build", "no-build-package", "index-strategy", "python-install-mirror", "python-downloads"),
)
# With these, a build may use the environment's own packages.
_UNISOLATED_SETTINGS = ("no-build-isolation", "no-build-isolation-package", "extra-build-dependencies")
_NODE_VARIABLES = ("UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS", "UV_HTTP_TIMEOUT", "UV_INDEX_STRATEGY")
_LOGIN_IN_URL = re.compile(r"(https?://)([^/\s]*)@")
_TRUE = ("1", "true", "yes", "on")


def without_logins(text: str) -> str:
    return _LOGIN_IN_URL.sub(r"\1", text)


def local_path(url: str) -> str:
    """Empty unless it leads to this machine's disk."""
    return unquote(urlsplit(url).path) if url.startswith("file:") else "" if "://" in url else url


class Indexes:
    """No address in it holds a login. Those are in `logins`, by the address that they are for."""

    def __init__(self, files: ProjectFiles) -> None:
        self._files = files
        self.default = ""
        self.extras: list[str] = []
        self.explicit: list[dict[str, Any]] = []  # which serve only the packages that name them
        self.links: list[str] = []
        self.insecure_hosts: list[str] = []
        self.is_off = False
        self.settings: dict[str, Any] = {}
        self.logins: dict[str, tuple[str, str]] = {}
        self.certificates = os.environ.get("SSL_CERT_FILE", "")
        for folder, settings in self._uv_settings():
            self.take_uv_settings(settings, folder)
        self._take_uv_variables()
        self._known_to_uv, self._has_uv_default = self.addresses(), bool(self.default)
        self._locked: list[str] = []
        pip = self._pip_settings()
        self._take_pip_settings(pip)
        self.constraint_files = (os.environ.get("UV_CONSTRAINT") or pip.get("constraint", "")).split()
        for path in f"{os.environ.get('UV_OVERRIDE', '')} {os.environ.get('UV_EXCLUDE', '')}".split():
            files.note(path)

    def address(self, url: str, folder: Path | None = None) -> str:
        """Takes its login out."""
        if path := local_path(url):
            return os.path.abspath((folder or self._files.workdir) / os.path.expanduser(path))
        if login := _LOGIN_IN_URL.search(url):
            user, _, password = login[2].partition(":")
            self.logins[without_logins(url).removeprefix("git+")] = unquote(user), unquote(password)
        return without_logins(url)

    def add_login(self, url: str, prefix: str) -> None:
        """From the variables that begin so, if they are set."""
        prefix = re.sub(r"\W", "_", prefix).upper()
        if password := os.environ.get(f"{prefix}_PASSWORD"):
            self.logins[url] = os.environ.get(f"{prefix}_USERNAME", ""), password

    def add_netrc_logins(self, urls: list[str]) -> None:
        import netrc

        with contextlib.suppress(OSError, netrc.NetrcParseError):
            known = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
            for url in (*urls, *self.addresses()):
                if login := known.get(urlsplit(url).hostname or ""):
                    self.logins.setdefault(url, (login[0], login[2] or ""))

    def isolates_builds(self) -> bool:
        return not any(map(self.settings.get, _UNISOLATED_SETTINGS))

    def addresses(self) -> list[str]:
        named = [index["url"] for index in self.explicit]
        return list(filter(None, [self.default, *self.extras, *named, *self.links]))

    def _uv_settings(self) -> list[tuple[Path, dict[str, Any]]]:
        """The weakest first."""
        files, environ = self._files, os.environ
        if named := environ.get("UV_CONFIG_FILE"):
            return [(files.note(named).parent, files.toml(named))]
        if environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
            return []
        users = Path(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "uv"
        found = [(folder, files.toml(folder / "uv.toml")) for folder in (Path("/etc/uv"), users)]
        for folder in (files.workdir, *files.workdir.parents):
            if own := files.toml(folder / "uv.toml") or files.pyproject(folder, "tool", "uv"):
                return [*found, (folder, own), (folder, table(own, "pip"))]
        return [*found, *((folder, table(settings, "pip")) for folder, settings in found)]

    def take_uv_settings(self, settings: dict[str, Any], folder: Path) -> None:
        try:
            self.settings |= {key: settings[key] for key in _BUILD_SETTINGS if key in settings}
            if "index-url" in settings:
                self.default = self.address(settings["index-url"], folder)
            self.extras[:0] = [self.address(url, folder) for url in settings.get("extra-index-url", ())]
            self.links += [self.address(url, folder) for url in settings.get("find-links", ())]
            self.insecure_hosts += settings.get("allow-insecure-host", ())
            self.is_off = settings.get("no-index", self.is_off)
            for index in reversed(settings.get("index", ())):
                self._take_index(index, self.address(index["url"], folder))
        except (AttributeError, LookupError, TypeError):
            raise error_at(folder, None, "uv's index settings there are not valid. Try `uv lock`.") from None

    def _take_index(self, index: dict[str, Any], url: str) -> None:
        self.add_login(url, f"UV_INDEX_{index.get('name', '')}")
        if index.get("explicit"):
            self.explicit.append({**index, "url": url})
        elif index.get("format") == "flat":
            self.links.append(url)
        elif index.get("default"):
            self.default = url
        else:
            self.extras.insert(0, url)

    def _take_uv_variables(self) -> None:
        environ = os.environ
        default = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL", "")
        others = f"{environ.get('UV_INDEX', '')} {environ.get('UV_EXTRA_INDEX_URL', '')}".split()
        for typed in filter(None, [*reversed(others), default]):
            self._take_typed(typed, is_default=typed is default)
        self.links += [self.address(url) for url in environ.get("UV_FIND_LINKS", "").split(",") if url]
        self.insecure_hosts += environ.get("UV_INSECURE_HOST", "").split()

    def take_options(self, values: Callable[..., list[str]]) -> None:
        """Those of `uv run`, which `values` gives by their names."""
        for name in ("--extra-index-url", "--index", "--index-url", "-i", "--default-index"):
            for typed in reversed(values(name)):
                self._take_typed(typed, is_default=name not in ("--extra-index-url", "--index"))
        self.links += [self.address(url) for url in values("--find-links", "-f")]
        for strategy in values("--index-strategy"):
            self.settings["index-strategy"] = strategy

    def _take_typed(self, typed: str, *, is_default: bool) -> None:
        name, url = typed.split("=", 1) if re.match(r"[\w.-]+=", typed) else ("", typed)
        self._take_index({"name": name, "default": is_default}, self.address(url))

    def _pip_settings(self) -> dict[str, str]:
        """As pip finds them: https://pip.pypa.io/en/stable/topics/configuration/"""
        import configparser

        environ, home = os.environ, os.path.expanduser("~")
        systems = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
        paths = [*(f"{folder}/pip/pip.conf" for folder in systems), "/etc/pip.conf", f"{home}/.pip/pip.conf"]
        paths += [f"{home}/Library/Application Support/pip/pip.conf"] if sys.platform == "darwin" else []
        paths += [f"{environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip/pip.conf"]
        paths += [f"{environ['VIRTUAL_ENV']}/pip.conf"] if environ.get("VIRTUAL_ENV") else []
        paths += filter(None, [environ.get("PIP_CONFIG_FILE")])
        parser = configparser.RawConfigParser(strict=False)
        for path in () if environ.get("PIP_CONFIG_FILE") == os.devnull else filter(self._files.has, paths):
            try:
                parser.read_string(self._files.text(path))
            except configparser.Error:  # its message would show the line, which may hold a password
                raise error_at(path, None, "pip's settings cannot be read. Try `pip config list`.") from None
        pairs = [pair for name in ("global", "install") if name in parser for pair in parser.items(name)]
        pairs += [(name[4:], value) for name, value in environ.items() if name.startswith("PIP_") and value]
        return {name.lower().replace("_", "-"): value for name, value in pairs}

    def _take_pip_settings(self, pip: dict[str, str]) -> None:
        """uv ignores them. They count where uv's own name no index."""
        self.certificates = self.certificates or os.path.expanduser(pip.get("cert", ""))
        self.insecure_hosts += pip.get("trusted-host", "").split()
        self.links += [self.address(url) for url in pip.get("find-links", "").split()]
        if not (self.default or self.extras):
            self.default = self.address(pip["index-url"]) if pip.get("index-url") else ""
            self.is_off |= pip.get("no-index", "").lower() in _TRUE
            for url in pip.get("extra-index-url", "").split():
                self.add_extra(url)

    def add_extra(self, url: str) -> None:
        """With pip's rule: the best version of any index wins."""
        self.extras.append(self.address(url))
        self.settings.setdefault("index-strategy", "unsafe-best-match")

    def take_lock(self, text: str, folder: Path) -> None:
        """A uv.lock may have been made with an index that was named only on the command line."""
        named = sorted({self.address(url, folder) for url in re.findall(r'registry = "(.*?)"', text)})
        known = [url.rstrip("/") for url in self._known_to_uv]
        self._locked = [url for url in named if url.rstrip("/") not in known]
        self.links += [path for path in self._locked if "://" not in path]
        if len(urls := [url for url in self._locked if "://" in url]) == 1 and not self.default:
            self.default = urls[0]

    def lock_variables(self) -> dict[str, str]:
        """With these, uv holds a lock against the project, and not against other indexes than its own."""
        urls = [url for url in self._locked if "://" in url]
        logins = {url.rstrip("/"): url for url in self.logins}
        variables = {"SSL_CERT_FILE": self.certificates} if self.certificates else {}
        if len(urls) == 1 and not self._has_uv_default:
            variables["UV_DEFAULT_INDEX"] = self.with_login(logins.get(urls[0].rstrip("/"), urls[0]))
        if folders := [path for path in self._locked if "://" not in path]:
            variables["UV_FIND_LINKS"] = ",".join(filter(None, [os.environ.get("UV_FIND_LINKS"), *folders]))
        return variables

    def with_login(self, url: str) -> str:
        if url not in self.logins:
            return Path(url).as_uri() if url.startswith("/") else url
        user, password = (quote(part, safe="") for part in self.logins[url])
        return url.replace("://", f"://{user}{':' if password else ''}{password}@", 1)

    def resolver_variables(self) -> dict[str, str]:
        """For uv on this machine. They hold logins, which a command line would show to other users."""
        variables = {
            "UV_DEFAULT_INDEX": self.default and self.with_login(self.default),
            "UV_EXTRA_INDEX_URL": " ".join(map(self.with_login, self.extras)),
            "UV_FIND_LINKS": ",".join(self.with_login(url) for url in self.links if _exists(url)),
            "UV_INSECURE_HOST": " ".join(self.insecure_hosts),
            "UV_INDEX_STRATEGY": os.environ.get("UV_INDEX_STRATEGY") or self.settings.get("index-strategy"),
            "SSL_CERT_FILE": self.certificates,
        }
        return {name: value for name, value in variables.items() if value} | self._git_logins()

    def _reachable(self, urls: list[str], has_submitters_files: bool) -> list[str]:
        return [
            url
            for url in dict.fromkeys(urls)
            if url and (_exists(url) if has_submitters_files else "://" in url)
        ]

    def node_config(self, has_submitters_files: bool, shipped_links: list[str]) -> dict[str, Any]:
        """A uv.toml. uv finds a login by the name of an index, so each address with one is named."""
        default = self._reachable([self.default], has_submitters_files)
        indexes: list[dict[str, Any]] = [
            {"url": url} for url in self._reachable(self.extras, has_submitters_files)
        ]
        indexes += [{"url": url, "default": True} for url in default]
        for number, url in enumerate(sorted(self.logins)):
            known = next((index for index in indexes if index["url"] == url), None)
            if known is None:
                indexes.append(known := {"url": _origin(url), "explicit": True})
            known["name"] = f"login{number}"
        return {
            **self.settings,
            "index": indexes,
            "find-links": [*self._reachable(self.links, has_submitters_files), *shipped_links],
            "allow-insecure-host": self.insecure_hosts,
            "no-index": self.is_off or bool(self.default and not default),
        }

    def node_variables(self, has_submitters_files: bool) -> dict[str, str]:
        """None is a secret. Those of pip are for a setup."""
        variables = {name: os.environ[name] for name in _NODE_VARIABLES if name in os.environ}
        return variables | {
            name: without_logins(v) for name, v in self._pip_variables(has_submitters_files).items()
        }

    def _pip_variables(self, has_submitters_files: bool) -> dict[str, str]:
        urls = {"PIP_INDEX_URL": [self.default], "PIP_EXTRA_INDEX_URL": self.extras}
        variables = {
            n: " ".join(map(self.with_login, self._reachable(u, has_submitters_files)))
            for n, u in urls.items()
        }
        variables["PIP_TRUSTED_HOST"] = " ".join(self.insecure_hosts)
        return {name: value for name, value in variables.items() if value}

    def secret_variables(self) -> dict[str, str]:
        variables = {
            n: value for n, value in self._pip_variables(False).items() if _LOGIN_IN_URL.search(value)
        }
        for number, url in enumerate(sorted(self.logins)):
            names = (f"UV_INDEX_LOGIN{number}_{part}" for part in ("USERNAME", "PASSWORD"))
            variables.update(zip(names, self.logins[url], strict=True))
        return variables | self._git_logins()

    def _git_logins(self) -> dict[str, str]:
        variables = {}
        for number, url in enumerate(sorted(self.logins)):
            variables[f"GIT_CONFIG_KEY_{number}"] = f"url.{_origin(self.with_login(url))}.insteadOf"
            variables[f"GIT_CONFIG_VALUE_{number}"] = _origin(url)
            variables["GIT_CONFIG_COUNT"] = str(number + 1)
        return variables


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}/"


def _exists(url: str) -> bool:
    return "://" in url or os.path.exists(url)
