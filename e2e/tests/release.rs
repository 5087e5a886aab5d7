//! The make targets that the release workflow runs, against a registry inside the lab.

use hookway_e2e::{Hookway, Host, Process, eventually, repository_file, test};

use crate::support::assert_has;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const REGISTRY: &str = "127.0.0.1:5000";
/// This machine's architecture, and the other one, as Debian and as RPM name it.
const ARCHES: (&str, &str, &str) =
    if cfg!(target_arch = "aarch64") { ("arm64", "amd64", "x86_64") } else { ("amd64", "arm64", "aarch64") };

#[test]
fn a_release_has_each_architectures_binary_in_each_form() {
    test(|lab| {
        let (native, other, other_cpu) = ARCHES;
        let host = lab.control_plane_host(0);
        let work = lab.path("release");
        let sh = |script: &str| host.sh(&format!("cd {work}; export HOME={work} TMPDIR={work}; {script}"));
        // Compressing two real binaries five times each would take minutes, so small files stand for them.
        let wrapper = format!("#!/bin/sh\nexec {} \"$@\"", Hookway::binary().display());
        lab.write(&format!("release/static/{native}/hookway"), &wrapper);
        lab.write(&format!("release/static/{other}/hookway"), "the other binary");
        let _registry = start_registry(&host, &work);

        sh(&format!(
            "chmod +x static/*/hookway
             make -C {} pack push STATIC={work}/static DIST={work}/dist ARCHES='{native} {other}' \
                 REGISTRY={REGISTRY}/Team PLAIN_HTTP=true",
            repository_file(""),
        ));

        let verified = sh("cd dist; sha256sum --check SHA256SUMS | sed 's/: OK$//' | sort");
        assert_eq!(verified, sh("ls dist | grep -v SHA256SUMS | sort"));
        assert_eq!(verified.lines().count(), 7, "{verified}");

        let deb = format!("dist/hookway_{VERSION}_{other}.deb");
        let rpm = format!("dist/hookway-{VERSION}-1.{other_cpu}.rpm");
        assert_eq!(sh(&format!("dpkg-deb --field {deb} Architecture")), other);
        assert_eq!(sh(&format!("rpm --query --queryformat '%{{ARCH}}' --package {rpm}")), other_cpu);
        for unpack in [
            format!("tar -xOf dist/hookway-{VERSION}-linux-{other}.tar.gz hookway-{VERSION}-linux-{other}/hookway"),
            format!("dpkg-deb --fsys-tarfile {deb} | tar -xO ./usr/bin/hookway"),
            format!("rpm2archive - < {rpm} | tar -xzO ./usr/bin/hookway"),
        ] {
            assert_eq!(sh(&unpack), "the other binary", "{unpack}");
        }

        let image = format!("{REGISTRY}/team/hookway:{VERSION}");
        for (arch, binary) in [(native, wrapper.as_str()), (other, "the other binary")] {
            let pulled = sh(&format!(
                "skopeo --override-arch {arch} copy --quiet --src-tls-verify=false docker://{image} dir:{arch}
                 layer=$(skopeo inspect --format '{{{{index .Layers 0}}}}' dir:{arch})
                 tar -xOf {arch}/${{layer#sha256:}} bin/hookway"
            ));
            assert_eq!(pulled, binary);
        }

        let objects = sh(&format!(
            "helm template hookway oci://{REGISTRY}/team/charts/hookway --version {VERSION} --plain-http --values {}",
            repository_file("deploy/helm/hookway/uses/agents.yaml"),
        ));
        assert_has(&objects, &image);
    });
}

#[test]
fn only_the_tag_of_the_crates_version_is_released() {
    let check = |tag: &str| {
        let mut make = std::process::Command::new("make");
        hookway_e2e::output(make.args(["-C", &repository_file(""), "check-tag", &format!("TAG={tag}")]))
    };
    check(&format!("v{VERSION}")).unwrap();
    assert_has(&check("v99.0.0").unwrap_err(), &format!("TAG must be v{VERSION}"));
}

fn start_registry(host: &Host, work: &str) -> Process {
    let config = format!("{work}/registry.yaml");
    let storage = format!("{{filesystem: {{rootdirectory: {work}/registry}}}}");
    std::fs::write(&config, format!("version: 0.1\nhttp: {{addr: '{REGISTRY}'}}\nstorage: {storage}\n")).unwrap();
    // Debian and Fedora name the program differently.
    let program = host.sh("command -v docker-registry || command -v registry");
    let registry = Process::spawn("registry", host.command(&program).args(["serve", &config]));
    eventually("the registry", || host.try_sh(&format!("curl --fail --silent http://{REGISTRY}/v2/")));
    registry
}
