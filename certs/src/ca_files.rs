//! The stored form of a CA. The names are the same for the keys of a Secret and for the files of a directory.

use std::collections::BTreeMap;

/// The content of each of a CA's files, by name.
pub(crate) type CaFiles = BTreeMap<String, Vec<u8>>;

/// The names of a certificate's file and of its key's file.
#[derive(Clone, Copy)]
pub(crate) struct KeyPairNames {
    pub(crate) certificate: &'static str,
    pub(crate) key: &'static str,
}

impl KeyPairNames {
    pub(crate) fn both(self) -> [&'static str; 2] {
        [self.certificate, self.key]
    }
}

/// The CA that signs.
pub(crate) const CURRENT: KeyPairNames = KeyPairNames { certificate: "ca.crt", key: "ca.key" };
/// During a rotation, the CA that will sign next.
pub(crate) const NEXT: KeyPairNames = KeyPairNames { certificate: "next.crt", key: "next.key" };
/// The names in a Secret of type `kubernetes.io/tls`, which is how cert-manager stores a CA.
pub(crate) const TLS_SECRET: KeyPairNames = KeyPairNames { certificate: "tls.crt", key: "tls.key" };
/// During a rotation, the certificate of the CA that signed before. Its key is no longer needed.
pub(crate) const PREVIOUS: &str = "previous.crt";
/// The fingerprints of the roots that rotations have retired, separated by whitespace.
pub(crate) const RETIRED: &str = "retired";
/// The version of this format. The file is optional.
pub(crate) const VERSION: &str = "version";
/// The only content of [`VERSION`] that this release can read.
pub(crate) const FORMAT_VERSION: &str = "1";

/// The files that Hookway creates and removes. It never removes those of [`TLS_SECRET`].
pub(crate) const OWN_FILES: [&str; 7] =
    [CURRENT.certificate, CURRENT.key, NEXT.certificate, NEXT.key, PREVIOUS, RETIRED, VERSION];
