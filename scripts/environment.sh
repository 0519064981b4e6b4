# shellcheck shell=bash
# Sourced by demo.sh and runtests.sh. `use_environment [EXTRA]` points $python at an interpreter that has the
# dependencies: the active one if it is ready (it is never changed), else .venv, which is made or completed.
# `use_oldest_environment` points it at one in .cache that has the lower bounds of setup.cfg.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

is_ready() {
    "$1" "$root/scripts/is_ready.py" "${@:2}" >/dev/null 2>&1
}

has_nvidia_gpu() {
    nvidia-smi --list-gpus >/dev/null 2>&1
}

make_environment() {
    local base=$1 extra=${2:-}
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "monai_gpu needs Python 3.10 or newer, which '$base' is not. Name one: PYTHON=python3.12 $0" >&2
            exit 1
        fi
        "$base" -m venv --clear "$root/.venv"
    fi
    echo "Installing the dependencies into $root/.venv (needed once; it takes a few minutes)" >&2
    if [[ -n $extra ]]; then
        # torchvision imports only beside the build of torch that it was made for, which the demo's may not be.
        "$python" -c 'import torchvision' 2>/dev/null || "$python" -m pip install --quiet --upgrade torch torchvision
    elif ! has_nvidia_gpu && ! "$python" -c 'import torch' 2>/dev/null; then
        # Given one exact release, pip prefers its small "+cpu" build wherever a configured index or wheel folder has
        # it. Left to choose, it takes the newest release, with gigabytes of CUDA libraries.
        "$python" -m pip install --quiet "torch==2.13.0" ||
            echo "torch 2.13.0 is not available for this Python; taking the newest release instead" >&2
    fi
    "$python" -m pip install --quiet --editable "$root${extra:+[$extra]}"
}

use_environment() {
    local active=${PYTHON:-$(command -v python3 || echo python)}
    python=$active
    if ! is_ready "$python" "$@"; then
        python=$root/.venv/bin/python
        is_ready "$python" "$@" || make_environment "$active" "$@"
    fi
    # This checkout comes before any other copy of the package that the environment holds.
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
}

use_oldest_environment() {
    local folder=$root/.cache/oldest version base pins
    version=$(sed -n 's/^python_requires = >=//p' "$root/setup.cfg")
    python=$folder/bin/python
    # The pins are written last, so an environment that is unfinished or out of date is built anew.
    if ! pins=$("$python" "$root/scripts/oldest.py" 2>/dev/null) || [[ $pins != "$(cat "$folder/pins.txt" 2>&1)" ]]; then
        base=${PYTHON:-python$version}
        if [[ $("$base" --version 2>/dev/null) != "Python $version."* ]]; then
            echo "--oldest needs Python $version, which '$base' is not. Install it (with pyenv, uv, conda or your" \
                "system's packages), and name it: PYTHON=/path/to/python$version $0 --oldest" >&2
            exit 1
        fi
        echo "Installing the oldest supported versions into $folder (needed once; it takes a few minutes)" >&2
        "$base" -m venv --clear "$folder"
        "$python" "$root/scripts/oldest.py" >"$folder/wanted.txt"
        "$python" -m pip install --quiet --requirement "$folder/wanted.txt"
        mv "$folder/wanted.txt" "$folder/pins.txt"
    fi
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
}
