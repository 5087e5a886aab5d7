#!/bin/sh
# Installs the system programs that the build and the lab need, if any are missing.
# Arguments name further programs, each from the package of the same name, or `containers` for the full tier, or
# `packaging` for the tests of the packages.
set -eu
PATH=$PATH:/usr/sbin:/sbin:/usr/lib/cni:/usr/libexec/cni:/opt/cni/bin

# program:Debian package:Fedora package
needed="cc:build-essential:gcc curl:curl:curl ip:iproute2:iproute nft:nftables:nftables unshare:util-linux:util-linux"
for program in "$@"; do
    case $program in
    containers)
        needed="$needed containerd:containerd:containerd runc:runc:runc busybox:busybox-static:busybox"
        needed="$needed iptables:iptables:iptables-nft openssl:openssl:openssl"
        needed="$needed host-local:containernetworking-plugins:containernetworking-plugins"
        ;;
    packaging)
        needed="$needed dpkg-deb:dpkg:dpkg rpmbuild:rpm:rpm-build man:man-db:man-db skopeo:skopeo:skopeo"
        command -v registry >/dev/null || needed="$needed docker-registry:docker-registry:docker-distribution"
        ;;
    dpkg-deb) needed="$needed dpkg-deb:dpkg:dpkg" ;;
    rpmbuild) needed="$needed rpmbuild:rpm:rpm-build" ;;
    musl) needed="$needed musl-gcc:musl-tools:musl-gcc" ;;
    systemd) needed="$needed systemd-analyze:systemd:systemd" ;;
    faketime) needed="$needed faketime:faketime:libfaketime" ;;
    tinyproxy) needed="$needed tinyproxy:tinyproxy-bin:tinyproxy" ;;
    vde) needed="$needed vde_plug:vdeplug:vde2" ;;
    knot) needed="$needed knotd:knot:knot" ;;
    nginx) needed="$needed nginx:nginx-light:nginx" ;;
    h2load) needed="$needed h2load:nghttp2-client:nghttp2" ;;
    perf) needed="$needed perf:linux-perf:perf" ;;
    *) needed="$needed $program:$program:$program" ;;
    esac
done

debian='' fedora=''
for entry in $needed; do
    if ! command -v "${entry%%:*}" >/dev/null; then
        packages=${entry#*:}
        debian="$debian ${packages%:*}" fedora="$fedora ${packages#*:}"
    fi
done
[ -n "$debian" ] || exit 0

if command -v apt-get >/dev/null; then
    install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends$debian"
elif command -v dnf >/dev/null; then
    install="dnf install -y$fedora"
else
    echo "Install these packages, by their Debian names:$debian" >&2
    exit 1
fi

# The lab runs servers of its own, but Debian's packages would start theirs on every address, now and at each boot.
# Its policy file prevents the first. If the host already has one, that is its owner's, and decides.
disable=''
for package in $debian; do
    case $package in
    docker-registry | haproxy | knot | nginx-light | prometheus | unbound)
        service=${package%-light}
        disable="$disable && { [ ! -e /etc/init.d/$service ] || update-rc.d $service disable; }"
        disable="$disable && rm -f /etc/systemd/system/*.wants/$service.service"
        ;;
    esac
done
if [ -n "$disable" ] && command -v apt-get >/dev/null; then
    policy=/usr/sbin/policy-rc.d
    install="$install$disable"
    [ -e $policy ] || install="trap 'rm -f $policy' EXIT; trap 'exit 1' HUP INT TERM
printf '#!/bin/sh\\nexit 101\\n' >$policy && chmod +x $policy && $install"
fi

printf 'Running as root: %s\n' "$install"
if [ "$(id -u)" = 0 ]; then
    sh -c "$install"
elif ! sudo sh -c "$install"; then
    echo "That needs root. Have it run, then try again." >&2
    exit 1
fi
