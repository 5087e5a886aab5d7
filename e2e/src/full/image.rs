//! Container images for the lab's pods. They are built here, because the lab can reach no registry.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::hookway::Hookway;
use crate::lab::LAB_DIR;
use crate::process::output;
use crate::programs::ARCH;

pub(crate) const NAME: &str = "lab.test/tools:1";
pub(crate) const ARCHIVE: &str = "/run/lab/image.tar";

/// Packs busybox and the libraries that our programs link to. The programs themselves are mounted, not copied.
pub(crate) fn build_once() {
    if Path::new(ARCHIVE).exists() {
        return;
    }
    let programs = Hookway::binary().with_file_name("");
    assert!(programs.join("examples/webhook").exists(), "examples/webhook is not built; run `cargo test --workspace`");
    std::fs::create_dir_all(format!("{LAB_DIR}/bin")).unwrap();
    std::os::unix::fs::symlink(programs, format!("{LAB_DIR}/programs")).unwrap();
    let fill = format!(
        r#"mkdir bin tmp; cp "$(command -v busybox)" bin/busybox
        for applet in $(busybox --list); do [ "$applet" = busybox ] || ln -s busybox "bin/$applet"; done
        add_libraries bin/busybox {LAB_DIR}/programs/hookway {LAB_DIR}/programs/examples/webhook"#
    );
    pack(NAME, &fill, json!({"Cmd": ["sleep", "86400"]}), ARCHIVE);
}

/// Writes the image `name` to `archive`, in a form that `ctr images import` reads. `config` has its command.
///
/// The script `fill` runs in the image's empty root. It can call `add_programs NAME...`, which copies programs from the
/// PATH with their libraries, and `add_libraries FILE...`, which copies only the libraries.
pub(crate) fn pack(name: &str, fill: &str, mut config: Value, archive: &str) {
    config["Env"] = json!(["PATH=/usr/local/bin:/bin"]);
    let script = format!(
        r#"add_libraries() {{
            for library in $(ldd "$@" 2>/dev/null | grep -oE '\s/[^ ]*\.so[^ ]*' | sort -u); do
                install -D "$library" ".$library"
            done
        }}
        add_programs() {{
            # Some Go programs have no libraries and still need the loader, which ldd then does not list.
            add_libraries /bin/sh
            for program; do
                install -D "$(command -v $program)" usr/local/bin/$program; add_libraries usr/local/bin/$program
            done
        }}
        mkdir root; (cd root; {fill})
        tar -C root -cf layer.tar .
        printf '{{"os":"linux","architecture":"{ARCH}","config":{config},
            "rootfs":{{"type":"layers","diff_ids":["sha256:%s"]}}}}' \
            "$(openssl sha256 -r layer.tar | cut -c1-64)" > config.json
        echo '[{{"Config":"config.json","RepoTags":["{name}"],"Layers":["layer.tar"]}}]' > manifest.json
        tar -cf {archive} manifest.json config.json layer.tar"#
    );
    let work = tempfile::tempdir_in(LAB_DIR).unwrap();
    output(Command::new("sh").args(["-ec", &script]).current_dir(&work)).unwrap();
}
