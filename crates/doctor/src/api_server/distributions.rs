//! What is particular to the API servers of k3s, RKE2, k0s and MicroK8s.

use std::collections::BTreeMap;
use std::path::Path;

use hookway_base::files::read_text;

use super::settings::ApiServer;

/// Whether the host under `root` is a k3s server. Its API server is part of the k3s process, which erases its own
/// command line and writes the API server's flags to no file.
pub(crate) fn is_k3s_server(root: &Path) -> bool {
    root.join("var/lib/rancher/k3s/server").is_dir()
}

/// Where an operator changes the settings of `server`, if a distribution generates them at each start.
pub(crate) fn settings_location(server: &ApiServer) -> Option<&'static str> {
    let client_ca = Path::new(server.flag("client-ca-file")?);
    SETTINGS_LOCATIONS.iter().find(|(data_dir, _)| client_ca.starts_with(data_dir)).map(|(_, location)| *location)
}

/// The API server within MicroK8s's process `kubelite`, whose own command line only names a file of flags. It is
/// `None` on a worker, and if that file cannot be read.
pub(super) fn within_kubelite(kubelite: ApiServer) -> Option<ApiServer> {
    // The flags refer to the process's variables.
    if kubelite.flag("start-control-plane") == Some("false") || kubelite.is_environment_unreadable {
        return None;
    }
    let text = read_text(&kubelite.host_path(kubelite.flag("apiserver-args-file")?)).ok()?;
    Some(ApiServer { arguments: parse_kubelite_arguments(&text, &kubelite.variables), ..kubelite })
}

/// Reads a file of flags as kubelite does. Quotes are dropped and group nothing, unlike a shell's.
fn parse_kubelite_arguments(text: &str, variables: &BTreeMap<String, String>) -> Vec<String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).map(|word| expand(&word.replace(['"', '\''], ""), variables)).collect()
}

/// Replaces each `$NAME` and `${NAME}` by the variable's value, or by nothing if it is not set.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> String {
    let mut parts = word.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let name_length = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(name_length));
        expanded += variables.get(name).map_or("", String::as_str);
        expanded += rest;
    }
    expanded
}

/// Each distribution's default data directory, and where its operator sets the API server's flags and variables.
const SETTINGS_LOCATIONS: [(&str, &str); 3] = [
    (
        "/var/lib/rancher/rke2",
        "/etc/rancher/rke2/config.yaml (flags, as kube-apiserver-arg) or /etc/default/rke2-server (variables)",
    ),
    ("/var/lib/k0s", "k0s's configuration (flags, as spec.api.extraArgs) or its unit (variables)"),
    ("/var/snap/microk8s", "/var/snap/microk8s/current/args/kube-apiserver (flags) or /etc/environment (variables)"),
];

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    /// Finds the API server on a host whose only process is a kubelite with `more_flags`.
    fn find_in_kubelite(more_flags: &str) -> Option<ApiServer> {
        let root = tempfile::tempdir().unwrap();
        let process = root.path().join("proc/7");
        fs::create_dir_all(process.join("net")).unwrap();
        symlink("7", root.path().join("proc/self")).unwrap();
        symlink(root.path(), process.join("root")).unwrap();
        let flags = "--client-ca-file=${SNAP_DATA}/certs/ca.crt\r\n\n  # --v=9\n--cert-dir \"$SNAP_DATA/certs$UNSET\"";
        fs::write(root.path().join("flags"), flags).unwrap();
        for (name, content) in [
            ("comm", "kubelite\n"),
            ("status", "Uid:\t0\t0\t0\t0\n"),
            ("net/dev", ""),
            ("environ", "SNAP_DATA=/var/snap/microk8s/8\0HTTPS_PROXY=http://proxy.test\0"),
            ("cmdline", &format!("kubelite\0--apiserver-args-file=/flags\0{more_flags}\0")),
        ] {
            fs::write(process.join(name), content).unwrap();
        }
        ApiServer::find(root.path())
    }

    #[test]
    fn microk8s_has_the_flags_of_its_file_and_the_variables_of_kubelite() {
        let server = find_in_kubelite("--start-control-plane=true").unwrap();
        assert_eq!(server.flag("cert-dir"), Some("/var/snap/microk8s/8/certs"));
        assert_eq!(server.flag("v"), None);
        assert_eq!(server.variable("HTTPS_PROXY"), Some("http://proxy.test"));
        assert!(settings_location(&server).unwrap().contains("args/kube-apiserver"));
    }

    #[test]
    fn a_microk8s_worker_has_no_api_server() {
        assert!(find_in_kubelite("--start-control-plane=false").is_none());
    }

    #[test]
    fn rke2s_manifest_is_read_but_is_not_the_place_for_changes() {
        let root = tempfile::tempdir().unwrap();
        let manifests = root.path().join("var/lib/rancher/rke2/agent/pod-manifests");
        fs::create_dir_all(&manifests).unwrap();
        let pod = "spec: {containers: [{command: [kube-apiserver], \
                   args: [--client-ca-file=/var/lib/rancher/rke2/server/tls/client-ca.crt]}]}";
        fs::write(manifests.join("kube-apiserver.yaml"), pod).unwrap();
        let server = ApiServer::find(root.path()).unwrap();
        assert!(server.is_static_pod());
        assert!(settings_location(&server).unwrap().starts_with("/etc/rancher/rke2/config.yaml"));
    }
}
