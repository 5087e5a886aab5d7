//! Reloading the kubeconfig's client certificate after it has been renewed.
//!
//! A client refreshes a token file or a plugin's output by itself, but reads a client certificate only once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use hookway_base::supervisor;
use kube::Client;
use tracing::info;

use super::connection::Connection;

impl Connection {
    /// Makes this connection's client, and every later clone of it, switch to a renewed client certificate.
    ///
    /// A watch that is already open keeps the old certificate until the API server next ends the watch.
    pub fn following_renewals(mut self) -> Self {
        let Some(in_use) = self.client_certificate() else { return self };
        let current = Arc::new(ArcSwap::from_pointee(self.client.clone()));
        let reloading = reload_certificates(self.clone(), in_use, Arc::downgrade(&current));
        supervisor::spawn("the reloading of credentials", reloading);
        self.client = delegating_client(current);
        self
    }
}

/// A client that sends each request through the client that is in `current` at that moment.
fn delegating_client(current: Arc<ArcSwap<Client>>) -> Client {
    let namespace = current.load().default_namespace().to_owned();
    let send = move |request| {
        let client = current.load_full();
        async move { client.send(request).await }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// Polls the kubeconfig, and puts a new client in `current` when the certificate and key differ from `in_use`.
///
/// Files that cannot be used, as happens halfway through a renewal, change nothing. The task ends once the last user of
/// `current` has been dropped.
async fn reload_certificates(original: Connection, mut in_use: (Vec<u8>, Vec<u8>), current: Weak<ArcSwap<Client>>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let Some(current) = current.upgrade() else { return };
        let Ok(reopened) = original.reopen().await else { continue };
        // Another server may be another cluster, whose objects must not be mixed with those that are cached.
        if reopened.config.cluster_url != original.config.cluster_url {
            continue;
        }
        let Some(renewed) = reopened.client_certificate().filter(|found| *found != in_use) else { continue };
        // `reopened.client` was built before `renewed` was read, so it could have an older certificate. Build another.
        let Ok(rebuilt) = reopened.with_config(reopened.config.clone()) else { continue };
        current.store(Arc::new(rebuilt.client));
        in_use = renewed;
        info!("using the kubeconfig's new certificate");
    }
}

const POLL_INTERVAL: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use std::fs;

    use hyper::{Request, Response};
    use kube::client::Body;

    use super::*;

    #[tokio::test]
    async fn a_clone_made_earlier_sends_through_the_new_client() {
        let answering = |text: &'static str| {
            let answer = move |_| async move { Ok::<_, kube::Error>(Response::new(Body::from(Vec::from(text)))) };
            Arc::new(Client::new(tower::service_fn(answer), "default"))
        };
        let current = Arc::new(ArcSwap::new(answering("old")));
        let client = delegating_client(current.clone());
        assert_eq!(client.request_text(Request::default()).await.unwrap(), "old");
        current.store(answering("new"));
        assert_eq!(client.request_text(Request::default()).await.unwrap(), "new");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_whole_new_certificate_for_the_same_server_is_taken() {
        let dir = tempfile::tempdir().unwrap();
        let save = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
        let point_at = |port: u16| {
            let text = format!(
                "{{current-context: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
                  clusters: [{{name: c, cluster: {{server: 'https://127.0.0.1:{port}',
                                                  certificate-authority: ca.crt}}}}],
                  users: [{{name: u, user: {{client-certificate: tls.crt, client-key: tls.key}}}}]}}"
            );
            save("kubeconfig", text);
        };
        let [old, new] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        save("ca.crt", old.cert.pem());
        save("tls.crt", old.cert.pem());
        save("tls.key", old.signing_key.serialize_pem());
        point_at(1);
        let first = Connection::open(Some(&dir.path().join("kubeconfig"))).await.unwrap();
        let current = Arc::new(ArcSwap::from_pointee(first.client.clone()));
        let reloading = tokio::spawn(reload_certificates(
            first.clone(),
            first.client_certificate().unwrap(),
            Arc::downgrade(&current),
        ));
        let is_replaced = async || {
            let before = current.load_full();
            tokio::time::sleep(POLL_INTERVAL * 2).await;
            !Arc::ptr_eq(&before, &current.load_full())
        };

        save("tls.crt", new.cert.pem());
        assert!(!is_replaced().await, "the key is still the old one");
        save("tls.key", new.signing_key.serialize_pem());
        point_at(2);
        assert!(!is_replaced().await, "it is for another server");
        point_at(1);
        assert!(is_replaced().await && !is_replaced().await);
        drop(current);
        reloading.await.unwrap();
    }
}
