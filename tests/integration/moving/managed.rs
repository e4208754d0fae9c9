//! Between a management cluster whose hosts have certificates, and one whose hosts have ServiceAccounts.

use anyhow::{Result, ensure};

use super::{Pair, add_machine, ensure_untouched, until_agent, until_settled};
use crate::ctl::ends;
use crate::support::{SKIP, condition};

tests![a_cluster_moves_to_a_managed_cluster_and_back_with_no_login];

async fn a_cluster_moves_to_a_managed_cluster_and_back_with_no_login() -> Result<()> {
    let pair = Pair::between(futures::try_join!(crate::shared(), crate::managed())?, "managed").await?;
    let (node, away) = (pair.cluster("a").await?, pair.source.host(&[SKIP]).await?);
    pair.byohctl(&["move", "--clusters=a", "--free-hosts"]).ok().await?;
    until_settled(&pair.target, "a").await?;
    until_agent(&pair.target, &node, "Provisioned").await?;
    until_agent(&pair.target, &away, "Available").await?;
    ensure!(!node.read("/root/.byoh/config").await?.contains("client-certificate-data"));

    let back = pair.reversed();
    let (witness, managed) = (back.source.host(&[SKIP]).await?, &back.source);
    let account_of = async |name| {
        let binding = managed.get("RoleBinding", &format!("byoh-host-{name}")).await?;
        anyhow::Ok(crate::support::text(&binding["subjects"][1]["name"]).to_owned())
    };
    let witness_account = account_of(&witness.name).await?;
    away.agent().stop().await?;
    managed.until("ByoHost", &away.name, "is offline", |it| condition(it, "Online")["status"] == "False").await?;
    ends(back.byohctl(&["handover", &node.name, &away.name]).await?, 5, "1 of 2 hosts hold the handover")?;
    back.clusterctl_move().await?;
    until_settled(&back.target, "a").await?;
    until_agent(&back.target, &node, "Provisioned").await?;

    // The account of a host with no handover goes. That of the one which was offline must stay until it has returned.
    let gone = ["wait", "--for=delete", "serviceaccount", &witness_account, "-n=byoh-system-hosts", "--timeout=2m"];
    managed.management.kubectl(&gone).ok().await?;
    away.start_again().await?;
    until_agent(&back.target, &away, "Available").await?;
    add_machine(&back.target, "a", "second").await?;
    ensure!(node.read("/root/.byoh/config").await?.contains("client-certificate-data"));
    ensure_untouched(&node)
}
