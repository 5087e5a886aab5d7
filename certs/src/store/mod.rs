//! Where certificates come from, and making a CA when there is none.

mod dir;
mod secret;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use hookway_base::files::FileError;
use kube::Client;
use tracing::info;

use self::dir::LockedDir;
use self::secret::CaSecret;
use crate::authority::{Authority, CURRENT, Files, MANAGED};
use crate::identity::Identity;
use crate::rotation::{self, Phase};
use crate::state::Material;
use crate::trust::Root;

/// Where certificates come from.
pub struct CertStore(Storage);

/// Which of the two CAs.
#[derive(Clone, Copy, PartialEq)]
pub enum CaKind {
    Cluster,
    /// Separate, and never rotated, because the API server reads its files only at start.
    Egress,
}

enum Storage {
    Folder(PathBuf),
    Secret {
        secret: Box<CaSecret>,
        copy: PathBuf,
    },
    /// A certificate, its key and the roots, which something else renews.
    Given([PathBuf; 3]),
}

impl CertStore {
    pub fn dir(path: &Path, purpose: CaKind) -> Self {
        Self(Storage::Folder(purpose.within(path)))
    }

    /// A Secret in `namespace`. A copy under `state_dir` serves while the API server is down.
    pub fn secret(client: &Client, namespace: &str, state_dir: &Path, purpose: CaKind) -> Self {
        let secret = Box::new(CaSecret::watch(client, namespace, purpose.secret_name()));
        Self(Storage::Secret { secret, copy: purpose.within(&state_dir.join("ca-copy")) })
    }

    pub fn provided(certificate: &Path, key: &Path, roots: &Path) -> Self {
        Self(Storage::Given([certificate, key, roots].map(Into::into)))
    }

    /// The CA, if there is one. Nothing is made.
    pub async fn read_authority(&mut self) -> Result<Option<Authority>, String> {
        self.read().await?.map(|files| self.open_authority(&files)).transpose()
    }

    /// The CA, made if there is none.
    pub async fn read_or_create_authority(&mut self) -> Result<Authority, String> {
        let files = self.load(None).await?;
        self.open_authority(&files)
    }

    /// Stores the CA of `other` here, unless there is one here already.
    pub async fn import_if_absent(&mut self, other: &mut Self) -> Result<(), String> {
        self.load(Some(&other.load(None).await?)).await.map(drop)
    }

    /// Adds a successor to the CA, unless it has one. Running hosts take the rotation from there.
    pub async fn begin_rotation(&mut self) -> Result<(), String> {
        let files = self.read().await?.ok_or_else(|| format!("{self} does not exist; start Hookway first"))?;
        match self.open_authority(&files)? {
            rotating if Phase::of(&rotating) != Phase::Steady => Ok(()),
            own if own.is_own => self.replace(&files, rotation::step(&files, &own, SystemTime::now())?).await,
            _ => Err(format!("{self} is your own; to rotate it, add its successor there as next.crt and next.key")),
        }
    }

    /// What can be had with no API server. Faults on disk show here, so that they stop the start.
    pub(crate) fn load_offline(&self) -> Result<Option<Files>, String> {
        match &self.0 {
            Storage::Folder(path) => read_or_create(path, None).map(Some),
            Storage::Given(paths) => read_given(paths).map(Some),
            Storage::Secret { copy, .. } => {
                let files = LockedDir::open(copy).and_then(|folder| folder.read()).ok();
                Ok(files.filter(|files| Authority::open(files).is_ok()))
            }
        }
    }

    /// Reads the files. If a CA is absent, stores the one `in_use`, which other hosts trust, or else a new one.
    pub(crate) async fn load(&mut self, in_use: Option<&Files>) -> Result<Files, String> {
        if let Some(files) = self.read().await? {
            return Ok(files);
        }
        match &self.0 {
            Storage::Folder(path) => read_or_create(path, in_use),
            Storage::Given(paths) => read_given(paths),
            Storage::Secret { secret, .. } => {
                secret.create(or_new(in_use)?).await.map_err(|error| format!("{error}; --ca-dir needs no write"))
            }
        }
    }

    pub(crate) fn open(&self, files: &Files, now: SystemTime) -> Result<Material, String> {
        let Storage::Given([.., roots]) = &self.0 else {
            return Ok(Material::Authority(Arc::new(self.open_authority(files)?)));
        };
        let pair = Identity::from_pem(&files[MANAGED[0]], &files[MANAGED[1]])
            .map_err(|problem| format!("{self}: {problem}"))?;
        pair.validity.ensure_current(self, now)?;
        let roots = Root::parse_all(&roots.display().to_string(), &files[CURRENT[0]])?;
        Ok(Material::Given { pair, roots })
    }

