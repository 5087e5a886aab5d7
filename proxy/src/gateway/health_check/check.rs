//! One health check: dialling what the API server would dial, and judging what answers.

use std::io;
use std::net::SocketAddr;

use futures_util::future::join_all;
use hookway_base::text::describe_io_error;
use hookway_certs::Validity;
use hookway_cluster::callers::VerifiedCall;
use hookway_cluster::status::{CallRoute, FailureCode};
use rustls::AlertDescription::{HandshakeFailure, InsufficientSecurity};
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout};

use super::CapturedAddresses;
use super::certificate::{Presented, read_certificate};
use super::delivery::{self, Delivery, Evidence};
use super::records::{CheckResult, FailureRecord, Verdict};
use super::verification::verify;
use crate::gateway::dialer::{DialPurpose, UpstreamDialer, UpstreamStream};
use crate::gateway::options::GatewayOptions;
use crate::gateway::refusal::Refusal;
use crate::gateway::route;
use crate::io::access_log::UpstreamInfo;
use crate::io::destination::{Destination, Host, ServicePort};
use crate::io::dial::{self, DIAL_TIMEOUT};
use crate::io::stream::TcpConnection;
use crate::tunnel::server::{AgentStream, Carrier};

/// The health check of one Service port.
pub(super) struct Check<'a> {
    pub(super) dialer: &'a UpstreamDialer,
    pub(super) options: &'a GatewayOptions,
    pub(super) capture: Option<&'a dyn CapturedAddresses>,
    pub(super) evidence: Evidence<'a>,
}

/// Why no certificate could be read through the gateway.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CheckError {
    /// No connection was made.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The endpoint accepted the connection, but presented no certificate.
    #[error("{}", describe_io_error(.error))]
    NoCertificate { upstream: UpstreamInfo, error: io::Error },
}

impl CheckError {
    /// Whether the endpoint accepted the connection, and then did not answer in time.
    pub(crate) fn is_stalled_handshake(&self) -> bool {
        matches!(self, Self::NoCertificate { error, .. } if error.kind() == io::ErrorKind::TimedOut)
    }
}

impl Check<'_> {
    /// Checks `calls`, which are all to `webhook` and are sorted. The result is the worst of theirs.
    pub(super) async fn run(&self, webhook: &ServicePort, calls: &[VerifiedCall]) -> CheckResult {
        if calls.is_empty() {
            // A snapshot from the disk has the calls, but not their caBundles. Only the path can be checked.
            let ServicePort { service, port } = webhook.clone();
            let call = VerifiedCall { service, port, url_host: None, ca_bundle: None, is_aggregated: false };
            let result = self.through_gateway(std::slice::from_ref(&call), &by_service_name(&call)).await;
            return result.at_best_unknown("its caBundle has not been read from the API server yet");
        }
        let mut results = Vec::new();
        for same_name in calls.chunk_by(|a, b| a.url_host == b.url_host) {
            results.push(self.check_name(same_name).await);
        }
        CheckResult::worst(results)
    }

    /// Checks `calls`, which use the same server name. There is at least one.
    async fn check_name(&self, calls: &[VerifiedCall]) -> CheckResult {
        let GatewayOptions { cluster, domain, .. } = self.options;
        let call = &calls[0];
        let service = by_service_name(call);
        let delivery = delivery::decide(call, &cluster.load(), self.evidence);
        if delivery == Delivery::Loopback {
            return CheckResult { route: Some(CallRoute::Bypass), ..Verdict::Up.into() };
        }
        if let Err(refusal) = route::find(&cluster.load(), domain, &service, &mut fastrand::Rng::new()) {
            return Verdict::Down((&refusal).into()).into();
        }
        let result = match delivery {
            Delivery::Loopback => Verdict::Up.into(),
            Delivery::Fails(reason) => not_delivered(reason),
            Delivery::Gateway(route) => {
                CheckResult { route: Some(route), ..self.through_gateway(calls, &service).await }
            }
            Delivery::Addresses(addresses) => self.at_addresses(calls, &addresses).await,
            Delivery::Name(name) => match dial::resolve(&name, Instant::now() + DIAL_TIMEOUT).await {
                Ok(addresses) => self.at_any_address(calls, &addresses).await,
                Err(error) => not_delivered(format!("the API server's host cannot resolve {name}: {error}")),
            },
            Delivery::Unknown(doubt) => self.through_gateway(calls, &service).await.at_best_unknown(doubt),
            Delivery::OtherProxy(doubt) => match self.through_gateway(calls, &service).await {
                result if result.upstream.is_none() => Verdict::Unknown(doubt.into()).into(),
                result => result.at_best_unknown(doubt),
            },
        };
        if matches!(result.verdict, Verdict::Down(_)) {
            return result;
        }
        let replicas = self.at_other_replicas(calls, &result).await;
        CheckResult::worst([result].into_iter().chain(replicas))
    }

    /// Checks the endpoints that `first` did not reach, since one replica with a stale certificate fails some calls.
    async fn at_other_replicas(&self, calls: &[VerifiedCall], first: &CheckResult) -> Vec<CheckResult> {
        let dials_endpoints =
            calls[0].url_host.is_none() && self.evidence.api_server.is_some_and(|server| server.dials_endpoints);
        let is_through_egress = first.route == Some(CallRoute::Egress);
        let endpoints = delivery::endpoints(&calls[0], &self.options.cluster.load());
        if endpoints.len() < 2 || (dials_endpoints && !is_through_egress) {
            return Vec::new();
        }
        let reached = first.upstream.as_ref().map(|upstream| upstream.address);
        let others = endpoints.into_iter().filter(|(address, _)| Some(*address) != reached);
        let check = |address: SocketAddr| async move {
            CheckResult { route: first.route, ..self.through_gateway(calls, &address.into()).await }
        };
        let mut results = join_all(others.map(|(address, _)| check(address))).await;
        // The gateway passes over an endpoint that it cannot reach, unless the API server asks for that very one.
        results.retain(|result| result.upstream.is_some() || dials_endpoints);
        results
    }

    /// Checks `addresses`, of which the API server picks one for each connection.
    async fn at_addresses(&self, calls: &[VerifiedCall], addresses: &[SocketAddr]) -> CheckResult {
        CheckResult::worst(join_all(addresses.iter().map(|address| self.at_address(calls, *address))).await)
    }

    /// Checks the `addresses` of a name, which the API server tries in turn until one connects.
    async fn at_any_address(&self, calls: &[VerifiedCall], addresses: &[SocketAddr]) -> CheckResult {
        let mut result = not_delivered("its name has no address".into());
        for address in addresses.iter().take(MAX_ADDRESSES_OF_A_NAME) {
            result = self.at_address(calls, *address).await;
            if result.certificate.is_some() {
                break;
            }
        }
        result
    }

    /// Checks what becomes of the API server's dial to `address`.
    async fn at_address(&self, calls: &[VerifiedCall], address: SocketAddr) -> CheckResult {
        let uid = self.evidence.api_server.map(|server| server.uid);
        let not_captured = match self.capture {
            Some(capture) => capture.test(address, uid).await.err(),
            None => Some("capture is off".into()),
        };
        let Some(not_captured) = not_captured else {
            return CheckResult {
                route: Some(CallRoute::Capture),
                ..self.through_gateway(calls, &address.into()).await
            };
        };
        if let Err(reason) = self.options.guard.check(address, true) {
            return Verdict::Unknown(format!("the API server dials {address}, which is not checked: {reason}")).into();
        }
        let connecting = async { TcpConnection::new(dial::connect(address, self.options.mark).await?) };
        let mut stream = match timeout(DIAL_TIMEOUT, connecting).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => stream,
            Err(error) => {
                let cause = describe_io_error(&error);
                return not_delivered(format!(
                    "the API server's calls to {address} do not come to this gateway ({not_captured}), and fail \
                     without it ({cause}); run `hookway doctor`"
                ));
            }
        };
        let result = match read_certificate(&mut stream, calls[0].server_name()).await {
            Ok(presented) => judge(calls, &presented, address),
            Err(error) => no_certificate(&calls[0], address, &error),
        };
        CheckResult { route: Some(CallRoute::Bypass), ..result }
    }

    async fn through_gateway(&self, calls: &[VerifiedCall], destination: &Destination) -> CheckResult {
        let (result, upstream) = match read_through(self.dialer, destination, calls[0].server_name()).await {
            Ok((upstream, presented)) => (judge(calls, &presented, upstream.address), upstream),
            Err(CheckError::NoCertificate { upstream, error }) => {
                (no_certificate(&calls[0], upstream.address, &error), upstream)
            }
            Err(CheckError::Refused(refusal)) => return Verdict::Down((&refusal).into()).into(),
        };
        CheckResult { upstream: Some(upstream), ..result }
    }
}

