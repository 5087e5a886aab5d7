//! The container image that the lab's pods run. It is built here, because the lab can reach no registry.

use std::path::Path;
use std::process::Command;

use crate::hookway::Hookway;
use crate::lab::LAB_DIR;
use crate::process::output;

pub(super) const NAME: &str = "lab.test/tools:1";
pub(super) const ARCHIVE: &str = "/run/lab/image.tar";

/// Packs busybox and the libraries that our programs link to. The programs themselves are mounted, not copied.
pub(super) fn build_once() {
    if Path::new(ARCHIVE).exists() {
        return;
    }
    let programs = Hookway::binary().with_file_name("");
    assert!(programs.join("examples/webhook").exists(), "examples/webhook is not built; run `cargo test --workspace`");
    let script = format!(
        r#"cd {LAB_DIR}; mkdir -p bin image/root/bin image/root/tmp
        cd image; busybox=$(command -v busybox)
        cp "$busybox" root/bin/busybox
        for applet in $("$busybox" --list); do [ "$applet" = busybox ] || ln -s busybox "root/bin/$applet"; done
        for library in $(ldd "$busybox" "$1/hookway" "$1/examples/webhook" 2>&1 | grep -oE '/[^ ]*\.so[^ ]*'); do
            install -D "$library" "root$library"
        done
        tar -C root -cf layer.tar .
        printf '{{"os":"linux","architecture":"{}","config":{{"Cmd":["sleep","86400"],"Env":["PATH=/bin"]}},
            "rootfs":{{"type":"layers","diff_ids":["sha256:%s"]}}}}' \
            "$(sha256sum < layer.tar | cut -c1-64)" > config.json
        echo '[{{"Config":"config.json","RepoTags":["{NAME}"],"Layers":["layer.tar"]}}]' > manifest.json
        tar -cf {ARCHIVE} manifest.json config.json layer.tar"#,
        crate::programs::ARCH,
    );
    output(Command::new("sh").args(["-ec", &script, "sh"]).arg(programs)).unwrap();
}
