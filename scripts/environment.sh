# Sourced by the commands beside it. `use_environment EXTRA` makes .venv if need be, installs the project with that
# extra (or none) unless this was done since pyproject.toml last changed, and puts it first on the PATH.
root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3 python python3.12 python3.11; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "hfvision needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    return 1
}

use_environment() {
    venv=$root/.venv
    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv --upgrade-deps "$venv" >/dev/null  # an old pip takes minutes to resolve
    fi
    # Few of the installed modules are ever imported, so each is compiled then, and kept.
    unset PYTHONDONTWRITEBYTECODE
    stamp=$venv/installed-${1:-base}.toml
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv. The first time takes a few minutes, as PyTorch is large." >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${1:+[$1]}"
        if [ -n "${1:-}" ]; then
            "$venv/bin/python" -m pip install --quiet --no-deps sahi==0.12.8 ultralytics==8.4.190
        fi
        cp "$root/pyproject.toml" "$stamp"
    fi
    PATH=$venv/bin:$PATH
    export PATH
}
