"""`storage` and `--output-to` on a machine that boots."""

from tests.buckets.helpers import MIB, digest, is_in_home, noise, noise_command


def test_a_machine_with_no_credentials_exchanges_its_files_with_the_bucket(booting_cloud, booting_s3, home):
    booting_cloud.sell_only("c6a.large")
    pool = {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.large"], "max_nodes": 1}
    home.configure({"pools": {"cloud": pool}, "storage": booting_s3.url("files")})
    data, model = noise(10 * MIB, 1), noise(20 * MIB, 2)
    home.write("data.bin", data)
    home.cli("run", f"sha256sum <data.bin >sum; {noise_command('model.pt', len(model), 2)}")
    assert (home.work / "sum").read_text().split()[0] == digest(data)
    (home.work / "model.pt").unlink()
    home.cli("run", "--after", 1, "--output-to", booting_s3.url("out"), "cp model.pt best.pt")
    assert booting_s3.get("out/best.pt") == model

    (instance,) = booting_cloud.instances("running")
    places = "/var/lib/tidemill /home /root /run/tidemill /proc/[0-9]*/environ"
    search = f"grep -rlsE -D skip 'testing-secre[t]|X-Amz-Signatur[e]' {places}"
    assert booting_cloud.run(instance.id, search, check=False) == ""
    assert not is_in_home(home, data) and not is_in_home(home, model)

    home.cli("down", "--yes")
    home.cli("fetch", 1, "--to", "got")
    assert (home.work / "got/model.pt").read_bytes() == model
    assert booting_cloud.leftovers() == []
