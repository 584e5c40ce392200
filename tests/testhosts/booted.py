"""Hosts that boot systemd in the test cloud's network, with logind, PAM, and a firewall between them."""

from typing import NamedTuple

from tests.testcloud.test_api import UBUNTU
from tests.testhosts.client import USER, SshClient

GPU_IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
_ADD_USER = f"""
useradd --create-home --shell /bin/bash --password '*' {USER}
install -d -o {USER} -m 700 ~{USER}/.ssh
echo '{{key}}' >~{USER}/.ssh/authorized_keys
"""


class BootedHost(NamedTuple):
    name: str
    instance: object
    cloud: object

    @property
    def address(self):
        return self.instance.private_ip

    def run(self, script, **settings):
        """As root, and without SSH."""
        return self.cloud.run(self.instance.id, script, **settings)


class BootedLab:
    """The hosts reach each other on any port. The laptop reaches only port 22, and only of the first."""

    def __init__(self, cloud, folder):
        self.cloud, self.ssh, self._ec2 = cloud, SshClient(folder), cloud.client()
        cloud.dpkg_lock_s = 0
        self._inside, self._door = (
            self._ec2.create_security_group(GroupName=name, Description=name)["GroupId"]
            for name in ("lab", "gateway")
        )
        self._admit(self._inside, IpProtocol="-1", UserIdGroupPairs=[{"GroupId": self._inside}])
        laptop = [{"CidrIp": f"{cloud.my_address}/32"}]
        self._admit(self._door, IpProtocol="tcp", FromPort=22, ToPort=22, IpRanges=laptop)

    def _admit(self, group, **rule):
        self._ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[rule])

    def boot(self, *names, with_gpu=()):
        """The first is the others' jump host. Those named in `with_gpu` have an A10G, and Docker."""
        gateway = names[0]
        hosts = [self._launch(name, name == gateway, name in with_gpu) for name in names]
        for host in hosts:
            self.cloud.wait_until_booted(host.instance.id)
            host.run(_ADD_USER.format(key=self.ssh.public_key))
            host_key = host.run("cat /etc/ssh/ssh_host_ed25519_key.pub").strip()
            if host.name == gateway:
                self.ssh.add(host.name, host.instance.public_ip, 22, host_key)
            else:
                self.ssh.add(host.name, host.address, 22, host_key, ProxyJump=gateway)
        return hosts

    def _launch(self, name, is_gateway, has_gpu):
        (launched,) = self._ec2.run_instances(
            MinCount=1,
            MaxCount=1,
            ImageId=f"resolve:ssm:{GPU_IMAGE if has_gpu else UBUNTU}",
            InstanceType="g5.xlarge" if has_gpu else "m6a.large",
            SecurityGroupIds=[self._inside, *[self._door] * is_gateway],
        )["Instances"]
        return BootedHost(name, self.cloud.instance(launched["InstanceId"]), self.cloud)
