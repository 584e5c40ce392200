"""The user-data of a machine that a subclass launches by itself. Tidemill's own machines never run it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from tidemill.integrations.clearml.worker.agent_versions import REQUIREMENT

# cloud-init, which runs the script, has noted it. The metadata service may demand a token.
EC2_INSTANCE_ID_COMMAND = "cat /var/lib/cloud/data/instance-id"
_OPENING = [
    "#!/bin/bash",
    "trap 'shutdown -h now' EXIT  # however the agent ends, the machine has no more use",
    "export HOME=/root DEBIAN_FRONTEND=noninteractive",
    "for _ in $(seq 150); do LC_ALL=C apt-get -qq update 2>&1 | grep 'not get lock' || break; sleep 2; done",
    "apt-get -qq -o DPkg::Lock::Timeout=300 install git python3-pip python3-venv",
    "apt-get -qq -o DPkg::Lock::Timeout=300 install build-essential python3-dev",
    "python3 -m venv /clearml_agent_venv && . /clearml_agent_venv/bin/activate",
    f"python -m pip install -q '{REQUIREMENT}'",
]
_AGENT = "python -m clearml_agent --config-file /root/clearml.conf"


def template_lines() -> list[str]:
    """For `str.format`, with the fields that subclasses of the first AwsAutoScaler fill in."""
    return [
        *_OPENING,
        """printf 'agent.git_%s = "%s"\\n' user '{git_user}' pass '{git_pass}' >>/root/clearml.conf""",
        """printf '%s\\n' "{clearml_conf}" >>/root/clearml.conf""",
        "export CLEARML_API_HOST='{api_server}' CLEARML_WEB_HOST='{web_server}'",
        "export CLEARML_FILES_HOST='{files_server}'",
        "export CLEARML_API_ACCESS_KEY='{access_key}' CLEARML_API_SECRET_KEY='{secret_key}'",
        f"export DYNAMIC_INSTANCE_ID=$({EC2_INSTANCE_ID_COMMAND})",
        "export CLEARML_WORKER_ID='{worker_id}':$DYNAMIC_INSTANCE_ID",
        ". ~/.bashrc",
        "{bash_script}",
        _AGENT + " daemon --queue '{queue}' {docker}",
    ]


def run_task_command(task_id: str) -> str:
    return f"{_AGENT} execute --id {shlex.quote(task_id)}"


def user_data(
    *,
    conf: str,
    variables: Mapping[str, str | None],
    instance_id_command: str,
    worker_prefix: str,
    script: str,
    queue: str,
    image: str,
) -> str:
    arguments = ["daemon", "--queue", queue, *(["--docker", image] if image else [])]
    lines = [
        *_OPENING,
        f"cat >>/root/clearml.conf <<END_OF_CLEARML_CONF\n{conf}\nEND_OF_CLEARML_CONF",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items() if value),
        f"export DYNAMIC_INSTANCE_ID=$({instance_id_command})",
        f"export CLEARML_WORKER_ID={shlex.quote(worker_prefix)}:$DYNAMIC_INSTANCE_ID",
        ". ~/.bashrc",
        script,
        f"{_AGENT} {shlex.join(arguments)}",
    ]
    return "\n".join(lines) + "\n"
