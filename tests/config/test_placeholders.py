"""Runs filled commands in real shells, and compares what the program gets with the table."""

import os
import random
import shlex
import shutil
import subprocess

import pytest

from tests.support import require
from tidemill.config.jobs.job_checks import check_request
from tidemill.config.jobs.parsing import parse_options
from tidemill.config.jobs.placeholders import fill_command, shown_command
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest, JobSpec

SHOW = "printf '<%s>'"
HOSTILE = "a  'b' \"c\" $(touch ran) `touch ran`; touch ran #\\ * é\nEOF\ntouch ran"
# /bin/sh is dash on Debian and Ubuntu, and bash on Amazon Linux and macOS.
SHELLS = {"sh": ["/bin/sh"], "bash": ["bash", "--posix"]}


@pytest.fixture(params=SHELLS)
def run(request, tmp_path):
    require(shutil.which("bash"), "bash")
    (tmp_path / "a file for globs").touch()

    def run(argv, variables=None, is_line=True):
        argv = [*SHELLS[request.param], *argv[1:]] if is_line else argv
        env = {"PATH": os.environ["PATH"], "HOME": "/home/x", **(variables or {})}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        assert not (tmp_path / "ran").exists(), argv
        return done.stdout.decode(errors="replace") if done.returncode == 0 and not done.stderr else None

    return run


def submit(command, value, **options):
    return parse_options(command, {"each": [{"v": value}], "no_workdir": True, **options})


def output(run, command, value, **options):
    job = submit(command, value, **options)
    return run(*fill_command(job.spec, job.rows[0]), job.spec.shell)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{SHOW} {{v}} \"x {{v}}\" 'y {{v}}'", "<@><x @><y @>"),
        (f"# don't\n{SHOW} {{v}} # it's {{v}}", "<@>"),
        ('cat <<EOF\nit\'s {v} and "{v}" at $(echo noon) {v}\nEOF', 'it\'s @ and "@" at noon @\n'),
        (f"cat <<'EOF'\nit's\nEOF\n{SHOW} {{v}}", "it's\n<@>"),
        ("cat <<-EOF | cat\n\t{v}\n\tEOF", "@\n"),
        (f'{SHOW} "$({SHOW} {{v}})" "`{SHOW} {{v}}`"', "<<@>><<@>>"),
        (f'{SHOW} "$(case a in a) {SHOW} {{v}};; esac)"', "<<@>>"),
        (f"case {{v}} in x) ;; {{v}}) {SHOW} {{v}};; esac; case ab in {{v}}) echo no;; esac", "<@>"),
        (f'v=3; {SHOW} ${{v}} {{v}} "$v{{v}}"', "<3><@><3@>"),
        (f'{SHOW} "${{x:-{{v}}}}" ${{x:-{{v}}}}', "<@><@>"),
        (f'f={{v}}.txt; {SHOW} "${{f#{{v}}}}"', "<.txt>"),
        (f'{SHOW} \\{{v}} "\\${{v}}" {{other}}', "<{v}><$@><{other}>"),
        (f"{SHOW} $(( $({SHOW} {{v}} | wc -c) * 0 ))", "<0>"),
        ('sh -c \'printf "<%s>" "$1"\' sh {v}', "<@>"),
        (f'export V={{v}}; cat <<EOF; {SHOW} "$V"\n$V\nEOF', "@\n<@>"),  # the grammar cannot read the rest
        (f"cat <<EOF; {SHOW} {{v}} \"a {{v}}\" 'b {{v}}'\nit's {{v}}\nEOF", "it's @\n<@><a @><b @>"),
        (f"{SHOW} `echo a` `echo b` {{v}}; exec 3<>f", "<a><b><@>"),
        ('cat <<EOF\n$(basename "$HOME") ${u:-y} "{v}"\nEOF', 'x y "@"\n'),
        (f"echo : | sh && {SHOW} {{v}} >f; cat f", "<@>"),
        ("V={v} sh <<'EOF'\nprintenv V\nEOF", "@\n"),
        (f"{SHOW} {{v}} | env cat - . 2>/dev/null; true", "<@>"),
        ('export V={v}; eval \'printf "<%s>" "$V"\'', "<@>"),
        (f"{SHOW} eval {{v}} | grep -v sh", "<eval><@>\n"),
        (["env", "V={v}", "bash", "-c", f'{SHOW} "$V"'], "<@>"),
        (["printf", "<%s>", "{v}", "out=${v}"], "<@><out=${v}>"),
        (["printf", "<%s>", "costs ${v}"], "<costs $@>"),
    ],
)
def test_any_value_arrives(run, line, expected):
    for value in (HOSTILE, "*", ""):
        assert output(run, line, value) == expected.replace("@", value)


