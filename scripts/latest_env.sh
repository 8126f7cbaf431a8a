#!/bin/sh
# latest_env.sh FOLDER PIP_ARGUMENT...
# Build an environment on the newest Python for which all of these packages have wheels, as a
# slim image has no compiler. Pythons come from conda-forge, or from PATH without micromamba.
set -eu
environment=$1
shift

create() {
    rm -rf "$environment"
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$(realpath -m "$environment")" \
            --override-channels --channel conda-forge "$1" pip
    else
        "$1" -m venv "$environment"
    fi
}

minor() {
    "$environment/bin/python" -c 'import sys; print(sys.version_info.minor)'
}

if command -v micromamba >/dev/null; then
    create python
    candidates=$(seq --format 'python=3.%g' "$(minor)" -1 12)
else
    candidates=$(seq --format 'python3.%g' 30 -1 12)
fi
for python in $candidates; do
    create "$python" 2>/dev/null || continue
    if "$environment/bin/python" -m pip install --quiet --only-binary :all: "$@"; then
        exit 0
    fi
    echo "Some package has no wheel for $python. Trying an older Python." >&2
done
echo "No Python from 3.12 on could install these. Install micromamba, or a newer Python." >&2
exit 1
