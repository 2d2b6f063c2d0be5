#!/usr/bin/env bash
# Run the runtime's tests on Arm's own Python and LLVM, under qemu. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
root="$PWD/build/arm"

if [ ! -x "$root/usr/bin/python" ]; then
    tests/fetch_arm_python.sh "$root"
    version="$(readlink "$root/usr/bin/python3")"
    install=(
        .venv/bin/python -m pip install --quiet --target "$root/usr/lib/python3/dist-packages"
        --python-version "${version#python}" --only-binary :all:
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
    )
    "${install[@]}" --constraint constraints.txt \
        hypothesis jinja2 networkx pillow pytest pytest-xdist sympy transformers
    # It only exports the tests' programs. Later builds for Arm need gigabytes of CUDA.
    "${install[@]}" --no-deps torch==2.10.0
    # As `sys.executable`, this lets tests start further processes.
    printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" -cpu neoverse-n1 -0 "$0" "%s" "$@"\n' \
        "$root" "$root/usr/bin/python3" >"$root/usr/bin/python"
    chmod +x "$root/usr/bin/python"
fi

# qemu 7 itself aborts when a forked child starts a thread.
PYTHONPATH=src "$root/usr/bin/python" -m pytest --numprocesses 2 --dist loadfile -m "not slow" \
    -k "not survives_a_fork" --ignore tests/runtime/test_ray.py \
    --ignore tests/runtime/test_tokenizers_1.py \
    tests/runtime tests/program/test_{file,functions,memory}.py "$@"