@pytest.mark.parametrize(
    ("line", "good", "expected", "bad"),
    [
        ("echo $(( {v} * 2 ))", "-21", "-42\n", ["010", "1.5", "1+1", "x", "", "9" * 19]),
        (["bash", "-c", "echo $((10#{v}))"], "08", "8\n", ["x"]),
        ("cat <<EOF\n$(( {v} + 1 ))\nEOF", "2", "3\n", ["010"]),
        ("cat <<'EOF'\nlr: {v} $x\nEOF", "1e-3 or so", "lr: 1e-3 or so $x\n", []),
        ("cat <<'EOF'\n{v}\ntouch ran\nEOF", "E", "E\ntouch ran\n", ["EOF"]),
        ("cat <<'EOF'; echo\n{v}\nEOF", "0.1", "0.1\n\n", ["EOF"]),
        ("cat <<EOF; sh -c 'echo {v}'\nEOF", "0.1", "0.1\n", ["a;b"]),
        ("cat <<EOF; echo $(( (1+(2)) + {v} ))\nEOF", "1", "4\n", []),
        (["sh", "-c", f"touch n=1; {SHOW} n={{v}}"], "[1,2]", "<n=[1,2]>", ["[1, 2]", "~/a"]),
        ("touch 1; sh -c 'printf %s {v}'; printf '<%s>' {v}", "[1]", "[1]<[1]>", []),
        (["bash", "-c", "cat <<'EOF'\n{v}\nEOF"], "it's $a", "it's $a\n", ["EOF"]),
        (f'sh -c "{SHOW} {{v}}"', "a/b=0.1", "<a/b=0.1>", ["a b", "", "*", "~", "#a"]),
        (f"eval \"{SHOW} '{{v}}'\"", "a; $(touch ran)", "<a; $(touch ran)>", ["it's"]),
        (["sh", "-c", "echo ${u:-{v}}"], "a", "a\n", [""]),
        ("eval echo {v}", "0.1", "0.1\n", ["a;b"]),
        ("trap 'echo {v}' EXIT", "0.1", "0.1\n", ["a;b"]),
        ("echo echo {v} | sh", "0.1", "0.1\n", ["a;b"]),
        (f"sh <<EOF\n{SHOW} {{v}}\nEOF", "it's; $a", "<it's; $a>", []),
        (f"cat >t.sh <<EOF\n{SHOW} {{v}}\nEOF\nsh t.sh", "a  b", "<a  b>", []),
        (f'cat <<EOF >t.sh\n{SHOW} "{{v}}"\nEOF\n. ./t.sh', "a  b", "<a  b>", ["$HOME"]),
        ("exec 3<>f; cat >t <<EOF\necho {v}\nEOF\nsh t", "0.1", "0.1\n", ["a;b"]),
        ("cat <<EOF | sh\necho {v}\nEOF", "0.1", "0.1\n", ["a;b"]),
        ('sh -c "echo $(echo {v})"', "0.1", "0.1\n", ["a;b"]),
        ("sh 2>/dev/null -c 'echo {v}'", "0.1", "0.1\n", ["a;b"]),
        (["bash", "-euo", "pipefail", "-c", f'{SHOW} "{{v}}"'], "it's (a)", "<it's (a)>", ["$HOME"]),
        (["timeout", "60", "bash", "-c", f"{SHOW} $'\\t{{v}}'"], "a b", "<\ta b>", ["a\\n"]),
        (["bash", "-c", "[[ {v} -eq 1 ]] && echo one"], "1", "one\n", ["a[$(touch ran)]"]),
        (["bash", "-c", "x=abc; echo ${x:{v}}"], "1", "bc\n", ["x"]),
        (["bash", "-c", "echo {v}>f; cat f"], "a", "a\n", ["2"]),
        (["bash", "-c", "echo {{v}}"], "a", "{a}\n", ["a,b"]),
        (["sh", "-c", "v=3; echo ${v} {v}"], "0.1", "3 0.1\n", []),
    ],
)
def test_where_no_variable_serves_a_value_arrives_or_is_refused_with_the_cure(run, line, good, expected, bad):
    assert output(run, line, good) == expected
    for value in (HOSTILE, *bad):
        with pytest.raises(
            InputError, match=r"of member 0 would not arrive as typed: \{v\} stands .*V=\{v\}"
        ):
            submit(line, value)


