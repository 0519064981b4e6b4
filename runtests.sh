#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"

OLDEST_MONAI=$(sed -n 's/^ *monai>=\([0-9.]*\).*/\1/p' "$root/setup.cfg")

usage() {
    cat <<EOF
Usage: ./runtests.sh OPTION... [-- PYTEST_ARGUMENT...]

  -q, --quick       run the tests that are not marked slow
      --slow        run the tests that are marked slow
  -u, --unittests   run all tests (with --quick or --slow: only those)
      --coverage    measure coverage (of all tests, unless --quick or --slow is given)
      --min         run the quick parity tests on MONAI $OLDEST_MONAI, the oldest supported release
      --oldest      run the tests (all, unless --quick or --slow is given) on the oldest Python and libraries that
                    setup.cfg allows, which are installed into .cache/oldest (about 6 GB on Linux)
  -f, --codeformat  check style and format with ruff, and the source's types with mypy
      --autofix     let ruff fix and format what it can
      --docs        build the manual into docs/_build/html, with warnings as errors
  -c, --clean       delete caches and build output (.venv stays)
  -h, --help        show this text

The active Python is used if it has the dependencies; otherwise they are installed into .venv.
PYTHON names another interpreter. JOBS sets the number of test processes (default 2; 0 for none).
With --oldest, PYTHON must be the oldest supported Python, unless that is on the PATH.

Examples: ./runtests.sh --quick -- -k rotate -x
          ./runtests.sh --quick -- --start-method forkserver    # start workers as Python 3.14 does
EOF
}

clean() {
    rm -rf .cache .coverage .coverage.* .mypy_cache .pytest_cache .ruff_cache build dist docs/_build htmlcov ./*.egg-info
    find . -name .venv -prune -o -name __pycache__ -type d -prune -exec rm -rf {} +
}

run_pytest() {
    "$python" -m pytest --numprocesses "${JOBS:-2}" --dist worksteal "$@" ${pytest_arguments[@]+"${pytest_arguments[@]}"}
}

run_tests() {
    local options=(--durations 5)
    if $quick && ! $slow; then options+=(-m "not slow"); fi
    if $slow && ! $quick; then options+=(-m slow); fi
    if $coverage; then options+=(--cov --cov-config setup.cfg --cov-report term --cov-report html); fi
    run_pytest "${options[@]}"
}

run_on_oldest_monai() {
    # That release pins an old torch, so it is laid over the environment rather than installed into it.
    local overlay=$root/.cache/monai-$OLDEST_MONAI
    if [[ ! -d $overlay/monai ]]; then
        "$python" -m pip install --quiet --no-deps --target "$overlay" "monai==$OLDEST_MONAI"
    fi
    local -x PYTHONPATH=$PYTHONPATH:$overlay
    "$python" -W ignore -c "import monai; assert monai.__version__ == '$OLDEST_MONAI', monai.__file__"
    run_pytest tests/parity -m "not slow"
}

check_format() {
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
}

fix_format() {
    "$python" -m ruff check --fix-only .
    "$python" -m ruff format .
}

step() {
    echo "==> $1"
    "${@:2}"
}

quick=false slow=false tests=false coverage=false min=false oldest=false
codeformat=false autofix=false docs=false clean=false
pytest_arguments=()
while (($#)); do
    case $1 in
        -q | --quick) tests=true quick=true ;;
        --slow) tests=true slow=true ;;
        -u | --unittests) tests=true ;;
        --coverage) tests=true coverage=true ;;
        --min) min=true ;;
        --oldest) tests=true oldest=true ;;
        -f | --codeformat) codeformat=true ;;
        --autofix) autofix=true ;;
        --docs) docs=true ;;
        -c | --clean) clean=true ;;
        -h | --help) usage; exit ;;
        --) pytest_arguments=("${@:2}"); break ;;
        *) echo "Unknown option '$1'. See ./runtests.sh --help." >&2; exit 2 ;;
    esac
    shift
done

cd "$root"
if $clean; then step "Cleaning" clean; fi
if $oldest; then
    use_oldest_environment
elif $tests || $min || $codeformat || $autofix || $docs; then
    use_environment dev
elif ! $clean; then
    usage >&2
    exit 2
fi
if $autofix; then step "Fixing the format" fix_format; fi
if $codeformat; then step "Format and types" check_format; fi
if $tests; then step "Tests" run_tests; fi
if $min; then step "Parity on MONAI $OLDEST_MONAI" run_on_oldest_monai; fi
if $docs; then step "Manual" make -C docs html PYTHON="$python"; fi
