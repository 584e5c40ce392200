"""What a job is told when its node has fewer GPUs than were paid for."""

from __future__ import annotations


def describe_missing_gpus(subject: str, found: int) -> str:
    if found:
        return f"{subject} has only {found} of its GPUs working"
    return (
        f"{subject} has no working GPU: its image has no NVIDIA driver, or nvidia-smi fails. Leave the "
        "pool's image out to get one that has the driver, or install the driver in the pool's setup"
    )
