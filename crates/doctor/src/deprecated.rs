//! The names under which an earlier release exported items that have since been renamed.

#[deprecated(note = "renamed to `ProbeProgress`")]
pub type Progress = crate::probe::ProbeProgress;

#[deprecated(note = "renamed to `ObjectSource`")]
pub type Source = crate::source::ObjectSource;
