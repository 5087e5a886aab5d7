//! HTTP on one connection, with bounded waits and a graceful end.

mod client;
mod server;

pub use self::client::{exchange, get_json};
pub use self::server::{Request, Response, STREAM_WINDOW, json, respond, serve, text};
