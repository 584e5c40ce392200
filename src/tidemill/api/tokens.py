"""Tokens, kept as hashes in one small file of the home. Works with or without a controller."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from tidemill.common.filesystem import write_atomically
from tidemill.model.errors import ConflictError, InputError, NotFoundError, StoreError

TOKENS_FILE = "tokens.json"
FORMAT_VERSION = 1
ROLES = VIEWER, USER, ADMIN = "viewer", "user", "admin"  # each may do what those before it may
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"
SECRET_PREFIX = "tm_"
SECRET_BYTES = 32
MAX_TOKENS = 10_000
LOCK_TIMEOUT_S = 5.0


@dataclass(frozen=True, slots=True)
class TokenView:
    name: str
    role: str
    created_at: str


def new_secret() -> str:
    return secrets.token_urlsafe(SECRET_BYTES)


def fingerprint(secret: str) -> str:
    # A secret is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode("utf-8", "replace")).hexdigest()


class TokenFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / TOKENS_FILE
        self._stamp: tuple[int, int, int] | None = None
        self._tokens: dict[str, TokenView] = {}

    def current(self) -> dict[str, TokenView]:
        """By fingerprint. The same object is returned until the file changes."""
        try:
            status = self.path.stat()
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        except FileNotFoundError:
            stamp = None
        if stamp != self._stamp:
            self._tokens, self._stamp = self._read(), stamp
        return self._tokens

    def views(self) -> list[TokenView]:
        return sorted(self.current().values(), key=lambda token: token.name)

    def create(self, name: str, role: str) -> str:
        """Returns the secret, which cannot be recovered later."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(
                f"{name[:80]!r} cannot name a token. Use up to 64 letters, digits and the signs . _ @ -, "
                "starting with a letter or a digit."
            )
        if role not in ROLES:
            raise InputError(f"There is no role {role[:80]!r}. Use one of: {', '.join(ROLES)}.")
        secret = SECRET_PREFIX + new_secret()
        with self._editing() as tokens:
            if any(token.name == name for token in tokens.values()):
                raise ConflictError(
                    f"{name} has a token. To replace it, run `tidemill token revoke {name}` first."
                )
            if len(tokens) >= MAX_TOKENS:
                raise ConflictError(f"There are already {MAX_TOKENS:,} tokens. Revoke some first.")
            created_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
            tokens[fingerprint(secret)] = TokenView(name, role, created_at)
        return secret

    def revoke(self, name: str) -> None:
        with self._editing() as tokens:
            key = next((key for key, token in tokens.items() if token.name == name), None)
            if key is None:
                raise NotFoundError(f"There is no token named {name[:80]!r}. See `tidemill token list`.")
            del tokens[key]

    def _read(self) -> dict[str, TokenView]:
        try:
            content = json.loads(self.path.read_bytes())
            if content["version"] > FORMAT_VERSION:
                raise StoreError(f"{self.path} was written by a newer Tidemill. Upgrade this one.")
            tokens = {row.pop("sha256"): TokenView(**row) for row in content["tokens"]}
            if any(token.role not in ROLES for token in tokens.values()):
                raise ValueError("unknown role")
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StoreError(
                f"Cannot read {self.path} ({error}). Restore it, or remove it and create the tokens again."
            ) from None
        return tokens

    @contextmanager
    def _editing(self) -> Iterator[dict[str, TokenView]]:
        from filelock import FileLock

        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_TIMEOUT_S, mode=0o600):
                tokens = self._read()
                yield tokens
                self._write(tokens)
        except OSError as error:
            raise StoreError(f"Cannot write {self.path}: {error.strerror or error}.") from None

    def _write(self, tokens: dict[str, TokenView]) -> None:
        rows = [{**dataclasses.asdict(token), "sha256": key} for key, token in tokens.items()]
        write_atomically(self.path, json.dumps({"version": FORMAT_VERSION, "tokens": rows}, indent=1) + "\n")
