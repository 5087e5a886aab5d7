#!/bin/sh
# Packs a hookway as a Debian package: deb.sh BINARY VERSION OUT.
# ARCH is the binary's architecture if it is not this machine's, and then NATIVE is needed too, as in files.sh.
# COMPRESSION is xz, which every supported dpkg reads, or none, which is quick.
# MAINTAINER is the name and address of whoever hands the package out.
set -eu
[ $# = 3 ] || { echo "usage: $0 BINARY VERSION OUT" >&2; exit 2; }
binary=$1 out=$3 here=$(dirname "$0")
# A tilde makes 1.0.0-rc.1 sort before 1.0.0.
version=$(echo "$2" | tr - '~')
maintainer=${MAINTAINER:-$(cat "$here/package/maintainer.txt")}
now=@${SOURCE_DATE_EPOCH:-$(date +%s)}
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
umask 022
chmod 755 "$root"

"$here/files.sh" "$binary" "$root"
# Debian's zsh does not look in site-functions under /usr/share.
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
cat >"$root/usr/share/doc/hookway/copyright" <<TEXT
Copyright $(date --utc --date "$now" +%Y) the Hookway maintainers.

Hookway is licensed under the Apache License, Version 2.0, which is in
/usr/share/common-licenses/Apache-2.0. The binary also contains the Rust crates
that the repository's Cargo.lock lists, and the GNU C Library, each under its
own licence.
TEXT
gzip -9 --no-name >"$root/usr/share/doc/hookway/changelog.gz" <<TEXT
hookway ($version) unstable; urgency=medium

  * Hookway $version. The repository's history lists the changes.

 -- $maintainer  $(date --utc --rfc-email --date "$now")
TEXT

mkdir "$root/DEBIAN"
install -m 755 "$here/package/after-install.sh" "$root/DEBIAN/postinst"
install -m 755 "$here/package/before-removal.sh" "$root/DEBIAN/prerm"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
# Only capture needs nft, so a worker or a laptop can do without it.
cat >"$root/DEBIAN/control" <<TEXT
Package: hookway
Version: $version
Architecture: ${ARCH:-$(dpkg --print-architecture)}
Maintainer: $maintainer
Installed-Size: $(du -sk --apparent-size "$root/usr" | cut -f1)
Recommends: nftables
Section: admin
Priority: optional
Description: $(sed '1!s/^$/./; 1!s/^/ /' "$here/package/description.txt")
TEXT

mkdir -p "$(dirname "$out")"
dpkg-deb --root-owner-group "-Z${COMPRESSION:-xz}" --build "$root" "$out" >/dev/null
echo "Wrote $out"
