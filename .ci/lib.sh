# shellcheck shell=bash
# Shared by the scripts beside it: moves to the module's root, and gives each a scratch folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT

# tool prints the path of a Go program, and installs it into the user's cache folder on first use.
tool() {
  local name=${1##*/} version=$2 dir
  dir=${XDG_CACHE_HOME:-$HOME/.cache}/leaselock/tools/$name-$version-$(go env GOVERSION)
  [ -x "$dir/$name" ] || GOBIN=$dir go install "$1@$version" >&2 || return
  echo "$dir/$name"
}
