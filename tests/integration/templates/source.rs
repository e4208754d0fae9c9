//! The templates for both of Cluster API's contracts come from one source.

use std::fs;

use anyhow::Result;
use byoh_lab::checkout;
use minijinja::{Environment, UndefinedBehavior, context};

use crate::support::ensure_generated;

tests![the_templates_follow_their_source];

async fn the_templates_follow_their_source() -> Result<()> {
    let read = |name: &str| fs::read_to_string(checkout("config/templates/source").join(name));
    for (contract, directory) in [("v1beta2", "config/templates"), ("v1beta1", "config/templates/v1beta1")] {
        let mut jinja = Environment::new();
        jinja.set_undefined_behavior(UndefinedBehavior::Strict);
        jinja.add_global("contract", contract);
        jinja.add_template_owned("contract.j2", read("contract.j2")?)?;
        // Kamaji's provider has only the new contract.
        let flavors = ["default", "external-lb", "single-node", "air-gap", "compact", "kamaji"];
        for flavor in flavors.into_iter().filter(|flavor| contract == "v1beta2" || *flavor != "kamaji") {
            let yaml = jinja.render_str(&read("cluster-template.yaml.j2")?, context! {flavor})? + "\n";
            let path = format!("{directory}/cluster-template-{flavor}.yaml").replace("-default", "");
            ensure_generated(&path, &yaml, "templates")?;
        }
        for name in ["cluster-template-topology.yaml", "clusterclass-byoh.yaml"] {
            let yaml = jinja.render_str(&read(&format!("{name}.j2"))?, context! {})? + "\n";
            ensure_generated(&format!("{directory}/{name}"), &yaml, "templates")?;
        }
    }
    Ok(())
}
