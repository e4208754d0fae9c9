//! Which machine gets which host.

mod nodes;
mod reuse;
mod waiting;
mod zones;

use anyhow::Result;
use serde_json::{Value, json};

use crate::support::{JOIN, Member, SKIP, Site, cloud_config, text};

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [nodes::tests(), reuse::tests(), waiting::tests(), zones::tests()].into_iter().flatten().collect()
}

const ZONE: &str = "topology.kubernetes.io/zone";

/// An Available host. The lab's are all of one size, so the start of the name decides between them.
async fn host(site: &Site<'_>, prefix: &str, labels: &str) -> Result<Member> {
    let member = site.enroll(site.boot(prefix).await?, &[SKIP, &format!("--label={labels}")]).await?;
    site.until_reason("ByoHost", &member.name, "Available", "").await?;
    Ok(member)
}

/// A machine whose Machine is patched before it can ask for a host.
async fn machine(site: &Site<'_>, name: &str, wishes: Value, patch: Value) -> Result<()> {
    site.machine_without_data(crate::support::CLUSTER, name, wishes).await?;
    site.patch("Machine", name, patch).await?;
    site.give_data(name, &cloud_config(&[JOIN])).await
}

async fn until_picked(site: &Site<'_>, machine: &str) -> Result<String> {
    let byo_machine =
        site.until("ByoMachine", machine, "has a host", |byo_machine| byo_machine["spec"]["pick"].is_object()).await?;
    Ok(text(&byo_machine["spec"]["pick"]["host"]).into())
}

async fn label(site: &Site<'_>, host: &str, labels: Value) -> Result<()> {
    site.patch("ByoHost", host, json!({"metadata": {"labels": labels}})).await
}
