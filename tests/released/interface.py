"""Lists what users' programs can depend on, one name to a line.

To record a release, run this with that release's package first on the path:

    python -m tests.released.interface > tests/released/COMMIT.txt
"""

import contextlib
import importlib
import inspect
import json
import sys
import tempfile

import click
from prometheus_client.parser import text_string_to_metric_families

from tests.support.homes import TempHome
from tests.support.servers import TeamServer
from tidemill import cli

PUBLIC_MODULES = (
    "tidemill",
    "tidemill.cluster",
    "tidemill.integrations.dask",
    "tidemill.integrations.ray",
    "tidemill.integrations.clearml",
    "tidemill.cluster.compat",
)
CONFIG = {"pools": {"here": {"provider": "local", "allow_remote": True}}}
JOB_VARIABLE_PREFIXES = ("TIDEMILL_", "MASTER_", "PET_", "CUDA_VISIBLE_DEVICES")
JSON_COMMANDS = (["status"], ["jobs"], ["show", "1"], ["nodes"], ["cost"], ["submit", "--dry-run", "true"])


def commands(command, path="tidemill"):
    yield f"command {path}"
    for option in command.params:
        if isinstance(option, click.Option):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            yield from (f"command {path} {flag}{value}" for flag in (*option.opts, *option.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def arguments(path, function):
    """A positional argument keeps its place, and one that may be left out stays so."""
    yield path
    with contextlib.suppress(ValueError):  # a built-in has no signature
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            yield f"{path}({each.name})"
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                yield f"{path}({each.name}) at {place}"
            if each.default is not each.empty:
                yield f"{path}({each.name}) optional"


def python_names(module):
    for name in module.__all__:
        path, value = f"python {module.__name__}.{name}", getattr(module, name)
        yield from arguments(path, value) if callable(value) else [path]
        own_classes = [
            each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("tidemill")
        ]
        for member in {member for each in own_classes for member in vars(each) if member[0] != "_"}:
            found = inspect.getattr_static(value, member)
            yield from (
                arguments(f"{path}.{member}", found) if inspect.isfunction(found) else [f"{path}.{member}"]
            )


def schema_keys(schema, document, path, within=()):
    """By the path to each key, so that the names of the schema's own definitions are free to change."""
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for part in reference.split("/")[1:]:
            target = target[part]
        yield from schema_keys(target, document, path, (*within, reference))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from schema_keys(inner, document, f"{path}.{name}", within)
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    alternatives = [inner for word in ("anyOf", "oneOf", "allOf") for inner in schema.get(word, ())]
    for inner in (*alternatives, *map(schema.get, ("items", "additionalProperties", "then", "else"))):
        yield from schema_keys(inner, document, path, within)


def routes(document):
    for url, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (path := f"route {method.upper()} {url}")
            yield from (f"{path} {each['in']} {each['name']}" for each in operation.get("parameters", ()))
            replies = {status: reply for status, reply in operation["responses"].items() if status[0] == "2"}
            for part, body in {"body": operation.get("requestBody", {}), **replies}.items():
                for content in body.get("content", {}).values():
                    yield from schema_keys(content.get("schema"), document, f"{path} {part} ")


def json_keys(value):
    record = value[0] if isinstance(value, list) else value
    return record.keys()


def interface(home):
    """`home` is a new one, with CONFIG."""
    lines = {*commands(cli.tidemill)}
    for name in PUBLIC_MODULES:
        lines.update(python_names(importlib.import_module(name)))
    for file in ("config", "jobs"):
        schema = json.loads(home.cli("schema", file).stdout)
        lines.update(schema_keys(schema, schema, f"key {file}.yaml "))
    with contextlib.closing(TeamServer(home)) as server:
        lines.update(routes(server.http("ada").get("/openapi.json").json()))
        job = server.finish([sys.executable, "-c", "import os; print(*os.environ)"])
        names = set(home.cli("logs", job["id"]).stdout.split()) - home.environ().keys()
        lines.update(f"variable {name}" for name in names if name.startswith(JOB_VARIABLE_PREFIXES))
        for family in text_string_to_metric_families(server.http("ada", prefix="").get("/metrics").text):
            if family.name.startswith("tidemill_"):
                lines.add(f"metric {family.name} {family.type}")
                lines.update(
                    f"metric {family.name} {label}" for each in family.samples for label in each.labels
                )
        for command in JSON_COMMANDS:
            lines.update(f"json {command[0]} {key}" for key in json_keys(home.json(*command)))
    return sorted(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.closing(TempHome(root, CONFIG)) as new_home:
        print(*interface(new_home), sep="\n")
