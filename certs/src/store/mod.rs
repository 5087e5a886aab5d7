//! Where a CA is stored, and creating one when there is none.

mod dir;
mod provided;
mod secret;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use hookway_base::files::FileError;
use kube::Client;
use tracing::info;

use self::dir::LockedDir;
use self::provided::ProvidedFiles;
use self::secret::CaSecret;
use crate::authority::Authority;
use crate::ca_files::{CURRENT, CaFiles};
use crate::identity::Identity;
use crate::rotation::{self, Phase};
use crate::trust::{Root, TrustBundle};

/// Where this process's certificates come from: a CA in a directory or a Secret, or a leaf that the operator provides.
///
/// It is displayed as a phrase that can start a message, such as "the CA in the Secret hookway-system/hookway-ca".
pub struct CertStore(Storage);

/// Which of Hookway's two CAs is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum CaKind {
    /// The CA of the tunnel, the injector and DNS over TLS.
    Cluster,
    /// The CA of the egress listener. It is separate and never rotated, because the API server reads its egress
    /// certificates only at start.
    Egress,
}

/// The parsed content of a [`CertStore`].
pub(crate) enum KeyMaterial {
    /// A CA, from which this process issues its own leaves.
    Authority(Arc<Authority>),
    /// One leaf for all listeners, and the roots to trust, of which there is at least one.
    Provided { identity: Identity, roots: Vec<Root> },
}

enum Storage {
    Dir(PathBuf),
    Secret { secret: Box<CaSecret>, disk_copy: PathBuf },
    Provided(ProvidedFiles),
}

impl CertStore {
    /// A CA in the directory `path`. The egress CA is in its subdirectory `egress`.
    pub fn dir(path: &Path, kind: CaKind) -> Self {
        Self(Storage::Dir(kind.dir_under(path)))
    }

    /// A CA in a Secret in `namespace`, which this starts to watch.
    ///
    /// A copy is kept under `state_dir`, so that the process can start while the API server is down.
    pub fn secret(client: &Client, namespace: &str, state_dir: &Path, kind: CaKind) -> Self {
        let secret = Box::new(CaSecret::watch(client, namespace, kind.secret_name()));
        Self(Storage::Secret { secret, disk_copy: kind.dir_under(&state_dir.join("ca-copy")) })
    }

    /// A leaf, its key and the roots to trust, in PEM files that something other than Hookway renews.
    pub fn provided(certificate: &Path, key: &Path, roots: &Path) -> Self {
        Self(Storage::Provided(ProvidedFiles { certificate: certificate.into(), key: key.into(), roots: roots.into() }))
    }

    /// Loads the CA, or returns `None` if the store is empty. It never creates one.
    pub async fn read_authority(&mut self) -> Result<Option<Authority>, String> {
        let Some(files) = self.read().await? else { return Ok(None) };
        self.open_authority(&files).map(Some)
    }

    /// Loads the CA, after creating one if the store is empty.
    pub async fn read_or_create_authority(&mut self) -> Result<Authority, String> {
        let files = self.read_or_create(None).await?;
        self.open_authority(&files)
    }

    /// Copies the CA of `other` into this store, unless this store already has one. If `other` is empty, a CA is
    /// created there first.
    pub async fn import_if_absent(&mut self, other: &mut Self) -> Result<(), String> {
        let files = other.read_or_create(None).await?;
        self.read_or_create(Some(&files)).await?;
        Ok(())
    }

    /// Begins a rotation by storing a successor to the CA, unless one is in progress. The running hosts do the rest.
    pub async fn begin_rotation(&mut self) -> Result<(), String> {
        let files = self.read().await?.ok_or_else(|| format!("{self} does not exist; start Hookway first"))?;
        let authority = self.open_authority(&files)?;
        if Phase::of(&authority) != Phase::Steady {
            return Ok(());
        }
        if !authority.is_own {
            return Err(format!("{self} is your own; to rotate it, add its successor there as next.crt and next.key"));
        }
        self.compare_and_replace(&files, rotation::step(&files, &authority, SystemTime::now())?).await
    }

