//! A small HTTP server and client, each for one connection that is already open.

mod client;
mod server;

pub use self::client::{exchange, get_json};
pub(crate) use self::server::serve_generic;
pub use self::server::{Request, Response, STREAM_WINDOW, json, respond, serve, text};
