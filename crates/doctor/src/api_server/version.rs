//! The API server's version, and the behaviour that depends on it.

use hookway_cluster::api;
use serde_json::Value;

use super::ApiServer;
use crate::source::ObjectSource;

/// What an API server says at `/version`.
pub(crate) struct ServerVersion {
    /// The version as it is printed, such as `v1.34.3-eks-1`.
    pub(crate) name: String,
    /// The minor version whose behaviour the server has. `--emulated-version` can make it lower than in the name.
    minor: u32,
}

impl ServerVersion {
    /// Asks the API server. It returns `None` if the objects come from files, or if there is no usable answer.
    pub(crate) async fn read(source: &ObjectSource) -> Option<Self> {
        let request = hyper::Request::get("/version").body(Vec::new()).ok()?;
        let body = api::call("get", "/version", source.connection()?.client.request_text(request)).await.ok()?;
        Self::parse(&serde_json::from_str(&body).ok()?)
    }

    /// Whether webhooks can come from files on the API server's host.
    pub(crate) fn has_static_webhooks(&self) -> bool {
        self.minor >= 36
    }

    /// Whether `server` puts a Service's address in a webhook's URL, so that `NO_PROXY` is matched against that.
    pub(crate) fn resolves_services_before_proxy(&self, server: &ApiServer) -> bool {
        let gate = server.feature_gate("WebhookRoundTripLoadBalancing").or(server.feature_gate("AllBeta"));
        self.minor >= 37 && gate.unwrap_or(true)
    }

    fn parse(info: &Value) -> Option<Self> {
        // Some providers add a `+` to the number.
        let number = |key: &str| info[key].as_str()?.trim_end_matches('+').parse().ok();
        Some(Self { name: info["gitVersion"].as_str()?.into(), minor: number("emulationMinor").or(number("minor"))? })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_proxy_meets_the_address_from_1_37_unless_that_is_turned_off() {
        for (mut info, flags, expected) in [
            (json!({"minor": "36"}), "", false),
            (json!({"minor": "37+"}), "--feature-gates=Other=false", true),
            (json!({"minor": "37", "emulationMinor": "36"}), "", false),
            (json!({"minor": "38"}), "--feature-gates=Other=true,WebhookRoundTripLoadBalancing=false", false),
            (json!({"minor": "37"}), "--feature-gates kube:WebhookRoundTripLoadBalancing=False", false),
            (json!({"minor": "37"}), "--feature-gates=AllBeta=false", false),
            (json!({"minor": "37"}), "--feature-gates=WebhookRoundTripLoadBalancing=1,AllBeta=false", true),
        ] {
            info["gitVersion"] = "v1".into();
            let version = ServerVersion::parse(&info).unwrap();
            let server = ApiServer::for_test(flags, &[]);
            assert_eq!(version.resolves_services_before_proxy(&server), expected, "{info} {flags}");
        }
    }
}
