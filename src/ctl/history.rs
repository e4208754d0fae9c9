//! `host history`.

use anyhow::Result;
use serde_json::json;

use super::{
    args::{Format, Hosts},
    hosts,
    output::{self, Columns, remark},
    session::Session,
};
use crate::api::history::{self, Entry};

pub async fn run(session: &Session, name: String) -> Result<()> {
    let found = hosts::find(session, &Hosts { names: vec![name.clone()], selector: None }).await?;
    let entries: Vec<_> = found.iter().flat_map(|found| history::entries(&found.host)).collect();
    if session.format != Format::Table {
        return output::print(output::serialize(&json!({"items": entries}), session.format)?);
    } else if entries.is_empty() {
        remark(format!("Nothing is recorded of {name} yet."));
        return Ok(());
    }
    let row = |Entry { time, action, outcome, cluster, machine, message, .. }| {
        vec![time.to_string(), action, outcome, cluster, machine, message]
    };
    let headings = ["TIME", "ACTION", "OUTCOME", "CLUSTER", "MACHINE", "MESSAGE"].map(String::from).to_vec();
    output::print(Columns::default().render([headings].into_iter().chain(entries.into_iter().map(row))))
}
