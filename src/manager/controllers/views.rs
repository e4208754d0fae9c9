//! What the caches keep of each kind.

use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    coordination::v1::Lease,
    core::v1::ServiceAccount,
    rbac::v1::{Role, RoleBinding},
};
use kube::{Resource, core::ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::{
    api::{
        Object, history,
        host::ByoHost,
        identity::{self, request_condition},
        names,
    },
    manager::{legacy, runtime::digest},
};

/// Marks an approved request whose key is in `spec.identity`, so that it never brings a deleted ByoHost back.
pub const RECORDED_CONDITION: &str = "ByohRecorded";

/// Our own kinds are kept whole, but for the two bulky fields that nothing reads.
pub fn trimmed<K: Resource>(mut object: K) -> K {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    object
}

/// Leaves out what only `byohctl` reads.
pub fn trimmed_host(host: ByoHost) -> ByoHost {
    let mut host = trimmed(host);
    host.metadata.annotations.iter_mut().for_each(|it| it.retain(|key, _| !key.starts_with(history::ENTRY_PREFIX)));
    (host.status.answer, host.status.report.hardware) = (None, host.status.report.hardware.summary());
    host
}

/// A host's Role, RoleBinding or Lease: whose it is, and enough to tell whether it needs to be applied again.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct AccessView {
    pub host: String,
    digest: u64,
}

impl AccessView {
    pub fn of_role(role: Role) -> Self {
        Self::new(&role.metadata, &role.rules)
    }

    pub fn of_binding(binding: RoleBinding) -> Self {
        Self::new(&binding.metadata, &binding.subjects)
    }

    fn new(metadata: &ObjectMeta, content: &impl Serialize) -> Self {
        let owner = metadata.owner_references.iter().flatten().find(|owner| owner.kind == ByoHost::kind(&()));
        Self {
            host: owner.map(|owner| owner.name.clone()).unwrap_or_default(),
            digest: digest(&(owner.map(|owner| &owner.uid), serde_json::to_vec(content).ok())),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct LeaseView {
    pub access: AccessView,
    /// `spec.renewTime` in milliseconds, by the host's clock.
    pub renewed: Option<i64>,
}

impl LeaseView {
    pub fn of(lease: Lease) -> Self {
        let spec = lease.spec.unwrap_or_default();
        Self {
            access: AccessView::new(&lease.metadata, &spec.lease_duration_seconds),
            renewed: spec.renew_time.map(|time| time.0.as_millisecond()),
        }
    }
}

/// A host's ServiceAccount.
#[derive(Serialize, Deserialize)]
pub struct AccountView {
    pub user: String,
    /// The names of its token Secrets, oldest first.
    pub secrets: Vec<String>,
}

impl AccountView {
    pub fn of(account: ServiceAccount) -> Self {
        let secrets = account.annotation(names::TOKEN_SECRETS).unwrap_or_default().split_whitespace();
        Self {
            user: account.annotation(names::HOST_USER).unwrap_or_default().into(),
            secrets: secrets.map(String::from).collect(),
        }
    }
}

/// A CertificateSigningRequest that still needs something from the manager. Nothing is kept of the others.
#[derive(Serialize, Deserialize)]
pub struct PendingCsr {
    /// Only here so that each change of the request changes the view.
    resource_version: Option<String>,
    /// The namespace and name of the host that it is for, if it is well formed.
    pub host: Option<(String, String)>,
}

impl PendingCsr {
    pub fn of(request: &CertificateSigningRequest) -> Option<Self> {
        let is_ours = identity::is_from_token(request)
            || identity::is_agent(request.spec.groups.as_deref().unwrap_or_default())
            || legacy::is_from_go_agent(request);
        let is_finished =
            ["Denied", "Failed", RECORDED_CONDITION].iter().any(|it| request_condition(request, it).is_some())
                || legacy::is_finished_request(request);
        (is_ours && !is_finished).then(|| Self {
            resource_version: request.metadata.resource_version.clone(),
            host: identity::requested_user(request).ok().map(|user| (user.namespace, user.host)),
        })
    }
}
