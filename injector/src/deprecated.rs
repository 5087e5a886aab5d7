//! Old names of released exports, kept so that code which uses them still compiles.

use hookway_base::{Health, Shutdown};
use hookway_cluster::well_known;

use crate::{InjectorService, PodNamespace, Registration};

#[deprecated(note = "renamed to `PodNamespace`")]
pub type Place<'a> = PodNamespace<'a>;

#[deprecated(note = "renamed to `hookway_cluster::well_known::DEFINITIONS_ANNOTATION`")]
pub const DEFINITIONS_FACT: &str = well_known::DEFINITIONS_ANNOTATION;

#[deprecated(note = "renamed to `hookway_cluster::well_known::INJECTOR_ROLE`")]
pub const INJECTOR_ROLE: &str = well_known::INJECTOR_ROLE;

impl Registration {
    #[deprecated(note = "renamed to `start_with_service`")]
    pub fn start_behind(self, service: Option<InjectorService>, health: &Health, shutdown: &Shutdown) {
        self.start_with_service(service, health, shutdown);
    }
}
