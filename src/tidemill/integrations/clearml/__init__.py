"""Takes the place of ClearML's AWS autoscaler: each ClearML worker is one Tidemill job."""

from tidemill.integrations.clearml.automation.auto_scaler import AutoScaler, ScalerConfig, State
from tidemill.integrations.clearml.automation.aws_auto_scaler import AwsAutoScaler
from tidemill.integrations.clearml.automation.aws_driver import AWSDriver
from tidemill.integrations.clearml.automation.cloud_driver import CloudDriver, parse_tags
from tidemill.integrations.clearml.automation.machines import WorkerId

__all__ = [
    "AWSDriver",
    "AutoScaler",
    "AwsAutoScaler",
    "CloudDriver",
    "ScalerConfig",
    "State",
    "WorkerId",
    "parse_tags",
]
