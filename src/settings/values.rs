//! The kinds of value that flags take. Each error says what was expected.

use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;

/// Where a listener is, unless it is off.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Listen<T> {
    Off,
    At(T),
}

impl<T: FromStr> FromStr for Listen<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        // YAML reads an unquoted `off` as false.
        if matches!(text, "off" | "false") { Ok(Self::Off) } else { text.parse().map(Self::At) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address(pub(crate) SocketAddr);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.split_once(':') {
            Some(("", port)) => port.parse().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()).ok(),
            Some(("localhost", port)) => port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()).ok(),
            _ => text.parse().ok(),
        };
        address.map(Self).ok_or("expected IP:PORT (such as 127.0.0.1:53 or [::1]:53), or off")
    }
}

/// A user id, or `None` for any.
#[derive(Clone, Debug)]
pub(super) struct CaptureUid(pub(super) Option<u32>);

impl FromStr for CaptureUid {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "any" {
            return Ok(Self(None));
        }
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        let uid = text.parse().ok().filter(|uid| *uid != u32::MAX).or_else(by_name);
        uid.map(|uid| Self(Some(uid))).ok_or("expected a user of this host, a user id, or any")
    }
}

pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse::<SignedDuration>().ok().and_then(|signed| Duration::try_from(signed).ok());
    parsed
        .filter(|time| *time <= Duration::from_hours(24 * 365))
        .ok_or("expected a time with its unit, such as 30s or 5m")
}

/// A duration that something repeats by, so never zero.
pub(super) fn period(text: &str) -> Result<Duration, &'static str> {
    duration(text).and_then(|time| if time.as_secs() > 0 { Ok(time) } else { Err("expected at least 1s") })
}

pub(super) fn namespace(text: &str) -> Result<String, &'static str> {
    hookway_cluster::is_label(text)
        .then(|| text.into())
        .ok_or("expected up to 63 lower-case letters, digits and hyphens")
}
