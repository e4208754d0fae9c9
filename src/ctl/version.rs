//! `version`.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, api::ListParams};
use serde_json::json;

use super::{
    args::{Format, Global},
    failure::Request,
    output::{self, warn},
    session::Session,
};
use crate::api::VERSION;

pub const PROVIDER: &str = "cluster.x-k8s.io/provider=infrastructure-byoh";

pub async fn run(global: Global, client_only: bool) -> Result<()> {
    let (format, mut manager) = (global.output, None);
    if !client_only {
        let asked = async { manager_image(&Session::open(global)?).await };
        manager = asked.await.inspect_err(|error| warn(format!("{error:#}"))).ok().flatten();
    }
    output::print(match format {
        Format::Table => {
            format!("byohctl: {VERSION}\n{}", manager.map(|image| format!("Manager: {image}")).unwrap_or_default())
        }
        format => output::serialize(&json!({"clientVersion": VERSION, "managerImage": manager}), format)?,
    })
}

pub async fn manager_image(session: &Session) -> Result<Option<String>> {
    let listed = Api::<Deployment>::all(session.client.clone()).list(&ListParams::default().labels(PROVIDER)).await;
    let mut deployments = listed.to("find the manager")?.into_iter();
    Ok(deployments.find_map(|it| it.spec?.template.spec?.containers.into_iter().next()?.image))
}
