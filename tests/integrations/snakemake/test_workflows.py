"""The real `snakemake` command, on a local pool. Its jobs run in working copies there too."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import eventually

pytest.importorskip("snakemake")

SNAKEMAKE = [sys.executable, "-m", "snakemake", "--executor", "tidemill", "--jobs=4", "--scheduler=greedy"]

FEATURES = """
configfile: "config.yaml"
envvars: "TOKEN"
SAMPLES = sorted(glob_wildcards("raw/{s}.txt").s)

def parts(wildcards):
    folder = checkpoints.split.get().output[0]
    return expand("loud/{p}", p=sorted(glob_wildcards(folder + "/{p}.part").p))

rule total:
    input: parts, "../outside.txt"
    output: protected("results/total.txt")
    benchmark: "results/total.tsv"
    params: samples=len(SAMPLES), base=workflow.basedir, job=os.getenv("TIDEMILL_JOB_ID")
    script: "total.py"

checkpoint split:
    input: "data/a.txt"
    output: directory("parts")
    log: "logs/split.log"
    threads: 2
    shadow: "minimal"
    resources: mem_mb=700, disk_mb=20, runtime=3
    shell: "mkdir parts; for w in $(cat {input}); do echo $w >parts/$w.part; done; echo {threads} >{log}"

rule shout:
    input: "parts/{p}.part"
    output: temp("half/{p}")
    group: "both"
    shell: "tr a-z A-Z <{input} >{output}"

rule sign:
    input: "half/{p}"
    output: "loud/{p}"
    group: "both"
    shell: "(cat {input}; echo $TOKEN) >{output}; touch {output}.index"
"""
TOTAL = """
import glob
words = [word for path in snakemake.input for word in open(path).read().split()]
words += [open(path).read() for path in glob.glob("data/*.tsv")]
print(*words, snakemake.params.samples, *snakemake.config.values(), file=open(snakemake.output[0], "w"))
"""


def snakemake(*words, code=0):
    done = subprocess.run([*SNAKEMAKE, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == code, done.stdout
    return done.stdout


def test_a_workflow_runs_unchanged_and_then_has_nothing_to_do(shared_home, monkeypatch):
    home = shared_home
    monkeypatch.setenv("TOKEN", "hush")
    subprocess.run(["git", "init", "--quiet"], check=True)
    for name, text in {
        "Snakefile": FEATURES,
        "total.py": TOTAL,
        ".gitignore": "data/\nraw/\n*.yaml\n",
        "config.yaml": "a: first",
        "../more.yaml": "b: second",
        "../outside.txt": "out",
        "data/a.txt": "x",
        "raw/a.txt": "no job reads this",
        "raw/b.txt": "nor this",
        "data/extra.tsv": "undeclared",
        "parts/stale.part": "stale",
        "../elsewhere/.keep": "",
    }.items():
        home.write(name, text)
    os.utime("parts", (1, 1))
    os.symlink("../elsewhere", "results")
    words = ("--configfile", "../more.yaml", "--config", "cc=it's$HOME", "--tidemill-may-differ=params.job")

    snakemake(*words)

    total = home.work.parent / "elsewhere/total.txt"
    assert " ".join(sorted(total.read_text().split())) == "2 X first hush it's$HOME out second undeclared"
    assert total.stat().st_mode & 0o222 == 0 and total.with_suffix(".tsv").exists()
    assert sorted(os.listdir("loud")) == ["x", "x.index"] and not os.path.exists("half/x")
    assert (home.work / "logs/split.log").read_text() == "2\n"
    split, group, _ = (home.client.job(job.id).info() for job in home.client.jobs()[-3:])
    assert (split.cpus, split.memory_bytes, split.options["timeout"]) == (2, 700_000_000, 180)
    assert "hush" not in repr(group) and group.name.startswith("both")
    assert "Nothing to be done" in snakemake(*words)


FAULTS = """
FLAGGED = config["flagged"] = os.path.exists("ignored.flag")

rule broken:
    output: "old.txt", update("kept.txt")
    log: "broken.log"
    shell: "echo half | tee {output}; echo the cause is $((6 * 7)) >{log}; exit 3"

rule blind:
    input: ["extra.dat"] if FLAGGED else []
    output: "blind.txt"
    params: flagged=FLAGGED, same=1
    shell: "cat /dev/null {input} >{output} # {FLAGGED} {config[flagged]}"

rule overtaken:
    input: "edited.txt"
    output: "overtaken.txt"
    run:
        shell("cp {input} {output}; echo edit >>$EDITED")

rule far:
    input: os.environ["FAR"]
    output: "far.txt"
    shell: "cp {input} {output}"

rule huge:
    output: "huge.txt"
    resources: gpu=64
    shell: "touch {output}"
"""


def test_each_failure_says_why_and_leaves_no_output(shared_home, monkeypatch):
    home = shared_home
    subprocess.run(["git", "init", "--quiet"], check=True)
    home.write("Snakefile", FAULTS)
    home.write(".gitignore", "*.flag")
    for name in ("old.txt", "kept.txt", "extra.dat", "ignored.flag"):
        home.write(name, "before")
    monkeypatch.setenv("EDITED", str(home.write("edited.txt")))
    monkeypatch.setenv("FAR", str(far := home.write("../far/in.txt")))

    said = snakemake("broken", "blind", "overtaken", "far", "huge", "--keep-going", "--force", code=1)

    assert "--- the end of broken.log ---\nthe cause is 42" in said
    assert "rule blind has other files than where it was submitted: extra.dat" in said
    assert "other values than where it was submitted: FLAGGED, config.flagged, params.flagged. " in said
    assert "edited.txt changed while the job ran" in said
    assert f"--tidemill-shared {far.parent}" in said
    assert "huge was not submitted" in said
    assert sorted(path.name for path in home.work.glob("*.txt")) == ["edited.txt", "kept.txt"]
    assert (home.work / "kept.txt").read_text() == "before"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_workflow_leaves_no_job_behind(shared_home, ending):
    client = shared_home.client
    shared_home.write("Snakefile", 'rule:\n  output: "{n}.txt"\n  threads: 4\n  shell: "sleep 600"')
    before = len(client.jobs())
    # The jobs wait before they start Snakemake, which takes seconds.
    with subprocess.Popen(
        [*SNAKEMAKE, "1.txt", "2.txt", "--precommand=sleep 600"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: len(client.jobs()) == before + 2, "both jobs", timeout_s=60)
        finally:
            process.send_signal(ending)
    assert [client.job(job.id).wait(30).state for job in client.jobs()[before:]] == ["cancelled"] * 2
