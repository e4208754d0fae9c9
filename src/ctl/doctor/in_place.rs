//! Can upgrades in place work? Nothing is said of an installation that does not use them.

use kube::api::ListParams;

use super::{Finding, Level};
use crate::{
    api::{Object, cluster::ByoCluster, names::EXTENSION_CONFIG},
    ctl::{
        in_place,
        session::{self, Session},
    },
};

const SUBJECT: &str = "In-place upgrades";

pub async fn check(session: &Session) -> Vec<Finding> {
    // The check of the ByoClusters reports a failure to list them.
    let scope = session.scope().filter(|_| session.namespace_is_chosen);
    let clusters = session::list(&session.api_in::<ByoCluster>(scope), ListParams::default()).await.unwrap_or_default();
    let user = clusters.iter().find(|cluster| cluster.spec.upgrades_in_place());
    match judge(session, user).await {
        Ok(findings) => findings.into_iter().map(|finding| Finding::of(SUBJECT, Ok(finding))).collect(),
        Err(error) => user.map(|_| Finding::of(SUBJECT, Err(error))).into_iter().collect(),
    }
}

async fn judge(session: &Session, user: Option<&ByoCluster>) -> kube::Result<Vec<Finding>> {
    let all = in_place::list_extensions(session).await?;
    let ours = all.iter().find(|extension| extension.name() == EXTENSION_CONFIG);
    let mut findings = match (ours.map(in_place::check_discovery), user) {
        (None, None) => return Ok(Vec::new()),
        (None, Some(cluster)) => {
            let message =
                format!("ByoCluster {}/{} wants them, but they are not enabled", cluster.ns(), cluster.name());
            vec![Level::Problem.says(message).next("byohctl in-place enable")]
        }
        (Some(Ok(())), _) => vec![Level::Ok.says("Cluster API has discovered the hooks")],
        (Some(Err(cause)), _) => vec![Level::Problem.says(format!(
            "the hooks are not discovered, and Cluster API cannot restart until they are: {cause}. Bring the manager \
             back, or run `byohctl in-place disable`"
        ))],
    };
    findings.extend(in_place::check_feature_gates(session).await?.map(|remedy| Level::Problem.says(remedy)));
    for (rival, overlaps) in
        ours.iter().flat_map(|ours| in_place::rivals(&all, &ours.data["spec"]["namespaceSelector"]))
    {
        let message =
            format!("ExtensionConfig {rival} serves the same hooks. Rollouts stop in each namespace that both select");
        findings.push(if overlaps { Level::Problem } else { Level::Note }.says(message));
    }
    Ok(findings)
}
