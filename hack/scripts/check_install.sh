#!/usr/bin/env bash
# Installs the last commit as a wheel, and then from its git URL, and each time follows the README's
# steps by hand to a promotion and a rollback, in a folder outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
url="git+file://localhost$checkout@$(git -C "$checkout" rev-parse HEAD)"
work=$(mktemp -d -p "${XDG_CACHE_HOME:-$HOME/.cache}")
export SPECRELEASE_SANDBOX=$work/sandbox PATH=$work/venv/bin:$PATH
trap 'specrelease sandbox down || true; rm -rf "$work"' EXIT
cp -r "$checkout/examples" "$checkout/constraints.txt" "$work"
cd "$work"
sed -n '/^specrelease sandbox up/,/^specrelease sandbox down/p' "$checkout/README.md" >steps.sh

follow_the_readme() {
  bash -e steps.sh | tee output
  grep -q '^Message: *promoted through its stages' output
  grep -q '^Reason: *ManualRollback' output
}

"${PYTHON:-python3}" -m venv venv
pip wheel --quiet --no-deps "$url"
pip install --quiet --constraint constraints.txt "$(echo specrelease-*.whl)[runtime,sandbox]"
follow_the_readme
pip uninstall --quiet --yes specrelease
pip install --quiet --constraint constraints.txt "specrelease[runtime,sandbox] @ $url"
follow_the_readme
