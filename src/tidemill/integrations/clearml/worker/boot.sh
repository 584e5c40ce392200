# Prepares what ClearML's own autoscaler prepares, then becomes the agent.
# Arguments: the worker's private folder, the folder that holds this package, the virtual environment
# to install into if need be, "system" where system packages may be installed too, and the agent's
# requirement for pip.
tidemill_private=$1 tidemill_code=$2 tidemill_venv=$3 tidemill_scope=$4 tidemill_agent=$5
set --

has_agent() {
    "$1" "$tidemill_code/clearml_worker/agent_versions.py" 2>/dev/null
}

find_agent() {
    local command python
    command=$(command -v clearml-agent) && command=$(sed -n '1s/^#! *//p' "$command")
    for python in "$tidemill_venv/bin/python" "$(command -v python3)" "$command"; do
        has_agent "$python" && tidemill_python=$python && return
    done
    return 1
}

install_tools() {
    local packages
    if command -v apt-get >/dev/null; then
        # A new machine's own updates hold this lock, and apt does not wait for it.
        for _ in {1..150}; do
            LC_ALL=C apt-get -qq update 2>&1 | grep 'Could not get lock' >/dev/null || break
            sleep 2
        done
        # Apart, because the agent can do without compilers.
        for packages in "git python3-pip python3-venv" "build-essential python3-dev"; do
            DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install $packages
        done
    else
        dnf -qy install gcc gcc-c++ make git python3-devel python3-pip
    fi
}

if ! find_agent; then
    echo "tidemill: installing $tidemill_agent into $tidemill_venv" >&2
    [ "$tidemill_scope" = system ] && install_tools
    tidemill_python=$tidemill_venv/bin/python
    if ! { python3 -m venv "$tidemill_venv" && "$tidemill_python" -m pip install -q "$tidemill_agent"; }; then
        echo "tidemill: $tidemill_agent could not be installed. Let the machine reach PyPI, or put it in the image." >&2
        exit 1
    fi
fi
[ -f "${tidemill_python%/*}/activate" ] && . "${tidemill_python%/*}/activate"

# The shell's own complaint would quote the text, which may hold keys.
if ! (. "$tidemill_private/conf.sh") >>"$CLEARML_CONFIG_FILE" 2>/dev/null; then
    echo 'tidemill: the shell cannot expand extra_clearml_conf. Write \$ and \` for the characters themselves.' >&2
    exit 1
fi
[ "$tidemill_scope" = system ] && [ -f ~/.bashrc ] && . ~/.bashrc

# In this shell, so that the agent gets its exports. As in ClearML, a line that fails stops nothing.
. "$tidemill_private/extra.sh"

exec "$tidemill_python" -u -c '
import importlib, pathlib, sys
code, private = sys.argv[1:]
sys.path[0], sys.dont_write_bytecode = code, True  # else the job would have outputs
idle_exit = importlib.import_module("clearml_worker.idle_exit")
sys.dont_write_bytecode = False
sys.exit(idle_exit.main(pathlib.Path(private)))
' "$tidemill_code" "$tidemill_private"
