"""What a lasting bash reads at its start. It must also suit the bash 3.2 of macOS.

To run a command, the agent writes it to the file `command`, writes its number to `go`, and types TRIGGER.
Bash empties `go` before it begins, so typing that twice runs nothing twice. It reports through its
terminal, so that a report keeps its place among the output.
"""

from __future__ import annotations

import shlex

TRIGGER = b' eval "$__tm_run"'
REPORT_START, REPORT_END = b"\x1b]%s;", b"\a"  # the start takes the shell's mark
BEGAN, AT_PROMPT = "began", "prompt"
STATE_END = b"# whole\n"

# The login files may set PATH anew.
_LOG_IN = r"""
__tm_path=$PATH
[ -r /etc/profile ] && . /etc/profile
if [ "$PATH" != "$__tm_path" ]; then
    PATH=$PATH:$__tm_path
    case $__tm_path in "$TIDEMILL_ENV/bin:"*) PATH=$TIDEMILL_ENV/bin:$PATH ;; esac
fi
for __tm_file in ~/.bash_profile ~/.bash_login ~/.profile ~/.bashrc; do
    [ -r "$__tm_file" ] && { . "$__tm_file"; break; }
done
"""

_BODY = r"""
__tm_number=0 __tm_code=0
__tm_report() {
    builtin printf '\033]%s;%s\a' "$__tm_mark" "$1" >>/dev/tty
}
__tm_begin() {
    [[ -s $__tm_folder/go ]] || return 1
    __tm_code=
    IFS=' ' builtin read -r __tm_number __tm_streams <"$__tm_folder/go"
    : >|"$__tm_folder/go"
    __tm_report "began;$__tm_number"
}
__tm_end() {
    __tm_code=${__tm_code:-$1}
    [[ ${PROMPT_COMMAND[*]-} == *__tm_prompt* ]] || PROMPT_COMMAND=$__tm_hook
}
__tm_prompt() {
    __tm_code=${__tm_code:-$1}
    __tm_save || :
    builtin jobs -rp >|"$__tm_folder/jobs" || :
    __tm_report "prompt;$__tm_number;$__tm_code"
}
__tm_save() {
    # Only ever into the pipe. Opened for reading too, it does not wait for an agent that has died.
    [[ -p $__tm_folder/state ]] && __tm_describe 1<>"$__tm_folder/state"
}
__tm_describe() {
    local __tm_name __tm_names
    builtin compgen -v >|"$__tm_folder/names"
    IFS=$'\n' builtin read -r -d '' -a __tm_names <"$__tm_folder/names"
    builtin printf '\0'
    builtin shopt -p extglob
    for __tm_name in "${__tm_names[@]}"; do
        case $__tm_name in
        __tm_* | _ | BASH | BASHOPTS | BASHPID | BASH_[A-D]* | BASH_EXEC* | BASH_[L-Z]* | COMP_* | EPOCH*) ;;
        DIRSTACK | EUID | FUNCNAME | GROUPS | HISTCMD | HISTFILE | LINENO | PIPESTATUS | PPID | UID) ;;
        COLUMNS | LINES | PROMPT_COMMAND | PWD | RANDOM | SECONDS | SHELLOPTS | SRANDOM) ;;
        *) builtin declare -p "$__tm_name" ;;
        esac
    done
    builtin printf 'builtin cd -- %q\n' "${PWD-}"
    builtin printf 'ulimit -Sn '
    builtin ulimit -Sn
    builtin umask -p
    builtin declare -f
    builtin alias -p
    builtin printf '# whole\n\0'
}
readonly -f __tm_report __tm_begin __tm_end __tm_prompt __tm_save __tm_describe
readonly __tm_hook='{ __tm_prompt $?; } 2>/dev/null'
readonly __tm_run='if { __tm_begin; } 2>/dev/null; then case $__tm_streams in
    terminal) builtin source "$__tm_folder/command" ;;
    quiet) builtin source "$__tm_folder/command" </dev/null ;;
    captured) builtin source "$__tm_folder/command" </dev/null >>"$__tm_folder/captured" ;;
esac; fi; { __tm_end $?; } 2>/dev/null'
HISTFILE=$__tm_folder/history HISTCONTROL=ignoreboth
unset TMOUT PROMPT_COMMAND
bind 'set enable-bracketed-paste off' 2>/dev/null
eval "$__tm_state" 2>/dev/null
unset __tm_state
PROMPT_COMMAND=$__tm_hook
trap '{ __tm_save || :; } 2>/dev/null' EXIT
trap 'exit 143' TERM
"""


def start_up_text(folder: str, mark: str, state_descriptor: int, *, logs_in: bool) -> str:
    """On a local node no login file is read, so that the submitter's PATH holds."""
    settings = f"readonly __tm_folder={shlex.quote(folder)} __tm_mark={mark}\n"
    read_state = f"__tm_state=$(</dev/fd/{state_descriptor})\nexec {state_descriptor}<&-\n"
    return read_state + (_LOG_IN if logs_in else "PS1='\\W\\$ '\n") + settings + _BODY
