//! Finding, reading and watching the operator's files, and writing Hookway's own atomically.

mod error;
mod listing;
mod read;
mod write;

pub use self::error::FileError;
pub use self::listing::{Listing, follow};
#[cfg(test)]
pub(crate) use self::read::decode;
pub use self::read::read_text;
pub use self::write::{create_private_dir, write_atomically, write_atomically_with};
pub use crate::deprecated::in_files::*;
