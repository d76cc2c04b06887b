#!/usr/bin/env bash
# The steps of a release, which the workflow and `make check-release` both run, in this order:
#   release.sh tools                   prints a folder for PATH, with helm, crane, syft and cosign
#   release.sh build TAG [FLAG...]     the wheel, the images and their SBOMs; flags go to buildah
#   release.sh publish TAG REGISTRY    pushes the images and the chart, and writes install.yaml
#   release.sh sign [FLAG...]          signs all of it; flags go to cosign
# What a release's page offers ends up in build/release/files.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=build/release files=build/release/files
parts=(operator agent runtime)
export SYFT_CHECK_FOR_APP_UPDATE=false

version_of() {
  local version=${1#v} line
  for line in "pyproject.toml:version = \"$version\"" \
    charts/specrelease/Chart.yaml:{version,appVersion}": $version"; do
    grep -qxF "${line#*:}" "${line%%:*}" || { echo "$1 needs $line" >&2 && return 1; }
  done
  echo "$version"
}

tools() {
  PYTHONPATH=sandbox python -c "from specrelease_sandbox import programs
helm = [it for it in programs.PACKAGES if 'helm' in it]
others = 'actionlint==1.7.12 cosign==3.0.4 crane==0.21.6 shellcheck syft==1.44.0'
print(programs.ensure((*helm, *others.split())))"
}

build() {
  local version part
  version=$(version_of "$1")
  rm -rf "$work" && mkdir -p "$files" "$work/source"
  # From the commit, so that nothing left over in the checkout gets into the wheel.
  git archive HEAD | tar -x -C "$work/source"
  SPECRELEASE_ABI3=1 python -m pip wheel --quiet --no-deps --wheel-dir "$files" "$work/source"
  for part in "${parts[@]}"; do
    buildah build --layers --target "$part" --tag "localhost/specrelease-$part:$version" "${@:2}" .
    buildah push --quiet "localhost/specrelease-$part:$version" "oci:$work/$part"
    syft scan --quiet "oci-dir:$work/$part" --source-name "specrelease-$part" \
      --source-version "$version" --output "spdx-json=$files/specrelease-$part.spdx.json"
  done
}

publish() {
  local version registry=$2 chart=$work/specrelease part pinned values=()
  version=$(version_of "$1")
  rm -rf "$chart" && cp -r charts/specrelease "$chart"
  echo "annotations: {specrelease.io/registry: \"$registry\"}" >>"$chart/Chart.yaml"
  sed -i "s|repository: specrelease-|repository: $registry/specrelease-|" "$chart/values.yaml"
  for part in "${parts[@]}"; do
    pinned=$(crane push "$work/$part" "$registry/specrelease-$part:$version")
    echo "$pinned" >"$work/$part.ref"
    values+=("--set=$part.image.tag=$version@${pinned#*@}")
  done
  helm package "$chart" --destination "$files"
  # shellcheck disable=SC2086
  helm push ${HELM_PUSH_FLAGS:-} "$files/specrelease-$version.tgz" "oci://$registry/charts"
  crane digest --full-ref "$registry/charts/specrelease:$version" >"$work/chart.ref"
  {
    printf 'apiVersion: v1\nkind: Namespace\nmetadata: {name: specrelease-system}\n'
    helm template specrelease "$chart" --namespace specrelease-system --no-hooks "${values[@]}"
  } >"$files/install.yaml"
}

sign() {
  local part
  for part in "${parts[@]}" chart; do
    cosign sign --yes "$@" "$(cat "$work/$part.ref")"
  done
  for part in "${parts[@]}"; do
    cosign attest --yes "$@" --type spdxjson --predicate "$files/specrelease-$part.spdx.json" \
      "$(cat "$work/$part.ref")"
  done
  cd "$files"
  rm -f SHA256SUMS*
  sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .
  cosign sign-blob --yes "$@" --bundle SHA256SUMS.sigstore.json SHA256SUMS
}

case ${1:-} in
  tools | build | publish | sign) "$@" ;;
  *) sed -n '2,7s/^# //p' hack/scripts/release.sh >&2 && exit 2 ;;
esac
