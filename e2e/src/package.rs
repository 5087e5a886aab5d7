//! Hookway's .deb, and machines that can install packages without touching the real machine's files.

use std::process::Command;

use crate::{Hookway, Lab, Machine, output, repository_file};

/// Packs the binary under test as `version`, into the machines' working directory, and returns the package's path.
///
/// The version is appended to the binary, so that an upgrade really changes the file. `--version` does not show it.
pub fn build_deb(lab: &Lab, version: &str) -> String {
    let script = r#"mkdir -p "$4"; binary=$4/hookway-$3 deb=$4/hookway_$3_$(dpkg --print-architecture).deb
        cp "$2" "$binary"; echo "$3" >> "$binary"
        COMPRESSION=none "$1" "$binary" "$3" "$deb" >&2
        rm "$binary"; echo "$deb""#;
    let mut command = Command::new("sh");
    command.args(["-ec", script, "sh", &repository_file("deploy/packaging/deb.sh")]).arg(Hookway::binary());
    output(command.args([version, &lab.path("home")])).unwrap_or_else(|error| panic!("deb.sh: {error}"))
}

impl Machine {
    /// Gives this machine a `/usr/bin` and a `/usr/share` of its own, and an empty dpkg database. Call it before dpkg
    /// or rpm runs there, which would otherwise write to the real machine's directories.
    pub fn allow_packages(&self) {
        let own = self.host.dir();
        // Container images often tell dpkg to leave out manual pages, in dpkg.cfg.d.
        self.sh(&format!(
            "for path in /usr/bin /usr/share; do
                 mkdir -p {own}/upper$path {own}/work$path
                 mount -t overlay -o lowerdir=$path,upperdir={own}/upper$path,workdir={own}/work$path overlay $path
             done
             rm -rf /usr/bin/hookway /usr/bin/kubectl-hookway /etc/dpkg/dpkg.cfg.d
             mkdir -p /var/lib/dpkg/info /var/lib/dpkg/updates; touch /var/lib/dpkg/status"
        ));
    }
}
