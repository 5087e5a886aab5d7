//! Finds the programs that the lab runs, and installs those that are missing.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use aws_lc_rs::digest::{SHA256, digest};

use crate::{output, resolved};

/// How much of a cluster a lab runs, which decides the programs that it needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tier {
    Demo,
    Light,
    Full,
}

/// The path of libfaketime, which gives a process a wall clock of its own.
pub fn faketime_library() -> String {
    let dirs =
        [&format!("/usr/lib/{}-linux-gnu/faketime", env::consts::ARCH), "/usr/lib64/faketime", "/usr/lib/faketime"];
    let found = dirs.map(|dir| format!("{dir}/libfaketimeMT.so.1")).into_iter().find(|path| Path::new(path).exists());
    found.expect("libfaketime is missing; install the package faketime, or run e2e/install-packages.sh")
}

pub(crate) fn cni_dir() -> Result<&'static str, String> {
    let found = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"]
        .into_iter()
        .find(|path| Path::new(path).join("bridge").exists());
    found.ok_or("the lab needs the CNI plugins; install the package containernetworking-plugins".into())
}

/// Returns a PATH on which every program of `tier` is found, after installing any that are missing.
pub(crate) fn search_path(tier: Tier) -> Result<OsString, String> {
    let cache = cache_dir()?;
    let asked = env::var("LAB_KUBERNETES").ok().filter(|version| !version.is_empty());
    let version = asked.as_deref().map_or(KUBERNETES, |version| version.trim_start_matches('v').trim_end_matches(".x"));
    if !version.split('.').all(|number| number.parse::<u16>().is_ok()) {
        return Err(format!("LAB_KUBERNETES is a version such as 1.30 or 1.30.3, not {version:?}"));
    }
    let installed = cache.join(format!("kubernetes-{version}"));
    let helm = cache.join(format!("helm-{HELM}"));
    let kustomize = cache.join(format!("kustomize-{KUSTOMIZE}"));
    let mut dirs: Vec<_> = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from).into_iter().collect();
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    dirs.extend(["/usr/sbin".into(), "/sbin".into(), installed.join("bin"), helm.join("bin"), kustomize.join("bin")]);
    if asked.is_some() {
        dirs.insert(0, installed.join("bin"));
    }
    let find = |name: &str| dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());

    let (cluster, containers) = match tier {
        Tier::Demo => (&CLUSTER[..3], &[][..]),
        Tier::Light => (&CLUSTER[..4], &[][..]),
        Tier::Full => (&CLUSTER[..], cni_dir().map(|_| &CONTAINERS[..])?),
    };
    if let Some((program, package)) = SYSTEM.iter().chain(containers).find(|(program, _)| find(program).is_none()) {
        return Err(format!(
            "the lab needs `{program}`; install the package {package}, or run e2e/install-packages.sh"
        ));
    }
    let conda = ["micromamba", "mamba", "conda"].into_iter().find_map(find);
    // A version that was asked for is never taken from elsewhere.
    let has = |program: &str| {
        if asked.is_some() { installed.join("bin").join(program).is_file() } else { find(program).is_some() }
    };
    if_missing(
        &cache,
        || cluster.iter().copied().find(|program| !has(program)),
        || {
            let mut packages =
                Vec::from(["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}")));
            packages.extend([format!("etcd={CONDA_ETCD}"), format!("coredns={COREDNS}")]);
            install(&installed, conda.as_deref(), &packages, |bin| {
                from_releases(bin, version, KUBERNETES_RELEASES, GITHUB)
            })
        },
    )?;
    if_missing(
        &cache,
        || (tier != Tier::Demo && find("helm").is_none()).then_some("helm"),
        || {
            let release = format!("{HELM_RELEASES}/helm-v{HELM}-linux-{ARCH}.tar.gz");
            install(&helm, conda.as_deref(), &[format!("kubernetes-helm={HELM}")], |bin| {
                unpack(&release, &format!("{release}.sha256sum"), &format!("linux-{ARCH}/helm"), bin)
            })
        },
    )?;
    if_missing(
        &cache,
        || (tier != Tier::Demo && find("kustomize").is_none()).then_some("kustomize"),
        || {
            let release = format!("{GITHUB}/kubernetes-sigs/kustomize/releases/download/kustomize/v{KUSTOMIZE}");
            install(&kustomize, conda.as_deref(), &[format!("kustomize={KUSTOMIZE}")], |bin| {
                let archive = format!("{release}/kustomize_v{KUSTOMIZE}_linux_{ARCH}.tar.gz");
                unpack(&archive, &format!("{release}/checksums.txt"), "kustomize", bin)
            })
        },
    )?;
    let resolved_dir = cache.join(resolved::DIR_NAME);
    let can_unpack = tier == Tier::Full && find("apt-get").is_some();
    if_missing(
        &cache,
        || (can_unpack && !resolved_dir.exists()).then_some("systemd-resolved"),
        || resolved::unpack_packages(&resolved_dir),
    )?;
    dirs.push(resolved_dir);
    env::join_paths(&dirs).map_err(|error| error.to_string())
}

