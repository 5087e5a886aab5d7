//! The variables and the limits that all the templates of one pod share.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use minijinja::value::Serde;
use serde_json::Value;

use super::engine::Variables;
use crate::decision::NamespaceDetails;
use crate::pod::{items, service_account};

/// The pod for which templates are rendered, and how much output and time they have used so far.
pub(crate) struct TemplateContext<'a> {
    pod: &'a Value,
    namespace: NamespaceDetails<'a>,
    values: &'a minijinja::Value,
    /// The state that rendering needs. It is built on first use, because most definitions are not templates.
    rendering: OnceCell<Rendering>,
    charged_bytes: Cell<usize>,
}

impl<'a> TemplateContext<'a> {
    /// `values` is the content of `--sidecar-values`.
    pub(crate) fn new(pod: &'a Value, namespace: NamespaceDetails<'a>, values: &'a minijinja::Value) -> Self {
        Self { pod, namespace, values, rendering: OnceCell::new(), charged_bytes: Cell::new(0) }
    }

    /// The variables that every expression can use.
    pub(super) fn variables(&self) -> &Variables {
        &self.rendering().variables
    }

    /// Counts `bytes` of output, and fails once the pod's templates have used too much output or time.
    ///
    /// MiniJinja's fuel limits each expression by itself. This limits all of them together.
    pub(super) fn charge(&self, bytes: usize) -> Result<(), String> {
        self.charged_bytes.set(self.charged_bytes.get() + bytes);
        if self.charged_bytes.get() > MAX_OUTPUT_BYTES || self.rendering().started.elapsed() > RENDER_TIMEOUT {
            let max_kib = MAX_OUTPUT_BYTES >> 10;
            return Err(format!("the template needs over {max_kib} KiB or {RENDER_TIMEOUT:?}; make it repeat less"));
        }
        Ok(())
    }

    fn rendering(&self) -> &Rendering {
        self.rendering.get_or_init(|| Rendering { variables: self.build_variables(), started: Instant::now() })
    }

    fn build_variables(&self) -> Variables {
        let metadata = &self.pod["metadata"];
        let spec = &self.pod["spec"];
        let map_or_empty = |value: &Value| Serde(value.as_object().cloned().unwrap_or_default()).into();
        let ports: Vec<_> =
            items(&spec["containers"]).iter().flat_map(|container| items(&container["ports"])).collect();
        let variables = [
            ("pod", Serde(self.pod).into()),
            ("annotations", map_or_empty(&metadata["annotations"])),
            ("labels", map_or_empty(&metadata["labels"])),
            ("ports", Serde(ports).into()),
            ("namespace", self.namespace.name.into()),
            ("namespaceLabels", Serde(self.namespace.labels()).into()),
            ("namespaceAnnotations", map_or_empty(&self.namespace.metadata["annotations"])),
            ("serviceAccountName", service_account(spec).into()),
            ("values", self.values.clone()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }
}

/// The state that exists once the pod's first template has begun to render.
struct Rendering {
    variables: Variables,
    started: Instant,
}

const MAX_OUTPUT_BYTES: usize = 1 << 20;
const RENDER_TIMEOUT: Duration = Duration::from_secs(1);
