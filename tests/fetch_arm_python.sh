#!/usr/bin/env bash
# Unpack Debian's Python for AArch64 and the wheels of the base install into FOLDER, for the
# tests that run Blockwright itself under qemu. It needs no root, and installs nothing.
#     tests/fetch_arm_python.sh FOLDER && export BLOCKWRIGHT_TEST_ARM_ROOT=FOLDER
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
root="$1"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
mkdir -p "$root" "$work/lists/partial" "$work/archives/partial"
touch "$work/status"

apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$work"
    -o Dir::State::lists="$work/lists" -o Dir::State::status="$work/status"
)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

python="${PYTHON:-$checkout/.venv/bin/python}"
"$python" - "$checkout/pyproject.toml" >"$work/requirements.txt" <<'END'
import sys, tomllib

print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")
END
version="$(readlink "$root/usr/bin/python3")"
"$python" -m pip install --quiet --upgrade \
    --target "$root/usr/lib/python3/dist-packages" --constraint "$checkout/constraints.txt" \
    --python-version "${version#python}" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --requirement "$work/requirements.txt"
