//! The promises of docs/reference/compatibility.md: what is released keeps working, and what a release stored
//! opens whole.

mod compare;
mod fixtures;
mod long;
mod names;
mod record;
mod setups;
mod stored;
mod surface;
mod version;
