"""Inputs and shared copies on machines that boot, which hold no credentials and whose agent is not root."""

from tests.fleet.helpers import wait_for

TRY_TO_HARM = "sudo sh -c 'echo bad > data/a'; sudo rm -f data/a one; cat data/a one own"
CHANGE_OWN_COPY = "sudo sh -c 'echo bad > code'; stat -c %w large > born"


def test_a_gang_and_a_container_read_inputs(booting_cloud, booting_s3, rent):
    cloud, s3 = booting_cloud, booting_s3
    home = rent(cloud, instance_types=["g5.xlarge"], idle_timeout="10m")
    s3.put("set/a", "a")
    s3.put("one", "1")
    inputs = {"data": s3.url("set/"), "one": s3.url("one"), "own": str(home.write("../own", "o"))}
    flags = [f"--input={path}={source}" for path, source in inputs.items()]

    home.write("large", bytes(300 << 10))
    home.write("code", "c")
    outputs = ["--output=read", "--output=born"]
    home.cli("run", "--nodes", "2", *flags, *outputs, "--", f"({TRY_TO_HARM}) > read; {CHANGE_OWN_COPY}")
    assert [path.read_text() for path in home.work.rglob("read")] == ["a1o", "a1o"]

    job = home.client.submit("sleep 600", nodes=2, gpus=1)
    script = "print(*(open(path).read() for path in ('data/a', 'one', 'own', 'code')))"
    later = home.client.submit(["python", "-c", script], image=cloud.registry.python, gpus=1, inputs=inputs)
    s3.server.stop()  # so only the caches can serve
    job.cancel()
    wait_for(home, lambda: later.info().ended_at, "the container's end")
    assert (later.info().state, later.logs().splitlines()[0]) == ("succeeded", "a 1 o c")
    for instance in cloud.instances("running"):
        assert "/work/" not in cloud.run(instance.id, "cat /proc/mounts")
    # The large file was written once on each machine, for all three jobs.
    kept = "stat -c %w /var/lib/tidemill/work/spare-*/large 2>/dev/null || true"
    born = {path.read_text().strip() for path in home.work.rglob("born")}
    wait_for(
        home,
        lambda: {cloud.run(each.id, kept).strip() for each in cloud.instances("running")} == born,
        "the kept files",
    )