    /// Whether every host reads this same store, so that one of them can begin a rotation for all.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Storage::Secret { .. })
    }

    /// Reads what is available without the API server, and creates the CA if it belongs in a directory that is empty.
    ///
    /// This runs at start-up, so that a fault on disk stops the process. The copy of a Secret is the exception: if it
    /// is missing or damaged, the result is `None`.
    pub(crate) fn load_from_disk(&self) -> Result<Option<CaFiles>, String> {
        match &self.0 {
            Storage::Dir(path) => read_or_create_in_dir(path, None).map(Some),
            Storage::Provided(provided) => provided.read().map(Some),
            Storage::Secret { disk_copy, .. } => {
                let files = LockedDir::open(disk_copy).and_then(|dir| dir.read()).ok();
                Ok(files.filter(|files| Authority::open(files).is_ok()))
            }
        }
    }

    /// Reads the files. If the store is empty, it first stores `in_use`, or a new CA if that is `None`.
    ///
    /// Passing the CA that is in use restores a store that was deleted, so that other hosts can go on trusting it.
    pub(crate) async fn read_or_create(&mut self, in_use: Option<&CaFiles>) -> Result<CaFiles, String> {
        if let Some(files) = self.read().await? {
            return Ok(files);
        }
        match &self.0 {
            Storage::Dir(path) => read_or_create_in_dir(path, in_use),
            Storage::Provided(provided) => provided.read(),
            Storage::Secret { secret, .. } => {
                let files = in_use_or_new(in_use)?;
                secret
                    .create(files)
                    .await
                    .map_err(|error| format!("{error}; or use --ca-dir, which needs no write to the cluster"))
            }
        }
    }

    /// Parses files that were read from this store.
    pub(crate) fn parse(&self, files: &CaFiles, now: SystemTime) -> Result<KeyMaterial, String> {
        let Storage::Provided(provided) = &self.0 else {
            return Ok(KeyMaterial::Authority(Arc::new(self.open_authority(files)?)));
        };
        let identity = provided.parse_identity(files).map_err(|problem| format!("{self}: {problem}"))?;
        identity.validity.ensure_current(self, now)?;
        Ok(KeyMaterial::Provided { identity, roots: provided.parse_roots(files)? })
    }

    /// Stores `new` if the store still contains `old`. If another host has changed it first, this does nothing.
    pub(crate) async fn compare_and_replace(&self, old: &CaFiles, new: CaFiles) -> Result<(), String> {
        match &self.0 {
            Storage::Dir(path) => {
                let failed = |error| dir_error(path, &error);
                let dir = LockedDir::open(path).map_err(failed)?;
                if dir.read().map_err(failed)? == *old {
                    dir.write(&new).map_err(failed)?;
                }
                Ok(())
            }
            Storage::Secret { secret, .. } => {
                secret.compare_and_replace(old, new).await.map_err(|error| error.to_string())
            }
            Storage::Provided(_) => Ok(()),
        }
    }

    /// Copies `files`, which must be known to be good, to the state directory. Only a Secret has such a copy.
    pub(crate) fn save_disk_copy(&self, files: &CaFiles) -> Result<(), String> {
        let Storage::Secret { disk_copy, .. } = &self.0 else { return Ok(()) };
        let failed =
            |error| format!("cannot keep a copy of the CA in {}: {error} (see --state-dir)", disk_copy.display());
        let dir = LockedDir::open(disk_copy).map_err(failed)?;
        if dir.read().is_ok_and(|saved| saved == *files) {
            return Ok(());
        }
        dir.write(files).map_err(failed)
    }

    /// Completes when a Secret has changed. For files it never completes, so the caller must also poll.
    pub(crate) async fn changed(&mut self) {
        match &mut self.0 {
            Storage::Secret { secret, .. } => secret.changed().await,
            Storage::Dir(_) | Storage::Provided(_) => std::future::pending().await,
        }
    }

    /// Reads the files, or returns `None` if the store is empty.
    async fn read(&mut self) -> Result<Option<CaFiles>, String> {
        match &mut self.0 {
            Storage::Secret { secret, .. } => secret.read().await.map_err(|error| error.to_string()),
            Storage::Provided(provided) => provided.read().map(Some),
            Storage::Dir(path) if !path.exists() => Ok(None),
            Storage::Dir(path) => {
                // Taking the lock can block for seconds, if a process that has it is suspended.
                let dir = path.clone();
                let joined = tokio::task::spawn_blocking(move || LockedDir::open(&dir)?.read()).await;
                let files =
                    joined.unwrap_or_else(|error| Err(error.into())).map_err(|error| dir_error(path, &error))?;
                Ok(if files.is_empty() { None } else { Some(files) })
            }
        }
    }

    fn open_authority(&self, files: &CaFiles) -> Result<Authority, String> {
        Authority::open(files).map_err(|problem| {
            format!("{self} is unusable: {problem}; restore it from a backup, or remove it to start afresh")
        })
    }
}

