//! The proxies that Hookway is measured beside.

use std::fs;
use std::path::Path;

use hookway_e2e::{Host, Lab, Process};

use crate::client::Dialer;
use crate::pod;
use crate::run::spawn;

pub(crate) struct Peer {
    pub(crate) name: String,
    pub(crate) dialer: Dialer,
    pub(crate) processes: Vec<Process>,
}

/// Starts pairs of HAProxies with mutual TLS between them. No one setting is best at everything, so each row is
/// compared with the best of these.
pub(crate) fn haproxy_pairs(lab: &Lab, host: &Host, worker: &Host) -> Vec<Peer> {
    let identity = lab.pki.issue("haproxy", None, &["haproxy"]);
    let pem = [identity.certificate_file, identity.key_file].map(|path| fs::read_to_string(path).unwrap()).concat();
    let tls = format!(
        "ssl crt {} ca-file {} verify required ssl-min-ver TLSv1.3 ciphersuites TLS_AES_128_GCM_SHA256",
        lab.write("haproxy.pem", pem),
        lab.pki.ca_file
    );
    let pair = |(port, (threads, kib)): (u16, (u8, u32))| {
        let global = format!("nbthread {threads}\n tune.bufsize {}", kib << 10);
        let near = format!("127.0.0.1:{port}");
        let far = format!("{}:{port}", worker.ip);
        let processes = vec![
            haproxy(lab, worker, &global, &format!("bind {far} {tls}\n server pod {}", pod::ADDRESS)),
            haproxy(lab, host, &global, &format!("bind {near}\n server far {far} {tls}")),
        ];
        Peer { name: format!("HAProxy pair (nbthread {threads}, {kib} KiB)"), dialer: Dialer::Tcp(near), processes }
    };
    (7000..).zip([(1, 16), (1, 64), (1, 256), (2, 256)]).map(pair).collect()
}

/// Starts single HAProxies that use splice, with several settings.
pub(crate) fn splicing_haproxies(lab: &Lab, host: &Host) -> Vec<Peer> {
    let single = |(port, (threads, kib)): (u16, (u8, u32))| {
        let global = format!("nbthread {threads}\n tune.pipesize {}", kib << 10);
        let near = format!("127.0.0.1:{port}");
        let listen =
            format!("bind {near}\n option splice-request\n option splice-response\n server pod {}", pod::ADDRESS);
        let processes = vec![haproxy(lab, host, &global, &listen)];
        Peer { name: format!("HAProxy (nbthread {threads}, {kib} KiB pipes)"), dialer: Dialer::Tcp(near), processes }
    };
    (7000..).zip([(1, 64), (1, 256), (1, 1024), (2, 1024)]).map(single).collect()
}

pub(crate) fn konnectivity(lab: &Lab, host: &Host, worker: &Host, (server, agent): (&Path, &Path)) -> Peer {
    let socket = lab.path("konnectivity.sock");
    let ca = &lab.pki.ca_file;
    let ip = host.ip.to_string();
    let identity = lab.pki.issue("konnectivity", None, &[&ip]);
    let certificate = identity.certificate_file;
    let key = identity.key_file;
    let server_flags = format!(
        "--mode=http-connect --uds-name={socket} --server-port=0 --agent-port=8091 \
         --cluster-cert={certificate} --cluster-key={key} --cluster-ca-cert={ca}"
    );
    let agent_flags = format!(
        "--proxy-server-host={ip} --proxy-server-port=8091 --ca-cert={ca} --agent-cert={certificate} --agent-key={key}"
    );
    let processes = vec![
        spawn(host, server.canonicalize().unwrap(), &server_flags),
        spawn(worker, agent.canonicalize().unwrap(), &agent_flags),
    ];
    Peer { name: "Konnectivity".into(), dialer: Dialer::Egress(socket, pod::ADDRESS), processes }
}

fn haproxy(lab: &Lab, host: &Host, global: &str, listen: &str) -> Process {
    let config = format!(
        "global\n maxconn 500\n {global}\n\
         defaults\n mode tcp\n timeout connect 5s\n timeout client 5m\n timeout server 5m\n\
         listen bench\n {listen}\n"
    );
    spawn(host, "haproxy", &format!("-db -f {}", lab.write(&format!("haproxy-{}.cfg", fastrand::u64(..)), config)))
}
