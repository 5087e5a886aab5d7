//! The old names of exports that have been renamed since the first release.

/// The old name of [`DenyList`](crate::DenyList).
#[deprecated(note = "renamed to `DenyList`")]
pub type Guard = crate::DenyList;

/// The old name of [`TunnelBudget`](crate::TunnelBudget).
#[deprecated(note = "renamed to `TunnelBudget`")]
pub type Budget = crate::TunnelBudget;

/// The old name of [`ADDRESS_ANNOTATION`](crate::ADDRESS_ANNOTATION).
#[deprecated(note = "renamed to `ADDRESS_ANNOTATION`")]
pub const ADDRESS_FACT: &str = crate::ADDRESS_ANNOTATION;
