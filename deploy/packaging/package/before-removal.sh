#!/bin/sh
# Runs before dpkg or rpm removes the package, and refuses while a unit runs its binary. That unit would keep working
# until its next start, so the API server would lose its webhooks long after the cause.
set -e
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

for file in "$DPKG_ROOT"/etc/systemd/system/hookway*.service "$DPKG_ROOT"/etc/systemd/system/hookway*.service.d/*.conf
do
    if grep -Eqs '^[[:space:]]*ExecStart[[:space:]]*=[^/]*/usr/bin/hookway([[:space:]]|$)' "$file"; then
        echo "The package stays, because $file runs /usr/bin/hookway, and the API server may depend on it." >&2
        echo "Run this first, and then remove the package again: sudo hookway uninstall" >&2
        exit 1
    fi
done
