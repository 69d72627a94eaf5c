# shellcheck shell=bash
# Shared by the scripts beside it: moves to the module's root, and gives each a scratch folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT

tools=${XDG_CACHE_HOME:-$HOME/.cache}/leaselock/tools

step() { printf '\n== [%4d s] %s\n' "$SECONDS" "$*"; }

# tool prints the path of a Go program, and installs it into the user's cache folder on first use.
tool() {
  local name=${1##*/} version=$2 dir
  dir=$tools/$name-$version-$(go env GOVERSION)
  [ -x "$dir/$name" ] || GOBIN=$dir go install "$1@$version" >&2 || return
  echo "$dir/$name"
}

# linter prints the path of golangci-lint. It prefers conda-forge's build, since compiling one takes minutes.
linter() {
  local version=2.12.2 dir
  if ! command -v micromamba >/dev/null; then
    GOFLAGS='' tool github.com/golangci/golangci-lint/v2/cmd/golangci-lint "v$version"
    return
  fi
  dir=$tools/golangci-lint-$version
  [ -x "$dir/bin/golangci-lint" ] ||
    micromamba create --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "golangci-lint=$version" >&2 ||
    return
  echo "$dir/bin/golangci-lint"
}
