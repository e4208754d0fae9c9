//! What a node is promised to have, and the labels that it gets.

use anyhow::Result;
use serde_json::{Value, json};

use super::{host, label, machine};
use crate::support::{Site, text};

tests![a_template_reports_what_its_hosts_have, chosen_labels_follow_the_host_to_its_node];

async fn a_template_reports_what_its_hosts_have() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "capacity").await?;
    let wishes = json!({"selector": {"matchLabels": {"pool": "a"}}, "minResources": {"memory": "1Mi"}});
    site.apply("ByoMachineTemplate", "t", json!({"spec": {"template": {"spec": wishes}}})).await?;
    let until_status = async |status: Value| {
        site.until("ByoMachineTemplate", "t", &format!("reports {status}"), |it| it["status"] == status).await.map(drop)
    };
    until_status(json!({"capacity": {"memory": "1024Ki"}, "nodeInfo": {"operatingSystem": "linux"}})).await?;

    let member = host(&site, "host", "pool=a").await?;
    let reported = site.get("ByoHost", &member.name).await?["status"].take();
    let mut capacity = reported["capacity"].clone();
    capacity["cpu"] = json!(capacity["cpu"].to_string().trim_matches('"'));
    let node_info = json!({"architecture": text(&reported["hostinfo"]["architecture"]), "operatingSystem": "linux"});
    until_status(json!({"capacity": capacity, "nodeInfo": node_info})).await
}

async fn chosen_labels_follow_the_host_to_its_node() -> Result<()> {
    let site = Site::new("node-labels").await?;
    let member = host(&site, "host", "example.org/rack=1,private=yes").await?;
    label(&site, &member.name, json!({"disk": "ssd"})).await?;
    machine(&site, "m", json!({"nodeLabelsFromHost": ["example.org/rack", "disk", "gpu"]}), json!({})).await?;
    site.until_running("m").await?;
    let labels = json!({"kubernetes.io/os": "linux", "example.org/rack": "1", "disk": "ssd"});
    assert_eq!(site.get("Node", &member.name).await?["metadata"]["labels"], labels);

    let until_labels = async |labels: Value| {
        site.until("Node", &member.name, &format!("has {labels}"), |node| node["metadata"]["labels"] == labels).await
    };
    label(&site, &member.name, json!({"example.org/rack": "2", "disk": null, "gpu": "yes"})).await?;
    until_labels(json!({"kubernetes.io/os": "linux", "example.org/rack": "2", "gpu": "yes"})).await?;
    site.patch("ByoMachine", "m", json!({"spec": {"nodeLabelsFromHost": null}})).await?;
    until_labels(json!({"kubernetes.io/os": "linux"})).await.map(drop)
}
