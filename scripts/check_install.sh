#!/usr/bin/env bash
# Installs the last commit as a wheel, and then from its git URL, and each time runs a release to
# its promotion and back down the ladder, in a folder outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
url="git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
work=$(mktemp -d -p "${XDG_CACHE_HOME:-$HOME/.cache}")
export SPECRELEASE_SANDBOX=$work/sandbox PATH=$work/venv/bin:$PATH
trap 'specrelease sandbox down || true; rm -rf "$work"' EXIT
cp "$checkout/examples/cpu.yaml" "$checkout/constraints.txt" "$work"
cd "$work"

main_job() {
  specrelease sandbox up
  eval "$(specrelease sandbox env)"
  kubectl apply -f cpu.yaml
  kubectl wait specrel chat --for=condition=Ready --timeout=10m
  local address note="The ferry leaves the north pier at seven, calls at both islands, and returns by dusk."
  address=$(specrelease sandbox url chat)
  while kubectl get specrel chat -o wide | grep -E 'Certifying|Canary' | grep -qv inconclusive; do
    curl -s "$address/v1/completions" -H 'Content-Type: application/json' -o /dev/null \
      -d '{"model": "chat", "prompt": "'"$note $note"'", "n": 2, "max_tokens": 200, "temperature": 0}'
  done
  kubectl wait specrel chat --for=condition=Promoted --timeout=1m
  kubectl annotate specrel chat specrelease.io/rollback=true
  kubectl wait specrel chat --for=jsonpath='{.status.state}'=UNLOADED --timeout=1m
  kubectl get disableevents
  specrelease sandbox down
}

"${PYTHON:-python3}" -m venv venv
pip wheel --quiet --no-deps "$url"
pip install --quiet --constraint constraints.txt "$(echo specrelease-*.whl)[runtime]"
main_job
pip uninstall --quiet --yes specrelease
pip install --quiet --constraint constraints.txt "specrelease[runtime] @ $url"
main_job
