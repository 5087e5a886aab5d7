#!/bin/sh
# Runs after dpkg or rpm has installed or upgraded the package. It restarts nothing, because the operator decides when
# a control plane changes. It only says what is left to do on a machine that has Hookway's units.
set -e
case $1 in
configure | [1-9]) ;;
*) exit 0 ;;
esac

for kind in host agent; do
    if [ $kind = host ]; then unit=hookway.service; else unit=hookway-agent.service; fi
    if [ -e "$DPKG_ROOT/etc/systemd/system/$unit" ]; then
        # The full path, because a copy in /usr/local/bin comes first in PATH.
        echo "$unit was not restarted. To run this version in it: sudo /usr/bin/hookway install $kind"
    fi
done
