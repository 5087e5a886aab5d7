//! Counting injections by definition.

use std::collections::HashMap;
use std::sync::Mutex;

use hookway_base::lock;
use metrics::{Counter, counter};

/// The series of `hookway_injector_injections_total`.
#[derive(Default)]
pub(super) struct DefinitionCounters(Mutex<HashMap<String, Counter>>);

impl DefinitionCounters {
    /// Counts one injection of each definition in `names`.
    pub(super) fn count(&self, names: &[String]) {
        let series = |name: &str| counter!("hookway_injector_injections_total", "definition" => name.to_owned());
        let mut counters = lock(&self.0);
        for name in names {
            if let Some(counter) = counters.get(name) {
                counter.increment(1);
            } else if counters.len() < MAX_SERIES && name.len() <= MAX_NAME_BYTES {
                counters.entry(name.clone()).or_insert(series(name)).increment(1);
            } else {
                series("other").increment(1);
            }
        }
    }
}

/// Teams choose the names of their definitions, and a series stays after its definition has been deleted.
const MAX_SERIES: usize = 500;
const MAX_NAME_BYTES: usize = 128;
