//! Waiting until the service runs, and the manager has reconciled its first report.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{Deadline, service};
use crate::{
    agent::{credentials::Credentials, flags::Flags},
    api::{
        Object,
        condition::{self, Conditions},
        host::{ByoHost, Phase},
        names,
    },
    client::describe,
};

/// `started` is when the service was started, if that was just now.
pub async fn wait(
    credentials: &Credentials,
    flags: &Flags,
    started: Option<Timestamp>,
    deadline: Deadline,
) -> anyhow::Result<ByoHost> {
    match deadline.wait_for(async || look(credentials, flags, started).await).await {
        Ok(host) => Ok(host),
        Err(error) => Err(anyhow!("the host is enrolled, but {error}\n{}", service::last_words().await)),
    }
}

async fn look(credentials: &Credentials, flags: &Flags, started: Option<Timestamp>) -> anyhow::Result<ByoHost> {
    let Credentials { client, user, .. } = credentials;
    let unanswered = |error| anyhow!("cannot ask the management cluster: {}", describe(&error));
    ensure!(service::agent_process().await?.is_some(), "its service does not run");

    if let Some(started) = started {
        // A host may patch its Lease but not get it.
        let (leases, nothing) = (Api::<Lease>::namespaced(client.clone(), &user.namespace), Patch::Merge(json!({})));
        let lease = leases.patch(&names::access_name(&user.host), &PatchParams::default().dry_run(), &nothing).await;
        let renewed = lease.map_err(unanswered)?.spec.and_then(|spec| spec.renew_time);
        ensure!(renewed.is_some_and(|time| time.0 >= started), "its service has sent no heartbeat");
    }

    let host = Api::<ByoHost>::namespaced(client.clone(), &user.namespace).get(&user.host).await.map_err(unanswered)?;
    let labels = flags.labels();
    host.agent()
        .filter(|agent| agent.labels == labels && agent.skip_installation == flags.skip_installation)
        .context("its service has not reported with these flags")?;
    let is_online = host.condition(condition::ONLINE).is_some_and(|it| it.is_true());
    ensure!(
        is_online && host.status.phase.is_some_and(|phase| phase != Phase::Pending) && has_labels(&host, &labels),
        "the manager has not reconciled its report; run `byohctl doctor` on the management cluster"
    );
    Ok(host)
}

/// An operator's label of the same key counts, since it is never replaced.
fn has_labels(host: &ByoHost, wanted: &BTreeMap<String, String>) -> bool {
    wanted.keys().all(|key| host.label(key).is_some())
        && host.copied_labels().iter().all(|(key, value)| wanted.get(key) == Some(value))
}
