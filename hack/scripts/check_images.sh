#!/usr/bin/env bash
# Builds both images with buildah, and runs the entry point of each. Arguments go to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
containers=()
trap 'buildah rm "${containers[@]}" >/dev/null 2>&1; rm -rf "$work"' EXIT

for part in operator runtime; do
  buildah build --layers --target "$part" --tag "localhost/specrelease-$part:check" "$@" .
  containers+=("$(buildah from "localhost/specrelease-$part:check")")
done
.venv/bin/python -m tests.images "$work" "${containers[@]}"
