"""The modules of diux-dev/cluster, with its names, arguments and return types, over `tidemill.cluster`."""

from tidemill.cluster.compat import aws_backend, backend, create_resources, tmux_backend, util

__all__ = ["aws_backend", "backend", "create_resources", "tmux_backend", "util"]
