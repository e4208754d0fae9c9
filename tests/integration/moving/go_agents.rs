//! v0.5.0's agents take no handover, and enroll anew in the target.

use anyhow::Result;
use byoh_lab::{eventually, unique};
use serde_json::json;

use super::{Pair, add_machine, until_settled};
use crate::legacy::go_agent::GoAgent;
use crate::support::Site;

tests![a_node_moves_and_is_released_in_the_target, a_token_gives_no_name_that_is_taken];

async fn a_node_moves_and_is_released_in_the_target() -> Result<()> {
    let pair = Pair::new("go-move").await?;
    let (source, target) = (&pair.source, &pair.target);
    source.add_cluster("blue", &source.management.kubeconfig_for("workload", Some("system:masters"))?).await?;
    let agent = GoAgent::adopted(source, true).await?;
    futures::try_join!(add_machine(source, "blue", "blue"), agent.until_phase("Provisioned"))?;
    source.patch("Machine", "blue", json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}})).await?;

    let refusal = pair.byohctl(&["move", "--clusters=blue", "--yes"]).await?.stderr;
    assert!(refusal.contains("takes no handover") && refusal.contains("--no-handover"), "{refusal}");
    pair.byohctl(&["move", "--clusters=blue", "--yes", "--no-handover"]).ok().await?;
    until_settled(target, "blue").await?;

    let moved = GoAgent { is_node: true.into(), ..GoAgent::enroll(target, &agent.name).await? };
    moved.start().await?;
    moved.until_running("blue").await?;
    assert_eq!(*moved.ran.borrow(), [] as [&str; 0]);
    moved.release("blue").await?;
    assert_eq!(*moved.ran.borrow(), ["reset"]);
    Ok(())
}

async fn a_token_gives_no_name_that_is_taken() -> Result<()> {
    let management = crate::second().await?;
    let (site, other) = futures::try_join!(Site::empty(management, "go-enroll"), Site::empty(management, "go-enroll"))?;
    let agent = GoAgent::enroll(&site, &unique("go")).await?;
    agent.start().await?;
    agent.until_phase("Available").await?;

    let ours = site.host(&[]).await?;
    for (site, name, why) in [
        (&site, &agent.name, "byohctl host approve"),
        (&other, &agent.name, "another namespace"),
        (&site, &ours.name, "newer agent"),
    ] {
        let answer = GoAgent::enroll(site, name).await.err().map(|error| error.to_string()).unwrap_or_default();
        assert!(answer.contains(why), "{name}: {answer}");
    }
    management.byohctl(&["host", "approve", &agent.name, "--yes", "-n", &site.namespace]).ok().await?;
    eventually("the first agent still works", async || agent.start().await).await
}
