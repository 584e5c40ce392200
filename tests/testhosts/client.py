"""What a person who logs in to test hosts has on their own computer: a key, known hosts and an ssh config."""

import os
import subprocess

USER = "ada"


def make_key(path):
    """Returns its public half."""
    for old in (path, path.with_suffix(".pub")):
        old.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()


class SshClient:
    """Its config names only test hosts, and sends any other name nowhere, so ssh never dials it."""

    def __init__(self, folder):
        self.config, self.known_hosts, self.key = (folder / n for n in ("ssh_config", "known_hosts", "key"))
        self.public_key = make_key(self.key)
        self.known_hosts.touch()
        self._options = {}

    def configure(self, name, **options):
        """Adds to the options of a name. None removes one."""
        merged = {**self._options.get(name, {}), **options}
        self._options[name] = {key: value for key, value in merged.items() if value is not None}
        others = " ".join(f"!{each}" for each in self._options)
        sections = {
            **self._options,
            f"* {others}": {"ProxyCommand": "false"},
            "*": {
                "User": USER,
                "IdentityAgent": "none",
                "UserKnownHostsFile": self.known_hosts,
                "GlobalKnownHostsFile": os.devnull,
            },
        }
        lines = [
            line
            for pattern, settings in sections.items()
            for line in (f"Host {pattern}", *(f"  {key} {value}" for key, value in settings.items()))
        ]
        self.config.write_text("\n".join([*lines, ""]))

    def add(self, name, address, port, host_key, **options):
        self.configure(name, **{"HostName": address, "Port": port, "IdentityFile": self.key, **options})
        with self.known_hosts.open("a") as file:
            file.write(f"{address if port == 22 else f'[{address}]:{port}'} {host_key}\n")

    def command(self, name, *words):
        return ["ssh", "-F", str(self.config), "-oBatchMode=yes", name, *words]

    def pool(self, *hosts, **settings):
        """A pool's settings. A host is a test host, a name, or an entry of `hosts`."""
        entries = [getattr(host, "name", host) for host in hosts]
        return {"provider": "ssh", "hosts": entries, "ssh_config": str(self.config), **settings}