    /// Stores `new`, unless someone else has changed `old` first.
    pub(crate) async fn replace(&self, old: &Files, new: Files) -> Result<(), String> {
        match &self.0 {
            Storage::Secret { secret, .. } => secret.replace(old, new).await.map_err(|error| error.to_string()),
            Storage::Given(_) => Ok(()),
            Storage::Folder(path) => LockedDir::open(path)
                .and_then(|folder| if folder.read()? == *old { folder.write(&new) } else { Ok(()) })
                .map_err(|error| cannot_keep(path, &error)),
        }
    }

    /// Whether every host reads this same source, so that one of them can start a rotation for all.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Storage::Secret { .. })
    }

    /// Notes that `files` are good and in use.
    pub(crate) fn remember(&self, files: &Files) -> Result<(), String> {
        let Storage::Secret { copy, .. } = &self.0 else { return Ok(()) };
        LockedDir::open(copy)
            .and_then(
                |folder| if folder.read().is_ok_and(|kept| kept == *files) { Ok(()) } else { folder.write(files) },
            )
            .map_err(|error| format!("cannot keep a copy of the CA in {}: {error} (see --state-dir)", copy.display()))
    }

    /// Completes early when the source is known to have changed. Files are only polled.
    pub(crate) async fn changed(&mut self) {
        match &mut self.0 {
            Storage::Secret { secret, .. } => secret.changed().await,
            Storage::Folder(_) | Storage::Given(_) => std::future::pending().await,
        }
    }

    async fn read(&mut self) -> Result<Option<Files>, String> {
        match &mut self.0 {
            Storage::Secret { secret, .. } => secret.read().await.map_err(|error| error.to_string()),
            Storage::Given(paths) => read_given(paths).map(Some),
            Storage::Folder(path) if !path.exists() => Ok(None),
            Storage::Folder(path) => {
                // On another thread, because a process that is stopped may hold the lock.
                let folder = path.clone();
                let read = tokio::task::spawn_blocking(move || LockedDir::open(&folder)?.read()).await;
                let files =
                    read.unwrap_or_else(|error| Err(error.into())).map_err(|error| cannot_keep(path, &error))?;
                Ok(Some(files).filter(|files| !files.is_empty()))
            }
        }
    }

    fn open_authority(&self, files: &Files) -> Result<Authority, String> {
        let unusable =
            |problem| format!("{self} is unusable: {problem}; restore it from a backup, or remove it to start afresh");
        Authority::open(files).map_err(unusable)
    }
}

impl fmt::Display for CertStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Storage::Folder(path) => write!(f, "the CA in {}", path.display()),
            Storage::Secret { secret, .. } => write!(f, "the CA in the Secret {}/{}", secret.namespace, secret.name),
            Storage::Given([certificate, ..]) => write!(f, "the certificate {}", certificate.display()),
        }
    }
}

impl CaKind {
    pub fn secret_name(self) -> &'static str {
        match self {
            Self::Cluster => "hookway-ca",
            Self::Egress => "hookway-egress-ca",
        }
    }

    fn within(self, folder: &Path) -> PathBuf {
        if self == Self::Egress { folder.join("egress") } else { folder.into() }
    }
}

fn read_given(paths: &[PathBuf; 3]) -> Result<Files, String> {
    let read = |(name, path): (&str, &PathBuf)| match std::fs::read(path) {
        Ok(content) => Ok((name.into(), content)),
        Err(error) => Err(FileError::io(path, &error).to_string()),
    };
    [MANAGED[0], MANAGED[1], CURRENT[0]].into_iter().zip(paths).map(read).collect()
}

fn read_or_create(path: &Path, in_use: Option<&Files>) -> Result<Files, String> {
    let failed = |error| cannot_keep(path, &error);
    let folder = LockedDir::open(path).map_err(failed)?;
    let mut files = folder.read().map_err(failed)?;
    if files.is_empty() {
        files = or_new(in_use)?;
        folder.write(&files).map_err(failed)?;
        info!("wrote a CA to {}", path.display());
    }
    Ok(files)
}

fn or_new(in_use: Option<&Files>) -> Result<Files, String> {
    in_use.cloned().map_or_else(|| Authority::generate(CURRENT, SystemTime::now()), Ok)
}

fn cannot_keep(path: &Path, error: &std::io::Error) -> String {
    format!("cannot keep the CA in {} (see --ca-dir)", FileError::io(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_start_together_share_one_ca() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/ca");
        let made: Vec<Files> = std::thread::scope(|scope| {
            let racers: Vec<_> = (0..8).map(|_| scope.spawn(|| read_or_create(&path, None).unwrap())).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        assert!(made.iter().all(|files| *files == made[0]));
    }

    #[test]
    fn half_a_ca_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ca.crt"), "precious").unwrap();
        assert_eq!(read_or_create(folder.path(), None).unwrap(), [("ca.crt".into(), b"precious".to_vec())].into());
    }
}
