"""ClearML's AutoScaler: as it is built with a driver, and as it was built with two groups of settings."""

from __future__ import annotations

import enum
import importlib
import inspect
import logging
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from tidemill.client.local_controller.starting import StoppedError
from tidemill.integrations.clearml.automation.aws_driver import AWSDriver
from tidemill.integrations.clearml.automation.cloud_driver import LOGGER_NAME, sections_of
from tidemill.integrations.clearml.automation.cloud_driver import CloudDriver as CloudDriver
from tidemill.integrations.clearml.automation.fields import Fields, field_names
from tidemill.integrations.clearml.automation.machine_loop import MachineLoop, Methods
from tidemill.integrations.clearml.automation.machines import WorkerId as WorkerId
from tidemill.integrations.clearml.automation.overrides import built_in, overridden
from tidemill.integrations.clearml.automation.settings import access_of, outline_of
from tidemill.integrations.clearml.automation.worker_jobs import WorkerJobs
from tidemill.integrations.clearml.autoscaler import Autoscaler
from tidemill.integrations.clearml.credentials import ClearmlAccess, find_access
from tidemill.integrations.clearml.polling import Event, PollingLoop
from tidemill.integrations.clearml.server import ClearmlServer
from tidemill.integrations.clearml.worker_groups import PoolOptions
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Self

_SPIN_METHODS = ("spin_up_worker", "spin_down_worker")
_SPIN_UP_NAMES = ("resource", "worker_prefix", "queue_name", "task_id")
# Steps of ClearML's own loop, which Tidemill's does not have.
_UNCALLED_METHODS = (
    *("ensure_queues", "queue_mapping", "get_workers", "stale_workers", "is_worker_still_idle", "set_auth"),
    *("update_idle_workers", "report_app_stats", "monitor_startup", "instance_log_thread"),
)
# The keys of aws_autoscaler.yaml that the first classes have no field for.
_LATER_KEYS = (
    *("cloud_credentials_token", "use_credentials_chain", "use_iam_instance_profile"),
    *("iam_arn", "iam_name", "tags"),
)
_EC2_INSTANCE_ID = re.compile(r"i-[0-9a-f]+")
_LEVELS = {
    **dict.fromkeys(("failed", "leaked"), logging.ERROR),
    **dict.fromkeys(("outage", "stalled", "capped", "left-running"), logging.WARNING),
}


class State(str, enum.Enum):
    STARTING = "starting"
    READY = "ready"
    RUNNING = "running"
    STOPPED = "stopped"


