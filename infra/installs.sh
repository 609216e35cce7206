#!/usr/bin/env bash
# Installs the last commit in three ways, each with no caches, and runs the demo.
# Usage: infra/installs.sh PYTHON
set -euo pipefail
fail() { echo "installs: $*" >&2; exit 1; }
(($# == 1)) || fail "give a Python"
((EUID)) || fail "run this as an ordinary user: nothing is read-only to root"

work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
git clone --quiet "$(dirname "$0")/.." "$work/clone"
cd "$work"
cp clone/.python-version .
export XDG_CACHE_HOME=$work/cache
unset NUMBA_CACHE_DIR

# Prints how many kernels the demo compiled.
demo() {
  NUMBA_DEBUG_CACHE=1 "$1/bin/clickloom" demo "${@:2}" >demo.log || fail "the demo failed in $1"
  grep -F 'AUC 0.' demo.log >&2 || fail "the demo gave no model in $1"
  grep -c 'data saved' demo.log || true
}

echo "== The README's two commands, with $("$1" --version)"
make -C clone PYTHON="$1" demo test
[[ -z $(git -C clone status --porcelain) ]] || fail "they left files that git does not ignore"

echo "== A wheel built from the sdist and installed read-only"
"$1" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist clone >/dev/null # from a tree that is now full of caches
untracked=$(comm -23 <(tar -tf dist/*.tar.gz | cut -d/ -f2- | sort) <(git -C clone ls-files | sort))
[[ $untracked == PKG-INFO ]] || fail "the sdist holds files that git does not: $untracked"
"$1" -m venv wheel
wheel/bin/pip install --quiet dist/*.whl
chmod -R a-w wheel
first=$(demo wheel first)
second=$(demo wheel second --impressions 20000)
echo "The first demo compiled $first kernels, and the second $second."
((first > 0 && second == 0)) || fail "kernels should compile once"
wheel/bin/python -c 'import clickloom; assert clickloom.open("first").score(ads=["a1"]).ads' ||
  fail "the wheel's Python API does not work"

echo "== pip install git+file://"
"$1" -m venv git
git/bin/pip install --quiet "git+file://$work/clone"
demo git third >/dev/null
use_faust() { git/bin/python -c 'import clickloom_workers.faust_app' 2>&1; }
[[ $(use_faust) == *"pip install 'clickloom[faust]'" ]] || fail "a missing extra names no command"
git/bin/pip install --quiet 'clickloom[faust]'
use_faust
echo "All three installs work."
