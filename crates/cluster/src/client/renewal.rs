//! Moving to a kubeconfig's new client certificate. kube reloads a token's file by itself, but reads these only once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use hookway_base::supervisor;
use kube::Client;
use tracing::info;

use super::connection::Connection;

impl Connection {
    /// The same connection, but every clone of its client takes up a renewed certificate. A watch does so when the API
    /// server next ends it.
    pub fn following_renewals(self) -> Self {
        let Some(in_use) = self.client_certificate() else { return self };
        let current = Arc::new(ArcSwap::from_pointee(self.client.clone()));
        supervisor::spawn("the reloading of credentials", follow(self.clone(), in_use, Arc::downgrade(&current)));
        let mut following = self;
        following.client = through(current);
        following
    }
}

/// A client that hands each request to whichever is `current`.
fn through(current: Arc<ArcSwap<Client>>) -> Client {
    let namespace = current.load().default_namespace().to_owned();
    let send = move |request| {
        let client = current.load_full();
        async move { client.send(request).await }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// Files that cannot be used, as halfway through a renewal, change nothing. Ends with the last user of `current`.
async fn follow(first: Connection, mut in_use: (Vec<u8>, Vec<u8>), current: Weak<ArcSwap<Client>>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let Some(current) = current.upgrade() else { return };
        let Ok(reopened) = first.reopen().await else { continue };
        // Another server may be another cluster, whose objects must not be mixed with those that are held.
        let is_same_server = reopened.config.cluster_url == first.config.cluster_url;
        let Some(found) = reopened.client_certificate().filter(|found| is_same_server && *found != in_use) else {
            continue;
        };
        // Made after that reading, so that it cannot hold an older certificate than the one noted.
        let Ok(client) = super::transport::client(reopened.config) else { continue };
        current.store(Arc::new(client));
        in_use = found;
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
        let client = through(current.clone());
        assert_eq!(client.request_text(Request::default()).await.unwrap(), "old");
        current.store(answering("new"));
        assert_eq!(client.request_text(Request::default()).await.unwrap(), "new");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_whole_new_certificate_for_the_same_server_is_taken() {
        let folder = tempfile::tempdir().unwrap();
        let save = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
        let point_at = |port: u16| {
            let text = format!(
                "{{current-context: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
                  clusters: [{{name: c, cluster: {{server: 'https://127.0.0.1:{port}', certificate-authority: ca.crt}}}}],
                  users: [{{name: u, user: {{client-certificate: tls.crt, client-key: tls.key}}}}]}}"
            );
            save("kubeconfig", text);
        };
        let [old, new] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        save("ca.crt", old.cert.pem());
        save("tls.crt", old.cert.pem());
        save("tls.key", old.signing_key.serialize_pem());
        point_at(1);
        let first = Connection::open(Some(&folder.path().join("kubeconfig"))).await.unwrap();
        let current = Arc::new(ArcSwap::from_pointee(first.client.clone()));
        let following =
            tokio::spawn(follow(first.clone(), first.client_certificate().unwrap(), Arc::downgrade(&current)));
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
        following.await.unwrap();
    }
}
