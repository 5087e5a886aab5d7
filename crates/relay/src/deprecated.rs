//! Old names of released exports, kept so that code which uses them still compiles.

#[deprecated(note = "renamed to `RelayReplica`")]
pub type Relay = crate::RelayReplica;
