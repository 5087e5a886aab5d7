#!/bin/sh
# Lays out the files that the .deb and the .rpm share: files.sh BINARY ROOT.
# If BINARY is for another architecture, NATIVE names one that runs here, to write the manual pages and completions.
set -eu
[ $# = 2 ] || { echo "usage: $0 BINARY ROOT" >&2; exit 2; }
binary=$1 share=$2/usr/share repository=$(dirname "$0")/../..
native=$(realpath "${NATIVE:-$binary}")
umask 022

install -D -m 755 "$binary" "$2/usr/bin/hookway"
ln -s hookway "$2/usr/bin/kubectl-hookway"

"$native" man "$share/man/man1"
gzip -9 --no-name "$share"/man/man1/*.1
ln -s hookway.1.gz "$share/man/man1/kubectl-hookway.1.gz"

mkdir -p "$share/bash-completion/completions" "$share/zsh/site-functions" "$share/fish/vendor_completions.d"
"$native" completions bash >"$share/bash-completion/completions/hookway"
"$native" completions zsh >"$share/zsh/site-functions/_hookway"
"$native" completions fish >"$share/fish/vendor_completions.d/hookway.fish"

mkdir -p "$share/doc/hookway"
cp -R "$repository/README.md" "$repository/CONTRIBUTING.md" "$repository/docs" "$repository/deploy" "$share/doc/hookway"
rm -r "$share/doc/hookway/deploy/packaging"
chmod -R u+w,go=rX "$share/doc"
