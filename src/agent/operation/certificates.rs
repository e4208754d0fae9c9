//! RenewCertificates: new certificates for the control plane, which is then restarted to use them.

use jiff::Timestamp;

use super::{
    OnStep,
    cluster::{self, Expectation, MIN_READY},
    kubeadm,
};
use crate::agent::{
    flags::system_hostname,
    host::{
        Runner, StepFailure,
        node::{self, control_plane},
    },
};

/// Safe to repeat.
pub async fn renew(runner: &Runner, on_step: OnStep<'_>) -> Result<String, StepFailure> {
    const STEP: &str = "kubeadm certs renew";
    let expiry =
        || control_plane::certificates_expiry().ok_or_else(|| StepFailure::new(STEP, "this node has no control plane"));
    let had_expired = expiry()? < Timestamp::now();
    on_step(STEP);
    kubeadm::run(runner, STEP, "kubeadm".as_ref(), ["certs", "renew", "all"].into_iter().map(Into::into)).await?;
    on_step("restarting the control plane");
    control_plane::stop(&node::node_name(&system_hostname())).await?;
    // etcd may have no quorum until the other members are renewed too.
    if !had_expired {
        on_step("waiting for the node to be healthy");
        cluster::wait_until_healthy(&Expectation::default(), MIN_READY).await?;
    }
    Ok(format!("the certificates are good until {}", expiry()?))
}
