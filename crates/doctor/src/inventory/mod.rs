//! What the doctor reads from the cluster.
//!
//! `model` holds the result, `objects` declares the fields that are decoded, and `read` makes the requests. `pods` is
//! separate because listing every pod is slow, so it runs while the webhooks are being probed.

pub(crate) mod objects;
pub(crate) mod pods;

mod model;
mod read;

pub(crate) use self::model::{Inventory, Workload};
pub(crate) use self::read::read_inventory;