fn cache_dir() -> Result<PathBuf, String> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.ok_or("set HOME or XDG_CACHE_HOME")?.join("hookway"))
}

fn if_missing(
    cache: &Path,
    missing: impl Fn() -> Option<&'static str>,
    install: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    if missing().is_none() {
        return Ok(());
    }
    // Tests start side by side. One installs while the others wait.
    let lock = fs::create_dir_all(cache).and_then(|()| File::create(cache.join("lock")));
    let _lock = lock.and_then(|file| file.lock().map(|()| file)).map_err(|error| format!("{cache:?}: {error}"))?;
    let Some(program) = missing() else { return Ok(()) };
    install().map_err(|error| {
        format!("`{program}` is not on PATH or in KUBEBUILDER_ASSETS, and installing it failed: {error}")
    })
}

/// Installs `packages` into a staging directory and then renames it, so that an interrupted install is never taken for
/// a complete one.
fn install(
    dir: &Path,
    conda: Option<&Path>,
    packages: &[String],
    without_conda: impl FnOnce(&Path) -> Result<(), String>,
) -> Result<(), String> {
    // Past the test harness's capture, since this takes a while.
    let _ =
        io::Write::write_all(&mut io::stderr(), format!("Installing {} in {dir:?}\n", packages.join(", ")).as_bytes());
    let staging = dir.with_file_name("staging");
    let _ = fs::remove_dir_all(&staging);
    let from_conda = conda.ok_or_else(|| "there is no conda".to_owned()).and_then(|conda| {
        let mut create = Command::new(conda);
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        output(create.arg(&staging).args(packages)).map(drop)
    });
    from_conda.or_else(|first| {
        let bin = staging.join("bin");
        fs::create_dir_all(&bin).map_err(|error| error.to_string())?;
        without_conda(&bin).map_err(|second| format!("{first}; {second}"))
    })?;
    let _ = fs::remove_dir_all(dir);
    fs::rename(&staging, dir).map_err(|error| error.to_string())
}

fn from_releases(bin: &Path, version: &str, kubernetes: &str, github: &str) -> Result<(), String> {
    fs::create_dir_all(bin).map_err(|error| error.to_string())?;
    for program in CLUSTER.into_iter().filter(|program| program.starts_with("kube")) {
        let url = format!("{kubernetes}/v{version}/bin/linux/{ARCH}/{program}");
        download(&url, &format!("{url}.sha256"), &bin.join(program))?;
    }
    let etcd = format!("etcd-v{RELEASE_ETCD}-linux-{ARCH}");
    let release = format!("{github}/etcd-io/etcd/releases/download/v{RELEASE_ETCD}");
    unpack(&format!("{release}/{etcd}.tar.gz"), &format!("{release}/SHA256SUMS"), &format!("{etcd}/etcd"), bin)?;
    let coredns = format!("{github}/coredns/coredns/releases/download/v{COREDNS}/coredns_{COREDNS}_linux_{ARCH}.tgz");
    unpack(&coredns, &format!("{coredns}.sha256"), "coredns", bin)
}