/// Dials `destination` by the gateway's paths. It returns the endpoint that answered, and what that presented.
pub(in crate::gateway) async fn read_through(
    dialer: &UpstreamDialer,
    destination: &Destination,
    server_name: String,
) -> Result<(UpstreamInfo, Presented), CheckError> {
    let mut upstream = dialer.dial(DialPurpose::HealthCheck, destination, &SetOnce::new()).await?;
    let presented = match &mut upstream.stream {
        UpstreamStream::Direct(stream) => read_certificate(stream, server_name).await,
        UpstreamStream::Agent(AgentStream { carrier, .. }) => match carrier {
            Carrier::Shared(stream) => read_certificate(&mut **stream, server_name).await,
            Carrier::Dedicated(..) => unreachable!("a health check uses the tunnel itself"),
        },
    };
    match presented {
        Ok(presented) => Ok((upstream.info, presented)),
        Err(error) => Err(CheckError::NoCertificate { upstream: upstream.info, error }),
    }
}

fn by_service_name(call: &VerifiedCall) -> Destination {
    Destination { host: Host::Name(call.service.service_dns_name()), port: call.port }
}

fn judge(calls: &[VerifiedCall], presented: &Presented, address: SocketAddr) -> CheckResult {
    let server = format!("{}:{} at {address}", calls[0].service, calls[0].port);
    let result = CheckResult::worst(calls.iter().map(|call| verify(call, presented, &server).into()));
    CheckResult { certificate: Validity::parse("what it sent", &presented.leaf).ok(), ..result }
}

fn no_certificate(call: &VerifiedCall, address: SocketAddr, error: &io::Error) -> CheckResult {
    // Go's TLS has cipher suites and curves that rustls lacks, so the API server may agree with this server on one.
    if let Some(rustls::Error::AlertReceived(HandshakeFailure | InsufficientSecurity)) =
        error.get_ref().and_then(|inner| inner.downcast_ref())
    {
        return Verdict::Unknown(format!("the server at {address} accepts none of this gateway's TLS options")).into();
    }
    let cause = describe_io_error(error);
    let reason = format!("{}:{} showed no certificate at {address}: {cause}", call.service, call.port);
    Verdict::Down(FailureRecord::new(FailureCode::TlsFailed, reason)).into()
}

fn not_delivered(reason: String) -> CheckResult {
    Verdict::Down(FailureRecord::new(FailureCode::NotDelivered, reason)).into()
}

const MAX_ADDRESSES_OF_A_NAME: usize = 4;
