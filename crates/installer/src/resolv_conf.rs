//! Hookway's two lines in resolv.conf. Every other byte is left as it is.

use std::net::IpAddr;

pub(crate) fn without_ours(resolv_conf: &[u8]) -> Vec<u8> {
    let mut lines = resolv_conf.split_inclusive(|byte| *byte == b'\n').peekable();
    let mut kept = Vec::new();
    while let Some(line) = lines.next() {
        if line.trim_ascii() == MARK.as_bytes() {
            lines.next_if(|next| next.starts_with(b"nameserver"));
        } else {
            kept.extend(line);
        }
    }
    kept
}

pub(crate) fn with_ours(resolv_conf: &[u8], dns: IpAddr) -> Vec<u8> {
    [format!("{MARK}\nnameserver {dns}\n").into_bytes(), without_ours(resolv_conf)].concat()
}

const MARK: &str = "# Hookway answers for the cluster's names. The nameservers after it take over if it stops.";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_lines_come_first_once_and_leave_no_trace() {
        let dns = IpAddr::from([127, 0, 0, 153]);
        for theirs in [&b"search a\r\nnameserver 10.0.0.2"[..], b"# \xff\nnameserver 10.0.0.2\n", b""] {
            let wired = with_ours(&with_ours(theirs, dns), dns);
            assert_eq!(wired, with_ours(theirs, dns));
            assert_eq!(hookway_base::host::nameservers(&String::from_utf8_lossy(&wired)).next(), Some(dns));
            assert_eq!(without_ours(&wired), theirs);
        }
    }
}