impl fmt::Display for CertStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Storage::Dir(path) => write!(f, "the CA in {}", path.display()),
            Storage::Secret { secret, .. } => write!(f, "the CA in the Secret {}/{}", secret.namespace, secret.name),
            Storage::Provided(provided) => write!(f, "the certificate {}", provided.certificate.display()),
        }
    }
}

impl CaKind {
    /// The name of the Secret in which this CA is stored.
    pub fn secret_name(self) -> &'static str {
        match self {
            Self::Cluster => "hookway-ca",
            Self::Egress => "hookway-egress-ca",
        }
    }

    fn dir_under(self, parent: &Path) -> PathBuf {
        match self {
            Self::Cluster => parent.into(),
            Self::Egress => parent.join("egress"),
        }
    }
}

impl KeyMaterial {
    /// The CA, unless the operator provides the leaf.
    pub(crate) fn authority(&self) -> Option<&Arc<Authority>> {
        match self {
            Self::Authority(authority) => Some(authority),
            Self::Provided { .. } => None,
        }
    }

    /// The root that signs, or the first of the roots that the operator provides.
    pub(crate) fn root(&self) -> &Root {
        match self {
            Self::Authority(authority) => &authority.root,
            Self::Provided { roots, .. } => &roots[0],
        }
    }

    /// Every trusted root, including any that [`Self::trust`] drops because it has the same key as another.
    pub(crate) fn roots(&self) -> Vec<Root> {
        match self {
            Self::Authority(authority) => authority.trust().roots().to_vec(),
            Self::Provided { roots, .. } => roots.clone(),
        }
    }

    pub(crate) fn trust(&self) -> TrustBundle {
        match self {
            Self::Authority(authority) => authority.trust(),
            Self::Provided { roots, .. } => TrustBundle::new(roots.clone(), Vec::new()),
        }
    }
}

/// Reads and creates under one lock, so that processes that start together end up with the same CA.
fn read_or_create_in_dir(path: &Path, in_use: Option<&CaFiles>) -> Result<CaFiles, String> {
    let failed = |error| dir_error(path, &error);
    let dir = LockedDir::open(path).map_err(failed)?;
    let mut files = dir.read().map_err(failed)?;
    if files.is_empty() {
        files = in_use_or_new(in_use)?;
        dir.write(&files).map_err(failed)?;
        info!("wrote a CA to {}", path.display());
    }
    Ok(files)
}

fn in_use_or_new(in_use: Option<&CaFiles>) -> Result<CaFiles, String> {
    match in_use {
        Some(files) => Ok(files.clone()),
        None => Authority::generate(CURRENT, SystemTime::now()),
    }
}

fn dir_error(path: &Path, error: &io::Error) -> String {
    format!("cannot keep the CA in {} (see --ca-dir)", FileError::io(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_start_together_share_one_ca() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/ca");
        let created: Vec<CaFiles> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(|| read_or_create_in_dir(&path, None).unwrap())).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(created.iter().all(|files| *files == created[0]));
    }

    #[test]
    fn half_a_ca_is_not_replaced() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("ca.crt"), "precious").unwrap();
        assert_eq!(read_or_create_in_dir(dir.path(), None).unwrap(), [("ca.crt".into(), b"precious".to_vec())].into());
    }
}