fn unpack(url: &str, checksums_url: &str, member: &str, bin: &Path) -> Result<(), String> {
    let archive = bin.join("archive.tgz");
    download(url, checksums_url, &archive)?;
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", &format!("--strip-components={}", member.matches('/').count()), "-xzf"]);
    output(tar.arg(&archive).arg("-C").arg(bin).arg(member))?;
    fs::remove_file(archive).map_err(|error| error.to_string())
}

/// Downloads a file, and checks it against the checksum that its makers publish beside it.
fn download(url: &str, checksums_url: &str, to: &Path) -> Result<(), String> {
    let curl = |url: &str| {
        let mut command = Command::new("curl");
        command.args(["--fail", "--silent", "--show-error", "--location", "--retry", "2", "--max-time", "900", url]);
        command
    };
    let checksums = output(&mut curl(checksums_url))?;
    output(curl(url).arg("--output").arg(to))?;
    let actual = sha256(&fs::read(to).map_err(|error| error.to_string())?);
    let name = url.rsplit('/').next().unwrap_or_default();
    if !checksums
        .lines()
        .any(|line| line.strip_prefix(&actual).is_some_and(|rest| rest.is_empty() || rest.ends_with(name)))
    {
        return Err(format!("{url} does not match its published checksum"));
    }
    fs::set_permissions(to, fs::Permissions::from_mode(0o755)).map_err(|error| error.to_string())
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The programs of a cluster. The demo needs the first three, and the light tier the first four.
const CLUSTER: [&str; 9] = [
    "etcd",
    "kube-apiserver",
    "kubectl",
    "coredns",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
    "kubeadm",
];
/// The further programs of the full tier, each with its Debian package.
const CONTAINERS: [(&str, &str); 6] = [
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("busybox", "busybox-static"),
    ("iptables", "iptables"),
    ("openssl", "openssl"),
];
/// The programs that every lab needs, each with its Debian package.
const SYSTEM: [(&str, &str); 7] = [
    ("curl", "curl"),
    ("unshare", "util-linux"),
    ("nsenter", "util-linux"),
    ("setpriv", "util-linux"),
    ("mount", "mount"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
];
const KUBERNETES: &str = "1.34.3";
const CONDA_ETCD: &str = "3.4.16";
const RELEASE_ETCD: &str = "3.5.21";
const KUBERNETES_RELEASES: &str = "https://dl.k8s.io/release";
const GITHUB: &str = "https://github.com";
const KUSTOMIZE: &str = "5.8.1";
const HELM: &str = "4.2.0";
const HELM_RELEASES: &str = "https://get.helm.sh";
const COREDNS: &str = "1.8.4";
pub(crate) const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_unpacked_only_if_their_checksums_match() {
        let dir = tempfile::tempdir().unwrap();
        let script = format!(
            "k=v{KUBERNETES}/bin/linux/{ARCH} e=etcd-v{RELEASE_ETCD}-linux-{ARCH} c=coredns_{COREDNS}_linux_{ARCH}.tgz
             re=etcd-io/etcd/releases/download/v{RELEASE_ETCD} rc=coredns/coredns/releases/download/v{COREDNS}
             mkdir -p $k $re/$e $rc
             for p in {}; do echo $p > $k/$p; sha256sum < $k/$p | cut -c1-64 > $k/$p.sha256; done
             (cd $rc; echo coredns > coredns; tar czf $c coredns; sha256sum $c > $c.sha256)
             cd $re; echo etcd > $e/etcd; tar czf $e.tar.gz $e; sha256sum $e.tar.gz > SHA256SUMS",
            CLUSTER.join(" ")
        );
        output(Command::new("sh").args(["-ec", &script]).current_dir(&dir)).unwrap();
        let url = format!("file://{}", dir.path().display());
        let bin = dir.path().join("bin");
        from_releases(&bin, KUBERNETES, &url, &url).unwrap();
        for program in CLUSTER {
            assert_eq!(fs::read_to_string(bin.join(program)).unwrap().trim(), program);
        }

        fs::write(dir.path().join(format!("v{KUBERNETES}/bin/linux/{ARCH}/kubectl")), "tampered").unwrap();
        assert!(
            from_releases(&bin, KUBERNETES, &url, &url)
                .unwrap_err()
                .ends_with("kubectl does not match its published checksum")
        );
    }
}
