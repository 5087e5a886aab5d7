//! How the injector's MutatingWebhookConfiguration is known, to the injector, the installer and the doctor alike.

pub const NAME: &str = "hookway-injector";
/// As RBAC names it.
pub const RESOURCE: &str = "mutatingwebhookconfigurations.admissionregistration.k8s.io";
/// Says which kind of install made it: [`BY_HOST`] or [`BY_CHART`]. Neither takes over the other's.
pub const OWNER_ANNOTATION: &str = "hookway.dev/installed-by";
pub const BY_HOST: &str = "host";
pub const BY_CHART: &str = "chart";
