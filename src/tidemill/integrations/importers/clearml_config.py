"""A ClearML autoscaler's file as a config.yaml: a pool for each resource, and the same queues."""

from __future__ import annotations

from tidemill.inputs.text import FilePath
from tidemill.inputs.yaml_text import read_yaml
from tidemill.integrations.importers.clearml_file import ClearmlFile, clearml_file_of
from tidemill.integrations.importers.draft import Draft, Imported
from tidemill.integrations.importers.secrets import Secrets
from tidemill.integrations.importers.sections import Section

_RESOURCES = "configurations.resource_configurations"
_USE_A_PROFILE = "keys are never copied. Put them in an AWS profile, and name it with 'profile:'"
_AGENT_ONLY = "it is for ClearML's agent. `tidemill clearml` uses it from the original file"
_LEFT_OUT = {
    "hyper_params": {
        "cloud_credentials_key": _USE_A_PROFILE,
        "cloud_credentials_secret": _USE_A_PROFILE,
        "cloud_credentials_token": _USE_A_PROFILE,
        "git_user": _AGENT_ONLY,
        "git_pass": _AGENT_ONLY,
        "workers_prefix": _AGENT_ONLY,
        "default_docker_image": "give it to each job, with --image",
        "polling_interval_time_min": "Tidemill acts when a job is submitted",
    },
    "configurations": {"extra_clearml_conf": _AGENT_ONLY, "extra_trains_conf": _AGENT_ONLY},
}


def import_clearml(path: FilePath) -> Imported:
    document = read_yaml(path)
    file = clearml_file_of(document)
    draft = Draft(Secrets(document.data))
    root = Section(document, document.data)
    for section_name, reasons in _LEFT_OUT.items():
        section = root.child(section_name)
        for key in filter(section.has, reasons):
            draft.unmapped([section.place(key)], reasons[key])
    draft.unmapped(file.unmapped, "check its spelling, or look for a pool's key that does the same")
    pool_names = _add_pools(file, draft)
    for queue, entries in file.queues.items():
        if entries:
            draft.queues[queue] = list(dict.fromkeys(pool_names[entry.resource] for entry in entries))
        else:
            draft.unmapped([f"configurations.queues.{queue}"], "it has no resource")
    return draft.finish("Imported from a ClearML autoscaler's file. Add a budget before you use it.")


def _add_pools(file: ClearmlFile, draft: Draft) -> dict[str, str]:
    script = file.bash_script.strip() and draft.script(
        "configurations.extra_vm_bash_script", file.bash_script
    )
    used = {entry.resource for entries in file.queues.values() for entry in entries}
    pool_names = {}
    for name, resource in file.resources.items():
        place = f"{_RESOURCES}.{name}"
        settings = file.pool_settings(name)
        settings.pop("credentials", None)
        if "user_data" in settings:
            settings["user_data"] = draft.script(
                f"{place}.extra_configurations.UserData", str(settings["user_data"])
            )
        elif script:  # ClearML runs it as root at the first boot, as user-data runs
            settings["user_data"] = script if script.startswith("#!") else f"#!/bin/bash\n{script}"
        if resource.cpu_only:
            draft.unmapped([f"{place}.cpu_only"], "a job sees only the GPUs that it asks for")
        if name not in used:
            draft.note(place, "no queue uses it, so its max_nodes is 0")
        pool_names[name] = draft.add_pool(name, settings, place)
    return pool_names
