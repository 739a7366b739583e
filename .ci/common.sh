# Shared by the checks. It enters a temporary directory, so that no source file is importable.
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
daemon_pid=
trap '[ -z "$daemon_pid" ] || kill "$daemon_pid"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export UV_SYSTEM_CERTS=true UV_COMPILE_BYTECODE=true

# The release, its Python, apt's numpy, and its glibc's minor version as uv knows it.
BOARDS=("bookworm 3.11 1.24.2 36" "trixie 3.13 2.2.4 39")

# run_uv VERSION ARGUMENT...: PYENV_VERSION makes pyenv's shim for that Python work.
run_uv() { PYENV_VERSION=$1 "$checkout/.tools/uv/bin/uv" --quiet "${@:2}"; }

# check_demo VENV [OPTION...]
check_demo() { "$1/bin/pdaf" demo --json "${@:2}" | grep '"state": "focused"'; }

# check_daemon VENV: focus, capture a still, save a recording and replay it.
check_daemon() {
    local pdaf=$1/bin/pdaf
    export PDAF_SOCKET=$scratch/control.sock XDG_STATE_HOME=$1/state
    "$pdaf" run --sim --module imx708 --video-out "$1/video.mp4" &
    daemon_pid=$!
    "$pdaf" ctl --connect-timeout 60 trigger --wait
    "$pdaf" ctl capture --out "$1/still.jpg"
    "$pdaf" ctl save
    kill "$daemon_pid"
    wait "$daemon_pid"
    daemon_pid=
    test -s "$1/video.mp4"
    "$pdaf" replay "$XDG_STATE_HOME"/pdaf/recordings/*.mcap
    unset PDAF_SOCKET XDG_STATE_HOME
}
