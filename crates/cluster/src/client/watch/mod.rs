//! Listing and watching a set of objects for as long as the process runs.
//!
//! [`list_and_watch`] runs a list (`pager`) and a watch (`watcher`) side by side. `merge` decides which of the two has
//! the newer version of an object, and the result goes to a [`Store`]. The reflectors of client-go and kube-rs do not
//! watch while they list, and so see no changes for that long.

mod list_watch;
mod merge;
mod object;
mod pager;
mod request;
mod spec;
mod watcher;

pub(crate) use self::list_watch::{Store, list_and_watch};
pub(crate) use self::object::RawObject;
pub use self::spec::WatchSpec;
