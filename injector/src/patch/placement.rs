//! Deciding where in a pod each container of a sidecar goes.
//!
//! A native sidecar is an init container with `restartPolicy: Always`. Kubernetes starts it before the ordinary
//! containers, and does not wait for it when a Job finishes.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::definition::{Position, Sidecar};

/// A container to add, and where to add it.
pub(super) struct PlacedContainer<'a> {
    /// The container, with its `restartPolicy` adjusted to the list that it goes into.
    pub(super) container: Cow<'a, Value>,
    pub(super) list: ContainerList,
    pub(super) position: Position,
}

/// One of the two lists of containers in a pod's `spec`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ContainerList {
    Init,
    Main,
}

impl ContainerList {
    /// The JSON pointer to this list in a pod.
    pub(super) fn pointer(self) -> &'static str {
        match self {
            Self::Init => "/spec/initContainers",
            Self::Main => "/spec/containers",
        }
    }
}

/// Places each container of `sidecar`. `native_override` is the pod's own choice of whether its sidecars are native.
pub(super) fn place_containers(sidecar: &Sidecar, native_override: Option<bool>) -> Vec<PlacedContainer<'_>> {
    let mut placed = Vec::with_capacity(sidecar.init_containers.len() + sidecar.containers.len());
    let mut place = |container, list| placed.push(PlacedContainer { container, list, position: Position::Last });
    let mut has_native = false;

    for container in &sidecar.init_containers {
        if container["restartPolicy"] != "Always" {
            place(Cow::Borrowed(container), ContainerList::Init);
        } else if native_override == Some(false) {
            let mut ordinary = container.clone();
            if let Some(fields) = ordinary.as_object_mut() {
                fields.shift_remove("restartPolicy");
            }
            place(Cow::Owned(ordinary), ContainerList::Main);
        } else {
            has_native = true;
            place(Cow::Borrowed(container), ContainerList::Init);
        }
    }
    for container in &sidecar.containers {
        if native_override.or(sidecar.native) == Some(true) {
            has_native = true;
            let mut native = container.clone();
            native["restartPolicy"] = json!("Always");
            place(Cow::Owned(native), ContainerList::Init);
        } else {
            place(Cow::Borrowed(container), ContainerList::Main);
        }
    }

    for PlacedContainer { list, position, .. } in &mut placed {
        let is_first_by_default = match list {
            // A native sidecar starts before the pod's own init containers, because they may need it.
            ContainerList::Init => has_native,
            ContainerList::Main => sidecar.prepend_containers,
        };
        *position = sidecar.position.unwrap_or(if is_first_by_default { Position::First } else { Position::Last });
    }
    placed
}
