//! What the agent's tasks tell each other. The session talks to the API server, and the worker changes the host.

use std::{net::IpAddr, sync::Arc};

use kube::Client;

use crate::api::{
    etcd::ScheduleStatus,
    host::{ByoHost, ClaimStatus, Problem},
    operation::OperationStatus,
};

/// From the session: the ByoHost as last seen, and a client for the cluster that has it.
#[derive(Clone)]
pub struct WatchedHost {
    pub host: Arc<ByoHost>,
    pub client: Client,
    /// How often this session has listed it. After a list its resourceVersion may be lower than before.
    pub lists: u64,
}

/// From the session: how the last renewal of the Lease went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeartbeatResult {
    Accepted,
    /// 403: the management cluster no longer has the ByoHost, or has another key for it.
    Refused,
    /// The management cluster does not answer, or does not accept the certificate.
    Failed,
}

/// From the worker: its part of `status.agent`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkerStatus {
    pub carries: Option<ClaimStatus>,
    pub released: String,
    pub obstacle: Option<Problem>,
    pub operation: Option<OperationStatus>,
    pub etcd_snapshots: Option<ScheduleStatus>,
    /// What the claim's endpoint resolved to. It is not reported, but keeps a virtual IP out of `status.network`.
    pub endpoint: Vec<IpAddr>,
}
