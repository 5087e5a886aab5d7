#!/bin/sh
# Usage: nft.sh SUITE CACHE
# Unpacks the nft of a Debian suite, with its libraries, unless that has been done. CACHE/nft-SUITE/bin/nft runs it.
# Nothing is installed: apt works on a state of its own.
set -eu
suite=$1
directory=$2/nft-$suite
[ ! -x "$directory/bin/nft" ] || exit 0

# shellcheck disable=SC2016 # The variable is apt's.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
if [ -z "$mirror" ]; then
    echo "apt knows no Debian mirror. This needs Debian, and one run of: apt-get update" >&2
    exit 1
fi

rm -rf "$directory"
state=$directory/apt
mkdir -p "$state/lists/partial" "$state/archives/partial" "$state/empty" "$directory/root" "$directory/bin"
touch "$state/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
cat >"$state/apt.conf" <<END
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "$state/empty";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
apt-get -c "$state/apt.conf" -qq update --error-on=any
apt-get -c "$state/apt.conf" -qq install --download-only --no-install-recommends nftables
for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$directory/root"
done
rm -rf "$state"

triplet=$(uname -m)-linux-gnu
libraries=$directory/root/usr/lib/$triplet:$directory/root/lib/$triplet
loader=$(find "$directory/root" -path "*/$triplet/ld-linux*" | head -n 1)
cat >"$directory/nft.partial" <<END
#!/bin/sh
exec "$loader" --library-path "$libraries" "$directory/root/usr/sbin/nft" "\$@"
END
chmod +x "$directory/nft.partial"
"$directory/nft.partial" --version
mv "$directory/nft.partial" "$directory/bin/nft"
