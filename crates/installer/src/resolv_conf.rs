//! Adding and removing Hookway's two lines in resolv.conf: a marker comment and a nameserver. No other byte changes.

use std::net::IpAddr;

/// Returns `resolv_conf` with `dns` as its first nameserver, in place of any that an earlier install added.
pub(crate) fn with_hookway(resolv_conf: &[u8], dns: IpAddr) -> Vec<u8> {
    [format!("{MARKER}\nnameserver {dns}\n").into_bytes(), without_hookway(resolv_conf)].concat()
}

/// Returns `resolv_conf` without the marker and the nameserver that follows it.
pub(crate) fn without_hookway(resolv_conf: &[u8]) -> Vec<u8> {
    let mut lines = resolv_conf.split_inclusive(|byte| *byte == b'\n').peekable();
    let mut kept = Vec::new();
    while let Some(line) = lines.next() {
        if line.trim_ascii() == MARKER.as_bytes() {
            lines.next_if(|next| next.starts_with(b"nameserver"));
        } else {
            kept.extend(line);
        }
    }
    kept
}

/// The comment that marks what an install adds to resolv.conf. An uninstall finds the lines of any earlier release by
/// this text, so it must not change.
const MARKER: &str = "# Hookway answers for the cluster's names. The nameservers after it take over if it stops.";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_lines_come_first_once_and_leave_no_trace() {
        let dns = IpAddr::from([127, 0, 0, 153]);
        for original in [&b"search a\r\nnameserver 10.0.0.2"[..], b"# \xff\nnameserver 10.0.0.2\n", b""] {
            let edited = with_hookway(&with_hookway(original, dns), dns);
            assert_eq!(edited, with_hookway(original, dns));
            assert_eq!(hookway_base::host::nameservers(&String::from_utf8_lossy(&edited)).next(), Some(dns));
            assert_eq!(without_hookway(&edited), original);
        }
    }
}
