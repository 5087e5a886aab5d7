//! Certificates that the openssl command makes, in forms that operators have and that rcgen cannot write.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::lab::{self, LAB_DIR};
use crate::pki::Identity;
use crate::process::output;
use crate::programs::faketime_library;

/// What to ask of openssl for one certificate.
#[derive(Clone, Copy)]
pub struct CertificateSpec<'a> {
    /// The subject, such as `/O=a+OU=b/CN=c`.
    pub subject: &'a str,
    /// Lines of openssl's configuration for the extensions. With none, the certificate is of X.509 version 1.
    pub extensions: &'a str,
    /// The flags that make or name the key.
    pub key: &'a str,
    /// Further flags for `openssl req`, such as the digest.
    pub flags: &'a str,
    /// The string types that the subject may use.
    pub string_mask: &'a str,
    /// When the certificate's 400 days begin, as an offset from now such as `-2y`.
    pub issued: &'a str,
}

impl<'a> CertificateSpec<'a> {
    /// A certificate with a P-256 key that is valid now.
    pub const fn new(subject: &'a str, extensions: &'a str) -> Self {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
        Self { subject, extensions, key, flags: "", string_mask: "utf8only", issued: "-1d" }
    }

    pub fn self_signed(&self) -> Identity {
        self.make(&[])
    }

    pub fn signed_by(&self, ca: &Identity) -> Identity {
        self.make(&["-CA", &ca.certificate_file, "-CAkey", &ca.key_file])
    }

    fn make(&self, issuer_flags: &[&str]) -> Identity {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let Self { subject, extensions, key, flags, string_mask, issued } = self;
        let stem = format!("pki/openssl-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let config = format!("[req]\ndistinguished_name=name\nstring_mask={string_mask}\n[name]\n[own]\n{extensions}");
        let made =
            Identity { certificate_file: format!("{LAB_DIR}/{stem}.crt"), key_file: format!("{LAB_DIR}/{stem}.key") };
        let mut openssl = Command::new("openssl");
        openssl.env("LD_PRELOAD", faketime_library()).env("FAKETIME", issued);
        openssl.args(["req", "-x509", "-noenc", "-utf8", "-days", "400", "-subj", subject]).args(issuer_flags);
        openssl.args(["-config", &lab::write(&format!("{stem}.cnf"), config)]);
        openssl.args(["-out", &made.certificate_file, "-keyout", &made.key_file]);
        openssl.args(key.split_whitespace()).args(flags.split_whitespace());
        if !extensions.is_empty() {
            openssl.args(["-extensions", "own"]);
        } else if has_flag_for_version_1() {
            openssl.arg("-x509v1");
        }
        output(&mut openssl).unwrap();
        let text = output(Command::new("openssl").args(["x509", "-text", "-in", &made.certificate_file])).unwrap();
        assert_eq!(text.contains("Version: 1 "), extensions.is_empty(), "{text}");
        made
    }
}

impl Identity {
    /// The content of the certificate file.
    pub fn pem(&self) -> String {
        fs::read_to_string(&self.certificate_file).unwrap()
    }

    /// Appends the certificates of `other` to the certificate file, to make a chain or a bundle.
    pub fn followed_by(self, other: &Self) -> Self {
        fs::write(&self.certificate_file, self.pem() + &other.pem()).unwrap();
        self
    }
}

/// OpenSSL 3.2 and later write version 1 only on request, and earlier releases whenever there is no extension.
fn has_flag_for_version_1() -> bool {
    output(Command::new("sh").args(["-c", "openssl req -help 2>&1"])).unwrap().contains("-x509v1")
}
