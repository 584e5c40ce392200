"""The steps that the provider adds to a cluster file's commands."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from tidemill.integrations.ray.node import NodeError, default_python, health, installing, say

FOLDER = ".tidemill-ray"  # in the login's home
PREPARE, HEAD, WORKER, CHECK = "prepare", "head", "worker", "check"


def main(ray_version: str, botocore_version: str) -> None:
    """After `head` or `worker` comes a command of Ray's. It is run in the very shell that the file set up."""
    archive, step, command = Path(sys.argv[0]).absolute(), sys.argv[1], sys.argv[2:]
    folder = archive.parent.with_name(FOLDER)
    try:
        if step == PREPARE:
            default_python.prepare(folder)
        elif step == CHECK:
            health.wait_for_autoscaler()
            say("the autoscaler is running, and may launch workers")
        elif command[1] != "stop" or shutil.which(command[0]):
            program = installing.provide_ray(command[0], ray_version)
            if step == HEAD and command[1] != "stop":
                installing.provide_tidemill(installing.python_of(program), archive, folder, botocore_version)
            os.execv(program, command)
    except NodeError as error:
        say(str(error))
        sys.exit(1)
