"""What a job writes beside its working copy."""

WRITE = "mkdir ../results; printf 1 > ../results/a.csv"


def test_it_comes_back_and_the_log_says_where(node):
    ended = node.run(WRITE)
    assert node.files(ended.outputs) == {"outside-workdir/results/a.csv": b"1"}
    assert b"wrote ../results, outside the workdir" in node.log(ended.key, "stderr")
    assert node.printed("test ! -e ../results && ls") == ""


def test_it_replaces_no_file_of_the_snapshot(node):
    ended = node.run(WRITE, snapshot=node.tree({"outside-workdir/results/a.csv": b"0"}))
    [(path, content)] = node.files(ended.outputs).items()
    assert (path.startswith("outside-workdir-"), content) == (True, b"1")


def test_what_the_setup_left_there_is_no_output(node):
    ended = node.run("true", setup=WRITE)
    assert (ended.exit_code, ended.outputs) == (0, "")
