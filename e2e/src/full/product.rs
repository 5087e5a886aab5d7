//! Hookway's own image, as `make image` builds it.

use std::process::Command;
use std::sync::OnceLock;

use crate::lab::{Lab, repository_file};
use crate::process::output;
use crate::sandbox::{INSIDE, full_test};

/// Runs a [`full_test`] that needs [`product_image`]. The image is built first, outside the lab, once for all such
/// tests.
pub fn image_test(body: impl FnOnce(&Lab)) {
    static BUILT: OnceLock<Result<String, String>> = OnceLock::new();
    let build = || {
        let mut make = Command::new("make");
        make.args(["image", "PROFILE=dev", &format!("DIST={DIST}")]).current_dir(repository_file(""));
        // Build scripts watch the variables that Cargo gives a test, and would run again. An outer make has no say.
        let inherited = ["CARGO_PKG_", "CARGO_MANIFEST_", "MAKEFLAGS"];
        for (name, _) in std::env::vars_os() {
            if inherited.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                make.env_remove(name);
            }
        }
        output(&mut make)
    };
    if std::env::var_os(INSIDE).is_none()
        && let Err(error) = BUILT.get_or_init(build)
    {
        panic!("make image: {error}");
    }
    full_test(body);
}

/// The path of the image's archive.
pub fn product_image() -> String {
    repository_file(&format!("{DIST}/hookway-image.tar"))
}

const DIST: &str = "target/lab-dist";