@pytest.mark.parametrize(
    "line", ["eval {v}", "sh -c {v}", ["sh", "-c", "{v}"], ["bash", "-c", "cd . && {v}"]]
)
def test_a_table_of_whole_commands_is_run(run, line):
    assert output(run, line, "echo 'a  b'; echo c") == "a  b\nc\n"


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("train --lr ${v}", {}, r"\$\{v\} is a shell variable, which nothing sets"),
        ("train v={v} out=${v}", {}, "nothing sets"),
        (["sh", "-c", "echo ${v} {v}"], {}, "nothing sets"),
        (["sh", "-c", "echo $name_{v}"], {}, "part of a variable's name"),
        ('echo "C:\\{v}"', {}, "backslash before"),
        ("echo $'\\x{v}'", {}, "backslash before"),
        ("train", {"env": {"LR": "{v}"}}, "only in the command. Begin it with `env LR="),
        ("echo" + " {v}" * 1001, {}, "limit of 1,000"),
    ],
    ids=range(8),
)
def test_a_line_that_could_mislead_is_refused_whatever_the_values(line, options, cause):
    with pytest.raises(InputError, match=cause):
        submit(line, "1", **options)


def test_a_variable_given_with_env_is_left_to_the_shell():
    job = submit("echo ${v} {v}", "1", env={"v": "2"})
    assert fill_command(job.spec, job.rows[0])[0][2] == 'echo ${v} "${TIDEMILL_COLUMN_0}"'


def test_the_server_refuses_too_but_a_stored_sweep_runs_as_it_did():
    spec = JobSpec(("sh", "-c", "train {v}"), array=2, columns=("v",))
    rows = (("1",), ("--lr 1",))
    with pytest.raises(InputError, match="of member 1"):
        check_request(JobRequest(spec, rows))
    assert fill_command(spec, rows[1])[0] == shown_command(spec, rows[1]) == ["sh", "-c", "train --lr 1"]


def test_a_stored_sweep_does_not_start_a_member_whose_value_would_be_wrong():
    spec = JobSpec(("echo $(( {v} ))",), shell=True, array=2, columns=("v",))
    assert fill_command(spec, ("10",))[0][2] == "echo $(( 10 ))"
    with pytest.raises(InputError, match="would not arrive as typed"):
        fill_command(spec, ("010",))
    assert shown_command(spec, ("010",)) == list(spec.command)


@pytest.mark.parametrize(
    "line",
    ["$(" * 20_000, '"$(' * 5000 + "{v}" + ')"' * 5000, "eval " * 5000, "cat <<" + "E" * 25_000],
    ids=range(4),
)
def test_an_extreme_line_is_still_read(line):
    with pytest.raises(InputError, match="would not arrive"):
        submit(line + " {v}", "a b")


# The property: a line does with any value what it does with a harmless word, or is refused.

