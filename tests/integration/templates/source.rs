//! The flavors without a ClusterClass come from one source.

use std::{env, fs};

use anyhow::{Result, ensure};
use byoh_lab::checkout;
use minijinja::{Environment, UndefinedBehavior, context};

tests![the_flavors_follow_their_source];

async fn the_flavors_follow_their_source() -> Result<()> {
    let source = fs::read_to_string(checkout("config/templates/source/cluster-template.yaml.j2"))?;
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    for flavor in ["default", "external-lb", "single-node", "air-gap", "compact"] {
        let path = format!("config/templates/cluster-template-{flavor}.yaml").replace("-default", "");
        let yaml = jinja.render_str(&source, context! {flavor})? + "\n";
        if env::var_os("BYOH_UPDATE").is_some() {
            fs::write(checkout(&path), &yaml)?;
        }
        ensure!(fs::read_to_string(checkout(&path))? == yaml, "{path} is stale: run `make templates`");
    }
    Ok(())
}
