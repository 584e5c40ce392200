"""What runs on a Ray cluster's nodes, from the archive that `ray up` copies there.

All but `provider` uses only the standard library, and runs on an image's own Python, from 3.8 on.
"""


class NodeError(Exception):
    """Its message has the cause and the cure."""


def say(text: str) -> None:
    print(f"tidemill: {text}", flush=True)
