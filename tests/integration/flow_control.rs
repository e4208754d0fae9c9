//! The FlowSchema and the priority level that we ship for agents.

use anyhow::{Context, Result};
use byoh_lab::{Management, api, client};
use kube::client::Body;

use crate::support::{SKIP, Site};

tests_for_both_credentials![agents_and_enrollment_tokens_queue_apart_from_users];

async fn agents_and_enrollment_tokens_queue_apart_from_users(management: &Management) -> Result<()> {
    let site = Site::empty(management, "flows").await?;
    let host = site.host(&[SKIP]).await?;
    let levels = api(&management.client(), "flowcontrol.apiserver.k8s.io/v1", "PriorityLevelConfiguration", None);
    for (who, kubeconfig, level) in [
        ("an agent", host.read("/root/.byoh/config").await?, "byoh-agents"),
        ("an enrollment token", site.token.clone(), "byoh-agents"),
        ("a user", management.kubeconfig_for("user", None)?, "global-default"),
    ] {
        let response = client(&kubeconfig).await?.send(http::Request::get("/api").body(Body::empty())?).await?;
        let uid = response.headers().get("X-Kubernetes-PF-PriorityLevel-UID").context("no priority level is named")?;
        assert_eq!(Some(uid.to_str()?), levels.get(level).await?.metadata.uid.as_deref(), "{who} is not in {level}");
    }
    Ok(())
}
