#!/usr/bin/env bash
# Unpack Debian 13's Bochs and its libraries into FOLDER, for the tests that run AMX code. It asks
# the mirror that apt already uses, needs no root, and installs nothing.
#     tests/fetch_bochs.sh FOLDER && export BLOCKWRIGHT_TEST_BOCHS_ROOT=FOLDER
set -euo pipefail
root="$1"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
mkdir -p "$root" "$work/lists/partial" "$work/archives/partial" "$work/sources"
touch "$work/status"

mirror="$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)"
keys=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keys] $mirror trixie main" >"$work/sources/trixie.list"
apt=(
    apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$work"
    -o Dir::Etc::sourcelist=/dev/null -o Dir::Etc::sourceparts="$work/sources"
    -o Dir::State::lists="$work/lists" -o Dir::State::status="$work/status"
)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends bochs bochs-term
for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
