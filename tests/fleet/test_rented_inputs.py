"""Inputs on machines that boot, which hold no credentials."""

from tests.fleet.helpers import wait_for

TRY_TO_HARM = "sudo sh -c 'echo bad > data/a'; sudo rm -f data/a one; cat data/a one own"


def test_a_gang_and_a_container_read_inputs(booting_cloud, booting_s3, rent):
    cloud, s3 = booting_cloud, booting_s3
    home = rent(cloud, instance_types=["g5.xlarge"], idle_timeout="10m")
    s3.put("set/a", "a")
    s3.put("one", "1")
    inputs = {"data": s3.url("set/"), "one": s3.url("one"), "own": str(home.write("../own", "o"))}
    flags = [f"--input={path}={source}" for path, source in inputs.items()]

    home.cli("run", "--nodes", "2", *flags, "--", f"({TRY_TO_HARM}) > read")
    assert [path.read_text() for path in home.work.rglob("*") if path.is_file()] == ["a1o", "a1o"]

    job = home.client.submit("sleep 600", nodes=2, gpus=1)
    script = "print(*(open(path).read() for path in ('data/a', 'one', 'own')))"
    later = home.client.submit(["python", "-c", script], image=cloud.registry.python, gpus=1, inputs=inputs)
    s3.server.stop()  # so only the caches can serve
    job.cancel()
    wait_for(home, lambda: later.info().ended_at, "the container's end")
    assert (later.info().state, later.logs().splitlines()[0]) == ("succeeded", "a 1 o")
    for instance in cloud.instances("running"):
        assert "/work/" not in cloud.run(instance.id, "cat /proc/mounts")
