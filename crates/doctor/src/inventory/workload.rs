//! The pods behind a Service, what creates them, and why they do not run.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use hookway_cluster::admission::Labels;

use super::objects::{ContainerStatus, PartialPod, PodController};

/// The pods behind a Service, or those of a program that webhooks depend on.
#[derive(Default)]
pub(crate) struct Workload {
    pub(crate) namespace: String,
    /// The Service's selector. It is empty if something other than Kubernetes maintains the endpoints.
    pub(crate) selector: Labels,
    /// The pods' labels or, if those are unknown, the selector.
    pub(crate) labels: Labels,
    /// The objects that create the pods.
    pub(crate) controllers: Vec<Controller>,
    /// The name of the pod at each of the Service's endpoints.
    pub(crate) pod_names: BTreeMap<IpAddr, String>,
    pub(crate) uses_host_network: bool,
    /// The names of the NetworkPolicies that limit what may connect to the pods.
    pub(crate) ingress_policies: Vec<String>,
    /// Why pods do not run, if the cluster shows that.
    pub(crate) fault: Option<WorkloadFault>,
}

/// A Deployment, a StatefulSet or a DaemonSet. It is displayed as kubectl's `kind/name` argument.
#[derive(Clone)]
pub(crate) struct Controller {
    /// The kind in lower case, such as `deployment`.
    pub(crate) kind: &'static str,
    pub(crate) object: PodController,
}

/// A reason why a workload's pods do not run. It is displayed as a clause of a finding's evidence.
pub(crate) enum WorkloadFault {
    /// Every controller has `replicas: 0`. This names the first.
    ScaledToZero {
        controller: String,
    },
    /// The kernel killed a container for lack of memory. `limit` is the container's memory limit.
    OutOfMemory {
        pod: String,
        container: String,
        limit: Option<String>,
    },
    CrashLoop {
        pod: String,
        container: String,
        exit_code: Option<i32>,
    },
    /// A pod cannot start, for a reason such as `ImagePullBackOff` or `Unschedulable`.
    CannotStart {
        pod: String,
        reason: String,
    },
    /// The API server refuses the pods that a Deployment tries to create.
    CannotCreate {
        controller: String,
        message: String,
    },
}

impl Workload {
    /// Whether the Service selects pods that have these labels.
    pub(super) fn selects(&self, labels: &Labels) -> bool {
        !self.selector.is_empty() && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// The selector in the form that kubectl's `-l` takes.
    pub(crate) fn selector_text(&self) -> String {
        self.selector.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
    }
}

impl WorkloadFault {
    /// Looks for the cause in the controllers of a workload, and in some of its pods.
    pub(super) fn find(controllers: &[Controller], pods: &[PartialPod]) -> Option<Self> {
        if let Some(first) = controllers.first()
            && controllers.iter().all(|controller| controller.object.spec.replicas == Some(0))
        {
            return Some(Self::ScaledToZero { controller: first.to_string() });
        }
        let mut current_pods = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        current_pods.find_map(Self::of_pod).or_else(|| controllers.iter().find_map(Self::of_controller))
    }

    fn of_pod(pod: &PartialPod) -> Option<Self> {
        let containers = pod.status.init_container_statuses.iter().chain(&pod.status.container_statuses);
        containers.filter(|status| !status.ready).find_map(|status| Self::of_container(pod, status)).or_else(|| {
            let condition = pod.status.conditions.iter().find(|condition| condition.reason == "Unschedulable")?;
            let reason = format!("{}: {}", condition.reason, condition.message);
            Some(Self::CannotStart { pod: pod.metadata.name.clone(), reason })
        })
    }

    fn of_container(owner: &PartialPod, status: &ContainerStatus) -> Option<Self> {
        let pod = owner.metadata.name.clone();
        let container = status.name.clone();
        let waiting = status.state.waiting.as_ref().map(|waiting| waiting.reason.as_str());
        // A container in a crash loop is seen either as waiting, or as having just ended again.
        let exit = match waiting {
            Some("CrashLoopBackOff") => status.last_state.terminated.as_ref(),
            Some("ContainerCreating" | "PodInitializing") => return None,
            Some(reason) => return Some(Self::CannotStart { pod, reason: reason.into() }),
            None => Some(status.state.terminated.as_ref().filter(|exit| exit.exit_code != 0)?),
        };
        if exit.is_some_and(|exit| exit.reason == "OOMKilled") {
            let spec = owner.spec.containers.iter().chain(&owner.spec.init_containers).find(|it| it.name == container);
            let limit = spec.and_then(|spec| spec.resources.limits.get("memory")?.as_str().map(Into::into));
            return Some(Self::OutOfMemory { pod, container, limit });
        }
        let is_looping = waiting.is_some() || status.last_state.terminated.is_some();
        is_looping.then(|| Self::CrashLoop { pod, container, exit_code: exit.map(|exit| exit.exit_code) })
    }

    fn of_controller(controller: &Controller) -> Option<Self> {
        let failure =
            controller.object.status.conditions.iter().find(|condition| condition.reason == "FailedCreate")?;
        Some(Self::CannotCreate { controller: controller.to_string(), message: failure.message.clone() })
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.object.metadata.name)
    }
}

impl fmt::Display for WorkloadFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ScaledToZero { controller } => write!(f, "{controller} has replicas: 0"),
            Self::OutOfMemory { pod, container, limit } => {
                write!(f, "the container {container} of the pod {pod} was OOMKilled")?;
                limit.iter().try_for_each(|limit| write!(f, ", with a memory limit of {limit}"))
            }
            Self::CrashLoop { pod, container, exit_code } => {
                write!(f, "the container {container} of the pod {pod} is in CrashLoopBackOff")?;
                exit_code.iter().try_for_each(|code| write!(f, ", after exit code {code}"))
            }
            Self::CannotStart { pod, reason } => write!(f, "the pod {pod} cannot start ({reason:.300})"),
            Self::CannotCreate { controller, message } => write!(f, "{controller} cannot create pods ({message:.300})"),
        }
    }
}
