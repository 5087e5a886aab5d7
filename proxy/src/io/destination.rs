use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;

/// What a client asks to reach, in one spelling: names in lower case, and IPv4 never wrapped in IPv6.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Destination {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Host {
    Ip(IpAddr),
    Name(String),
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip().to_canonical()), port: address.port() }
    }
}

impl FromStr for Destination {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (host, port) = text.rsplit_once(':').ok_or(())?;
        let port = port.parse::<NonZeroU16>().map_err(drop)?.get();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if name.len() > 253 || name.split('.').any(str::is_empty) || !name.bytes().all(allowed) {
            return Err(());
        }
        Ok(Self { host: Host::Name(name.to_ascii_lowercase()), port })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_destination_has_one_spelling() {
        for (text, normal) in [
            ("Hook.Demo.svc.:443", "hook.demo.svc:443"),
            ("[FD00:0::1]:443", "[fd00::1]:443"),
            ("[::ffff:127.0.0.1]:22", "127.0.0.1:22"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), normal);
        }
        for text in
            ["", "hook", ":443", "hook:0", "hook:65536", "fd00::1:443", "a/b:1", "user@hook:443", "..:4", "a..b:4"]
        {
            assert_eq!(text.parse::<Destination>(), Err(()), "{text}");
        }
    }
}
