"""The files and variables that the agent starts with."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import CA_VARIABLE, CONF_VARIABLE, GIT_VARIABLE, IMAGE_VARIABLE, SCRIPT_VARIABLE

_KEY_VARIABLES = ("CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY", "CLEARML_AUTH_TOKEN")
_LEAST_HIDDEN_CHARS = 4
# ${a.b} and ${?A} mean nothing to a shell, and are left for the agent.
_HOCON_REFERENCE = re.compile(r"(?<!\\)(?=\$\{(\?\w|\w+\.))")
_SHELL_VARIABLE = re.compile(r"(?<!\\)\$(?:([A-Za-z_]\w*)|\{(\w+)\})")
_DOCKER_VARIABLE = re.compile(r"(?:-e|--env)[ =]?[\"']?\w+=[\"']?([^\s\"']+)")


def secret_words() -> list[bytes]:
    words = [
        *map(os.environ.get, _KEY_VARIABLES),
        json.loads(os.environ.get(GIT_VARIABLE, "{}")).get("git_pass"),
        *_DOCKER_VARIABLE.findall(os.environ.get(IMAGE_VARIABLE, "")),
    ]
    return [os.fsencode(word) for word in words if word and len(word) >= _LEAST_HIDDEN_CHARS]


@contextmanager
def prepared(options: argparse.Namespace, private: Path) -> Iterator[dict[str, str]]:
    """Yields the agent's environment."""
    env = dict(os.environ)
    # Extra scripts add to ~/clearml.conf. On a local pool that file is the user's own, and is left alone.
    conf = private / "clearml.conf" if options.local else Path.home() / "clearml.conf"
    original = conf.read_bytes() if conf.exists() else b""
    arguments = ["--config-file", str(conf), "daemon", f"--queue={options.queue}"]
    if image := env.pop(IMAGE_VARIABLE, ""):
        arguments.append(f"--docker={image}")
    orders = {"arguments": arguments, "max_idle_s": options.max_idle}
    _write(private / "orders.json", json.dumps(orders).encode())
    _write(private / "extra.sh", os.fsencode(env.pop(SCRIPT_VARIABLE, "").replace("\r\n", "\n")))
    _write(private / "state", b"")
    if bundle := env.pop(CA_VARIABLE, ""):
        _write(private / "ca.pem", bundle.encode())
    lines = _own_conf(env, private / "ca.pem" if bundle else None)
    extra_conf = env.pop(CONF_VARIABLE, "").replace("\r\n", "\n")
    _write(private / "conf.sh", os.fsencode(_printing_script(extra_conf)))
    _write(conf, b"\n".join([original, *map(os.fsencode, lines), b""]))
    suffix = f"-{env['TIDEMILL_JOB_ID']}" if options.local else ""
    env["DYNAMIC_INSTANCE_ID"] = env["TIDEMILL_INSTANCE_ID"] + suffix
    env["CLEARML_WORKER_ID"] = f"{options.id_prefix}:{env['DYNAMIC_INSTANCE_ID']}"
    env["CLEARML_CONFIG_FILE"] = str(conf)
    env.setdefault("CLEARML_AGENT_TEMP_STDOUT_FILE_DIR", str(private))  # it keeps a copy of its conf there
    if options.cpu_only or not env.get("CUDA_VISIBLE_DEVICES"):  # else Docker would ask for every GPU
        env.update(NVIDIA_VISIBLE_DEVICES="none", CUDA_VISIBLE_DEVICES="")
    _warn_of_unset_variables(extra_conf, env)
    try:
        yield env
    finally:
        if original:
            _write(conf, original)
        else:
            conf.unlink(missing_ok=True)


def _printing_script(conf: str) -> str:
    """ClearML's own start-up script has the text in a here-document, so the shell expands it."""
    end, text = f"END_{os.urandom(8).hex()}", _HOCON_REFERENCE.sub(r"\\", conf)
    return f"cat <<{end}\n{text}\n\n{end}\n"


def _warn_of_unset_variables(conf: str, env: dict[str, str]) -> None:
    """By line, since what looks like a name may be part of a password."""
    for number, line in enumerate(conf.split("\n"), 1):
        if any((plain or braced) not in env for plain, braced in _SHELL_VARIABLE.findall(line)):
            print(
                f"tidemill: line {number} of extra_clearml_conf has a $VARIABLE that is not set, and becomes "
                "empty. Write \\$ for a dollar sign, or \\${NAME} for what extra_vm_bash_script exports.",
                file=sys.stderr,
            )


def _own_conf(env: dict[str, str], bundle: Path | None) -> list[str]:
    git = json.loads(env.pop(GIT_VARIABLE, "{}"))
    settings = {f"agent.{key}": value for key, value in git.items() if value}
    settings["agent.disable_agent_update_check"] = True
    if bundle:
        settings["api.verify_certificate"] = str(bundle)
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def _write(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.chmod(0o600)
    path.write_bytes(content)