@dataclass
class ScalerConfig(Fields):
    max_idle_time_min: float = 15
    polling_interval_time_min: float = 5
    max_spin_up_time_min: float = 30
    workers_prefix: str = "dynamic_worker"
    resource_configurations: Any = None
    queues: Any = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is what aws_autoscaler.yaml holds."""
        hyper, configurations = sections_of(config)
        given = {**hyper, **configurations}
        built = cls(**{key: given[key] for key in field_names(ScalerConfig) if key in given})
        built._unknown_keys = _unknown(given, AutoScaler.Settings, AutoScaler.Configuration, cls)
        return built

    def __attrs_post_init__(self) -> None:
        self._unknown_keys: list[str] = []


class AutoScaler:
    """`AutoScaler(config, driver)`, or as the base of a class that is built as `(settings, configuration)`.

    `pool` and `job_options` are Tidemill's own, and mean what the options of `tidemill clearml` do.
    """

    @dataclass
    class Settings(Fields):
        git_user: str = ""
        git_pass: str = field(default="", repr=False)
        cloud_credentials_key: str = field(default="", repr=False)
        cloud_credentials_secret: str = field(default="", repr=False)
        cloud_credentials_region: str | None = None
        default_docker_image: str = "nvidia/cuda"
        max_idle_time_min: float = 15
        polling_interval_time_min: float = 5
        max_spin_up_time_min: float = 30
        workers_prefix: str = "dynamic_worker"
        cloud_provider: str = ""

    @dataclass
    class Configuration(Fields):
        resource_configurations: Any = None
        queues: Any = None
        extra_trains_conf: str = field(default="", repr=False)
        extra_clearml_conf: str = field(default="", repr=False)
        extra_vm_bash_script: str = field(default="", repr=False)

    _has_spin_methods: ClassVar[bool] = False  # whether the inherited ones do anything

    def __init__(
        self,
        config: Any = None,
        driver: Any = None,
        logger: logging.Logger | None = None,
        *,
        settings: Any = None,
        configuration: Any = None,
        pool: str | None = None,
        job_options: Mapping[str, object] | None = None,
    ) -> None:
        self.logger, self.state = logger or _default_logger(), State.STARTING
        self._worker_jobs = WorkerJobs(PoolOptions(pool, job_options or {}))
        self._stop_event = threading.Event()
        self._has_driver = hasattr(driver, "spin_up_worker")
        if self._has_driver:
            self.driver = driver
            driver.set_scaler(self)
            self._take_timings(config)
            self.resource_configurations, self.queues = config.resource_configurations, config.queues
            self._warn_of_keys(getattr(config, "_unknown_keys", []))
        else:
            self._take_settings(
                config if settings is None else settings, driver if configuration is None else configuration
            )
        access = access_of(driver) if self._has_driver else find_access()
        self.api_server, self.web_server = access.api_host, access.web_host
        self.files_server = access.files_host
        self.access_key, self.secret_key = access.access_key, access.secret_key
        self.auth_token = access.token or None
        file = outline_of(self)
        self.max_idle_time_min, self.max_spin_up_time_min = file.max_idle_s / 60, file.max_spin_up_s / 60
        self.polling_interval_time_min = file.polling_interval_s / 60
        if not self.sanity_check():
            raise InputError("The autoscaler's sanity_check failed. Give each queue resources of its own.")
        self.state = State.READY

    def _take_timings(self, source: Any) -> None:
        self.max_idle_time_min, self.workers_prefix = source.max_idle_time_min, source.workers_prefix
        self.polling_interval_time_min = source.polling_interval_time_min
        self.max_spin_up_time_min = source.max_spin_up_time_min

    def _take_settings(self, settings: Any, configuration: Any) -> None:
        self._later_settings = {
            key: settings[key] for key in _LATER_KEYS if isinstance(settings, Mapping) and key in settings
        }
        settings = self._built(self.Settings, settings)
        configuration = self._built(self.Configuration, configuration)
        self._take_timings(settings)
        self.git_user, self.git_pass = settings.git_user, settings.git_pass
        self.cloud_credentials_key = settings.cloud_credentials_key
        self.cloud_credentials_secret = settings.cloud_credentials_secret
        self.cloud_credentials_region = settings.cloud_credentials_region
        self.default_docker_image = settings.default_docker_image
        self.cloud_provider = settings.cloud_provider
        self.resource_configurations = configuration.resource_configurations
        self.queues = configuration.queues
        self.extra_clearml_conf = configuration.extra_clearml_conf or configuration.extra_trains_conf or ""
        self.extra_trains_conf = self.extra_clearml_conf
        self.extra_vm_bash_script = configuration.extra_vm_bash_script or ""

    def _built(self, kind: type[Any], given: Any) -> Any:
        if isinstance(given, Mapping):
            self._warn_of_keys(_unknown(given, kind))
            return kind(**{key: given[key] for key in field_names(kind) if key in given})
        if not all(hasattr(given, key) for key in field_names(kind)):
            raise InputError(
                f"{type(self).__name__} takes a ScalerConfig and a driver, or settings and a configuration. "
                f"Give a dict or a {kind.__name__}, not a {type(given).__name__}."
            )
        return given

    def _warn_of_keys(self, keys: list[str]) -> None:
        if keys:
            cure = "Check their spelling against aws_autoscaler.yaml."
            self.logger.warning("Tidemill does not use these keys: %s. %s", ", ".join(keys), cure)

    @property
    def resource_to_queue(self) -> dict[str, str]:
        return {name: queue for queue, entries in self.queues.items() for name, _ in entries}

    @cached_property
    def api_client(self) -> Any:
        """ClearML's own, for a subclass's use. It needs the package `clearml`."""
        return importlib.import_module("clearml.backend_api.session.client").APIClient()

    def sanity_check(self) -> bool:
        """A worker's id names its resource and not its queue, so no resource may serve two queues."""
        return len(self.resource_to_queue) == sum(map(len, self.queues.values()))

    # What a subclass may define anew

    @built_in
    def spin_up_worker(self, resource: str, worker_id_prefix: str, queue_name: str) -> str | None:
        """Starts a machine whose agent registers as `worker_id_prefix:resource:TYPE:ID`."""

    @built_in
    def spin_down_worker(self, instance_id: str) -> None:
        """Ends that machine. It may have ended already."""

    @built_in
    def extra_allocations(self) -> list[Any]:
        """Resources to spin up whatever the queues hold. It is asked once in each polling interval."""
        return []

    @built_in
    def gen_worker_prefix(self, resource: str, resource_conf: Mapping[str, Any]) -> str:
        key = self.driver.instance_type_key() if self._has_driver else "instance_type"
        return f"{self.workers_prefix}:{resource}:{resource_conf[key]}"

    # Running

    def start(self) -> None:
        """Scales until `stop()`, Ctrl-C or `tidemill down`. A mistake in the settings is raised at once."""
        self.state = State.RUNNING
        try:
            self.supervisor()
        except StoppedError as error:
            self.logger.info("%s", error)
        finally:
            self.state = State.STOPPED

    def stop(self) -> None:
        """Makes `start` return. Workers go on, and Tidemill's leave when they are idle."""
        self._stop_event.set()
        self.state = State.STOPPED

    def supervisor(self) -> None:
        self._loop().run(self._stop_event)

    def _loop(self) -> PollingLoop:
        owner = self.driver if self._has_driver else self
        own = overridden(owner, *_SPIN_METHODS)
        self._check_methods(own)
        options, client = self._worker_jobs.options, self._worker_jobs.client
        server = self._worker_jobs.server = ClearmlServer(self._access_to_poll_with())
        # A subclass's own spin_up_worker may never pass its resources on, so they are checked if it does.
        if "spin_up_worker" in own:
            file = outline_of(self)
        else:
            file = self._aws_file()
            self._worker_jobs.warn_once(self.logger, file, owner.api_server)
        if own or overridden(self, "extra_allocations", "gen_worker_prefix") or overridden(owner, "creds"):
            return MachineLoop(file, options, server, client, self._tell, self._methods())
        return Autoscaler(file, options, server, client, self._tell, access_of(owner))

    def _access_to_poll_with(self) -> ClearmlAccess:
        """A driver may name another address of the server, which only its machines reach."""
        if self._has_driver:
            with suppress(InputError):
                return find_access()
        return access_of(self)

    def _aws_file(self) -> ClearmlFile:
        driver: AWSDriver = self.driver
        return driver._file(self.queues, self.resource_configurations)

    def _check_methods(self, own: list[str]) -> None:
        name = type(self).__name__
        if not (self._has_driver or self._has_spin_methods or len(own) == len(_SPIN_METHODS)):
            raise InputError(
                f"{name} needs both its own spin_up_worker and spin_down_worker, or its machines would never "
                "start or never end. Define them, or extend AwsAutoScaler."
            )
        if self._has_driver and (misplaced := overridden(self, *_SPIN_METHODS)):
            self.logger.warning("%s.%s is never called. Define it on the driver.", name, misplaced[0])
        for method in overridden(self, *_UNCALLED_METHODS):
            self.logger.warning(
                "%s.%s is never called, as Tidemill has its own loop. Move what it does to spin_up_worker, "
                "spin_down_worker or extra_allocations.",
                *(name, method),
            )

    def _methods(self) -> Methods:
        if self._has_driver:
            driver = self.driver
            return Methods(self._spin_up, driver.spin_down_worker, self.extra_allocations, driver.console_log)
        return Methods(self._spin_up, self.spin_down_worker, self.extra_allocations, lambda _: "")

    def _spin_up(self, resource: str, queue: str, task_id: str | None) -> str:
        if self._has_driver:
            conf = self.resource_configurations[resource]
            values = conf, self.gen_worker_prefix(resource, conf), queue, task_id
            try:
                call = inspect.signature(self.driver.spin_up_worker).bind(*values)
            except TypeError:  # it counts on ClearML 2, which passes them by name
                return str(self.driver.spin_up_worker(**dict(zip(_SPIN_UP_NAMES, values, strict=True))) or "")
            return str(self.driver.spin_up_worker(*call.args) or "")
        # ClearML ignored what this returns, so only what is plainly an id is taken for one.
        result = str(self.spin_up_worker(resource, self.workers_prefix, queue))
        return result if _EC2_INSTANCE_ID.fullmatch(result) else ""

    def _tell(self, event: Event) -> None:
        self.logger.log(_LEVELS.get(event.event, logging.INFO), "%s", event.message)


def _unknown(given: Mapping[str, Any], *kinds: type[Any]) -> list[str]:
    known = {*_LATER_KEYS, *(key for kind in kinds for key in field_names(kind))}
    return [str(key) for key in given if key not in known]


def _default_logger() -> logging.Logger:
    logger = logging.getLogger(LOGGER_NAME)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    return logger
