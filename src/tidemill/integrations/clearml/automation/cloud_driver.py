"""The base of the drivers that `AutoScaler(config, driver)` takes."""

from __future__ import annotations

import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tidemill.integrations.clearml.automation import startup_script
from tidemill.integrations.clearml.automation.fields import Fields
from tidemill.integrations.clearml.automation.overrides import built_in
from tidemill.integrations.clearml.credentials import find_access
from tidemill.model.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Self

LOGGER_NAME = "tidemill.clearml"


@dataclass
class CloudDriver(Fields, ABC):
    git_user: str
    git_pass: str = field(repr=False)
    extra_clearml_conf: str = field(repr=False)
    api_server: str
    web_server: str
    files_server: str
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)
    auth_token: str | None = field(repr=False)
    extra_vm_bash_script: str = field(repr=False)
    docker_image: str = field(repr=False)
    tags: Any = ""
    session: Any = None

    def __attrs_post_init__(self) -> None:
        self.scaler: Any = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is what aws_autoscaler.yaml holds."""
        hyper, configurations = sections_of(config)
        access = find_access()
        return cls(
            git_user=hyper.get("git_user", ""),
            git_pass=hyper.get("git_pass", ""),
            extra_clearml_conf=(
                configurations.get("extra_clearml_conf") or configurations.get("extra_trains_conf") or ""
            ),
            api_server=access.api_host,
            web_server=access.web_host,
            files_server=access.files_host,
            access_key=access.access_key,
            secret_key=access.secret_key,
            auth_token=access.token or None,
            extra_vm_bash_script=configurations.get("extra_vm_bash_script") or "",
            docker_image=hyper.get("default_docker_image") or "",
            tags=hyper.get("tags") or "",
        )

    @abstractmethod
    def spin_up_worker(
        self, resource_conf: dict[str, Any], worker_prefix: str, queue_name: str, task_id: str | None
    ) -> str | None:
        """Starts a machine whose agent registers as `worker_prefix:ID`, and returns that ID."""

    @abstractmethod
    def spin_down_worker(self, instance_id: str) -> None:
        """Ends that machine. It may have ended already."""

    @abstractmethod
    def kind(self) -> str:
        """The cloud's name."""

    @abstractmethod
    def instance_id_command(self) -> str:
        """Shell text with which a machine prints its own id."""

    @abstractmethod
    def instance_type_key(self) -> str:
        """The key of a resource that names its type of machine."""

    def console_log(self, instance_id: str) -> str:
        return ""

    def set_scaler(self, scaler: Any) -> None:
        self.scaler = scaler

    @property
    def logger(self) -> logging.Logger:
        return getattr(getattr(self, "scaler", None), "logger", None) or logging.getLogger(LOGGER_NAME)

    @built_in
    def gen_user_data(
        self, worker_prefix: str, queue_name: str, task_id: str | None, cpu_only: bool = False
    ) -> str:
        """A start-up script for a machine that you launch yourself. It holds the keys."""
        return startup_script.user_data(
            conf=self.clearml_conf(),
            variables={
                "CLEARML_API_HOST": self.api_server,
                "CLEARML_WEB_HOST": self.web_server,
                "CLEARML_FILES_HOST": self.files_server,
                "CLEARML_API_ACCESS_KEY": self.access_key,
                "CLEARML_API_SECRET_KEY": self.secret_key,
                "CLEARML_AUTH_TOKEN": self.auth_token,
                "NVIDIA_VISIBLE_DEVICES": "none" if cpu_only else None,
            },
            instance_id_command=self.instance_id_command(),
            worker_prefix=worker_prefix,
            script=f"{self.extra_vm_bash_script or ''}\n{self.driver_bash_extra(task_id)}",
            queue=queue_name,
            image=self.docker_image,
        )

    @built_in
    def clearml_conf(self) -> str:
        """The text for clearml.conf, before the shell expands it."""
        git = {
            "git_user": os.environ.get("CLEARML_AUTOSCALER_GIT_USER") or self.git_user,
            "git_pass": os.environ.get("CLEARML_AUTOSCALER_GIT_PASSWORD") or self.git_pass,
        }
        lines = "".join(f"agent.{key} = {json.dumps(value or '')}\n" for key, value in git.items())
        return re.sub(r"[$`\\]", r"\\\g<0>", lines) + (self.extra_clearml_conf or "")

    @built_in
    def driver_bash_extra(self, task_id: str | None) -> str:
        return startup_script.run_task_command(task_id) if task_id else ""


def sections_of(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    if not (isinstance(config, Mapping) and isinstance(config.get("configurations"), Mapping)):
        raise InputError("from_config takes a mapping with 'hyper_params' and 'configurations'.")
    return config.get("hyper_params") or {}, config["configurations"]


def parse_tags(s: str) -> list[tuple[str, str]]:
    pairs = [part.partition("=") for part in s.split(",")] if s.strip() else []
    tags = [(key.strip(), value.strip()) for key, _, value in pairs]
    if not all(map(all, tags)):
        raise InputError(f"Write tags as 'team=vision, project=faces', not {s!r}.")
    return tags