WORD = "harmless"
WORDS = [
    *(
        "{v}",
        "a{v}b",
        '"{v}"',
        "'{v}'",
        '"it\'s {v}"',
        "'say \"{v}\"'",
        "{v}{v}",
        "a#{v}",
        "\\'{v}",
        '\\"{v}',
    ),
    *(
        "${u:-{v}}",
        '"${u:-{v}}"',
        '"${u:-"{v}"}"',
        "\"${u:-'{v}'}\"",
        "${u:-'{v}'}",
        '"$HOME{v}"',
        "$HOME{v}",
    ),
    *(
        "$'a{v}\\tb'",
        "$'{v}'",
        '"\\\\{v}"',
        "'\\{v}'",
        "'$('{v}",
        '")"{v}',
        "$((1+2)){v}",
        "{v}\\\n{v}",
        "é{v}",
    ),
    *(
        "'#'",
        "\\#",
        "a\\ b",
        '"\\""',
        "'\\'",
        '"$"',
        "$#",
        "${#HOME}",
        "'`'",
        "'<<'",
        "$((1<<2))",
        '"a\nb {v}"',
    ),
]
DOCUMENT_LINES = [
    *(
        "{v}",
        "it's {v}",
        '"{v}',
        "  {v}",
        "# {v}",
        "\\$({v}",
        "$HOME {v}",
        "EOFX",
        " EOF",
        "a ) b",
        "$(echo a) {v}",
    ),
    *("  $(printf %s '{v}').", "`printf %s {v}.`", "${u:-{v}}", "a\\\n{v}", "$((1+1)) '{v}'"),
]
PIECES = [
    *"ab1 '\"\\$`;&|*?#~(){}<>\n\t=,-é!",
    "$(touch ran)",
    "`touch ran`",
    ";touch ran;",
    "EOF",
    "\nEOF\n",
]


def random_word(rng, depth):
    if depth and rng.random() < 0.25:
        inner = random_script(rng, depth - 1)
        if rng.random() < 0.3:
            return '"`' + inner.replace("\\", "\\\\").replace("`", "\\`") + '\necho .`"'
        return f'"$( {inner}\necho .)"'
    return rng.choice(WORDS)


def random_statement(rng, depth):
    kind = rng.randrange(10 if depth else 5)
    if kind == 0:
        opening = rng.choice(["<<EOF", "<<'EOF'", '<<"EOF"', "<<\\EOF", "<< EOF", "<<-EOF"])
        rest = rng.choice(["", "", " | cat", f" && {SHOW} {{v}}", f"; {SHOW} '{{v}}'", " # it's"])
        return f"cat {opening}{rest}\n" + "\n".join(rng.choices(DOCUMENT_LINES, k=2)) + "\nEOF"
    if kind == 1:
        return rng.choice(
            [": # it's {v}", ': # "{v}', ": # $( {v}", f'x={rng.choice(WORDS[:15])}; {SHOW} "$x"']
        )
    if kind < 5:
        return f"{SHOW} " + " ".join(random_word(rng, depth) for _ in range(rng.randint(1, 3)))
    inner = random_script(rng, depth - 1)
    if kind == 5:
        pattern = rng.choice(["{v}", "({v}", "'{v}'", '"{v}"', "zz|{v}", "{v}*", '*"{v}"'])
        return f"case {{v}} in {pattern}) {inner}\n;; *) echo missed;; esac"
    if kind == 6:
        return (
            rng.choice(
                ["( %s\n)", "{ %s\n} | cat", "if [ {v} = '{v}' ]; then %s\nfi", "for i in {v}; do %s\ndone"]
            )
            % inner
        )
    if kind == 7:
        return f"printf %s {shlex.quote(inner)} | sh"
    escaped = "".join("\\" + char if char in '\\"$`' else char for char in inner)
    return rng.choice(["sh -c ", "bash -c ", "eval "]) + rng.choice([shlex.quote(inner), f'"{escaped}"'])


def random_script(rng, depth):
    return "\n".join(random_statement(rng, depth) for _ in range(rng.randint(1, 2)))


def compare(run, seed):
    """Returns how many values arrived."""
    rng = random.Random(seed)
    script = random_script(rng, rng.randrange(3))
    is_line = rng.random() < 0.75
    argv = [rng.choice(["sh", "bash"]), "-c", script]
    # The slash keeps the word from joining a variable's name.
    expected = run([word.replace("{v}", f"/{WORD}") for word in argv], is_line=is_line)
    if expected is None or "{v}" not in script:
        return 0
    arrived = 0
    for value in ("0.1", "a  b", "", HOSTILE, "".join(rng.choices(PIECES, k=rng.randint(1, 4)))):
        try:
            got = output(run, script if is_line else argv, value)
        except InputError:
            continue
        assert got == expected.replace(f"/{WORD}", value), (seed, script, is_line, value)
        arrived += 1
    return arrived


def test_random_scripts_get_their_values_as_typed_or_are_refused(run):
    seeds = range(150)
    assert sum(compare(run, seed) for seed in seeds) > 2 * len(seeds)
