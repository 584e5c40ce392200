"""Notices that a restart has undone a mount which nothing will make again, such as one from user_data.

Jobs would find an empty folder in its place, and might still succeed.
"""

from __future__ import annotations

import contextlib

from tidemill.agent.context import BOOT_PROOF, NodeContext
from tidemill.agent.layout import short_hash
from tidemill.agent.system.transient_state import mount_points, note_for_later_boots, noted_in_earlier_boot

# What is mounted in these comes and goes with the system, snaps and containers.
_SYSTEM_FOLDERS = ("/boot/", "/dev/", "/snap/", "/tmp/", "/var/lib/", "/var/snap/")


def check_mounts(context: NodeContext) -> str:
    """Notes those of this boot. Empty, or which of an earlier boot's are missing."""
    if not context.is_disposable:
        return ""
    with open(BOOT_PROOF) as proof:  # an image that was made from a node has that node's notes
        path = f"{context.layout.directory}/mounts-{short_hash(proof.read())}"
    points = {point for point in mount_points() if not f"{point}/".startswith(_SYSTEM_FOLDERS)}
    if missing := sorted(noted_in_earlier_boot(path) - points):
        return (
            f"a restart unmounted {', '.join(missing)}. "
            "To keep such a machine, mount in the pool's setup or in /etc/fstab"
        )
    with contextlib.suppress(OSError):  # a full disk has its own handling
        note_for_later_boots(path, points)
    return ""
