//! Real systemd-resolved and D-Bus on a [`Machine`].
//!
//! Installing systemd-resolved would replace the resolv.conf of the machine that runs the tests. Its packages are
//! therefore only unpacked, and each lab machine runs a copy of its own.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::{Machine, eventually, holds, output};

impl Machine {
    /// Starts D-Bus and systemd-resolved by their packages' units, and links `/etc/resolv.conf` to the stub file, as
    /// Ubuntu does. The link `eth0` gets `nameservers`. Afterwards `resolvectl` is on the machine's PATH.
    pub fn start_resolved(&self, nameservers: &[&str]) {
        let search_path = env::var_os("PATH").unwrap();
        let packages = env::split_paths(&search_path).find(|dir| dir.ends_with(DIR_NAME) && dir.exists());
        let packages = packages.expect("systemd-resolved needs the full tier, on a machine that has apt-get");
        self.sh(&format!(
            r#"root=/run/resolved; cp -r {packages} $root; chmod -R a+rX $root
            libraries=$(find $root -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
            for name in dbus-daemon resolvectl systemd-resolved; do
                program=$(find $root -type f -perm -u+x -name $name)
                printf '#!/bin/sh\nLD_LIBRARY_PATH=%s exec %s "$@"\n' $libraries $program > /usr/local/bin/$name
                chmod 755 /usr/local/bin/$name
            done
            systemd-sysusers $root/usr/lib/sysusers.d/*.conf
            cp /usr/share/dbus-1/system.d/org.freedesktop.systemd1.conf $root/usr/share/dbus-1/system.d/
            for unit in dbus.socket dbus.service systemd-resolved.service; do
                sed -E -e 's|^(ExecStart=[!@]*)[^ ]*/|\1/usr/local/bin/|; /^(OOMScoreAdjust|Wants)=/d' \
                    -e "s| --system | --config-file=$root/usr/share/dbus-1/system.conf |" \
                    "$(find $root -type f -name $unit)" > /etc/systemd/system/$unit
            done
            # The real machine's settings could name servers outside the lab.
            rm -rf /etc/systemd/resolved.conf.d /etc/dnssec-trust-anchors.d
            printf '[Resolve]\nFallbackDNS=\nLLMNR=no\nMulticastDNS=no\n' > /etc/systemd/resolved.conf
            systemctl daemon-reload; systemctl start dbus.service; systemctl start systemd-resolved.service
            ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf"#,
            packages = packages.display(),
        ));
        self.set_link_nameservers(nameservers);
    }

    /// Changes the nameservers of `eth0`, as a new DHCP lease would, and waits until systemd-resolved lists them.
    pub fn set_link_nameservers(&self, nameservers: &[&str]) {
        self.sh(&format!("resolvectl dns eth0 {}", nameservers.join(" ")));
        eventually("systemd-resolved to list the nameservers", || {
            holds(self.try_sh("cat /run/systemd/resolve/resolv.conf")?, |listed| {
                nameservers.iter().all(|server| listed.lines().any(|line| line == format!("nameserver {server}")))
            })
        });
    }
}

/// Downloads the packages from the machine's own apt sources, and unpacks them in `dir`. apt works on a state of its
/// own, so nothing on the machine changes.
pub(crate) fn unpack_packages(dir: &Path) -> Result<(), String> {
    let work = tempfile::tempdir_in(dir.parent().unwrap()).map_err(|error| error.to_string())?;
    let script = format!(
        r##"mkdir -p lists/partial archives/partial
        cat > apt.conf <<END
Dir::State::lists "$PWD/lists";
Dir::Cache "$PWD";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
        apt-get -c apt.conf -qq update
        apt-get -c apt.conf -qq download {PACKAGES}
        for package in *.deb; do dpkg-deb --extract "$package" root; done"##
    );
    output(Command::new("sh").args(["-ec", &script]).current_dir(&work))?;
    fs::rename(work.path().join("root"), dir).map_err(|error| error.to_string())
}

/// The name of the directory in the lab's cache that holds the packages. A lab finds it on its PATH.
pub(crate) const DIR_NAME: &str = "systemd-resolved";
/// The two servers, and those of their libraries that the package systemd does not bring in the same version.
const PACKAGES: &str =
    "systemd-resolved libsystemd-shared dbus dbus-daemon dbus-system-bus-common libdbus-1-3 libexpat1";
