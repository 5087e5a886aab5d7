//! Reading and writing `e2e/fixtures/RELEASE`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use hookway_e2e::{Kubectl, objects, output, repository_file};
use serde_json::Value;

/// What one release wrote.
pub(super) struct Fixtures(PathBuf);

impl Fixtures {
    pub(super) fn of(release: &str) -> Self {
        Self(repository_file(&format!("e2e/fixtures/{release}")).into())
    }

    /// The fixtures of every release.
    pub(super) fn all() -> Vec<Self> {
        let entries = fs::read_dir(repository_file("e2e/fixtures")).unwrap().map(|entry| entry.unwrap().path());
        let all: Vec<_> = entries.filter(|path| path.is_dir()).map(Self).collect();
        assert!(!all.is_empty(), "e2e/fixtures holds no release");
        all
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    pub(super) fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{}: {error}", self.path(name)))
    }

    pub(super) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    pub(super) fn save(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(super) fn save_json(&self, name: &str, value: &Value) {
        self.save(name, format!("{value:#}\n"));
    }

    /// Saves the files under `dir`. What Git does not keep goes to `NAME.listing`: modes, links and empty directories.
    pub(super) fn save_dir(&self, name: &str, dir: &str) {
        if self.0.join(name).exists() {
            fs::remove_dir_all(self.0.join(name)).unwrap();
        }
        let listing = listing(dir);
        for entry in listing.lines().map(Entry::parse).filter(|entry| entry.kind == "f") {
            self.save(&format!("{name}/{}", entry.path), fs::read(Path::new(dir).join(entry.path)).unwrap());
        }
        self.save(&format!("{name}.listing"), listing);
    }

    /// Makes `dir` again as [`Self::save_dir`] found it.
    pub(super) fn restore_dir(&self, name: &str, dir: &str) {
        fs::create_dir_all(dir).unwrap();
        for entry in self.text(&format!("{name}.listing")).lines().map(Entry::parse) {
            let path = Path::new(dir).join(entry.path);
            match entry.kind {
                "d" => fs::create_dir_all(&path).unwrap(),
                "f" => fs::write(&path, self.text(&format!("{name}/{}", entry.path))).unwrap(),
                _ => {
                    symlink(entry.link_target, &path).unwrap();
                    continue;
                }
            }
            fs::set_permissions(&path, Permissions::from_mode(entry.mode)).unwrap();
        }
    }
}

/// A line of a [`listing`].
struct Entry<'a> {
    path: &'a str,
    /// `d`, `f` or `l`, as `find -type` has them.
    kind: &'a str,
    mode: u32,
    link_target: &'a str,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a str) -> Self {
        let words: Vec<_> = line.split(' ').collect();
        Self {
            path: words[0],
            kind: words[1],
            mode: u32::from_str_radix(words[2], 8).unwrap(),
            link_target: words.get(3).unwrap_or(&""),
        }
    }
}

/// A line for everything under `dir`, with each directory before what it holds.
pub(super) fn listing(dir: &str) -> String {
    let found = output(Command::new("find").args([".", "-printf", "%p %y %m %l\\n"]).current_dir(dir)).unwrap();
    let mut lines: Vec<_> = found.lines().map(|line| format!("{}\n", line.trim_end())).collect();
    lines.sort();
    lines.concat()
}

/// The objects that `kubectl get` finds, as a list that another cluster can [`create`].
pub(super) fn export(kubectl: &Kubectl, what: &str) -> Value {
    let found = kubectl.get(what).unwrap();
    let mut objects = found["items"].as_array().cloned().unwrap_or_else(|| vec![found]);
    for object in &mut objects {
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata
            .retain(|key, _| !["creationTimestamp", "generation", "resourceVersion", "uid"].contains(&key.as_str()));
        object.as_object_mut().unwrap().retain(|key, _| key != "status");
    }
    objects.into()
}

pub(super) fn create(kubectl: &Kubectl, exported: &Value) {
    let manifest: String = exported.as_array().unwrap().iter().map(objects::document).collect();
    kubectl.run_on("create", &manifest).unwrap();
}
