//! Asking a host's agent a question, and `host logs`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::TryStreamExt;
use serde_json::json;

use super::{
    args::{Hosts, LogsArgs},
    failure::{Exit, Request},
    hosts,
    output::{self, remark},
    session::Session,
    wait,
};
use crate::{
    api::{
        Object,
        host::{ByoHost, Feature},
        query::{LogUnit, Logs, Query, Question},
    },
    client::{Backoff, Diagnose, merge_patch},
};

const TIMEOUT: Duration = Duration::from_secs(60);
/// How often to wait for another asker, who may have been killed.
const TURNS_TO_WAIT: usize = 6;

pub async fn logs(session: &Session, args: &LogsArgs) -> Result<()> {
    for found in hosts::find(session, &Hosts { names: vec![args.name.clone()], selector: None }).await? {
        let lines = args.tail.unwrap_or(default_lines(args.unit));
        match read_log(session, &found.host, args.unit, lines).await? {
            text if text.is_empty() => remark(format!("{} has no log of {}.", args.name, <&str>::from(args.unit))),
            text => output::print(text)?,
        }
    }
    Ok(())
}

pub fn default_lines(unit: LogUnit) -> i32 {
    if unit == LogUnit::Bootstrap { crate::api::query::MAX_LINES } else { 1000 }
}

pub async fn read_log(session: &Session, host: &ByoHost, unit: LogUnit, lines: i32) -> Result<String> {
    let logs = Some(Logs { unit: <&str>::from(unit).into(), lines });
    ask(session, host, Question { logs, ..Question::default() }).await
}

pub async fn ask(session: &Session, host: &ByoHost, question: Question) -> Result<String> {
    let name = host.name();
    if !host.declares(Feature::Queries) {
        let why = if host.has_reported() { "is too old to answer. Upgrade it" } else { "has not reported" };
        bail!("the agent of {name} {why}");
    } else if hosts::is_offline(host) {
        bail!("{name} is offline, so its agent cannot answer");
    }
    let (query, key) = Query::new(question).context("the operating system's random number generator failed")?;
    let answered = async {
        let mut states = hosts::follow(session, &write(session, host, &query).await?);
        while let Some(Some(found)) = states.try_next().await? {
            if let Some(answer) = found.host.status.answer.filter(|answer| answer.id == query.id) {
                return Ok(answer);
            } else if found.host.spec.query.is_none_or(|it| it.id != query.id) {
                bail!("someone else has asked {name} meanwhile; try again");
            }
        }
        bail!("{name} was deleted")
    };
    let answer = wait::within(TIMEOUT, answered).await;
    withdraw(session, host, &query.id).await;
    let answer = answer.ok_or_else(|| Exit::TimedOut.because(format!("{name} has not answered within a minute")))??;
    key.open(&answer).map_err(|cause| anyhow!("{name} gives no answer: {cause}"))
}

async fn write(session: &Session, host: &ByoHost, query: &Query) -> Result<ByoHost> {
    let (mut backoff, mut turns) = (Backoff::new(Duration::from_millis(200), Duration::from_secs(2)), 0);
    loop {
        let host = hosts::reread(session, host).await?.host;
        turns += 1;
        if host.spec.query.is_none() || turns > TURNS_TO_WAIT {
            let change = merge_patch(&json!(host.spec.query), &json!(query));
            let patch =
                json!({"metadata": {"resourceVersion": host.metadata.resource_version}, "spec": {"query": change}});
            match hosts::patch(session, &host, patch).await {
                Err(error) if error.is_conflict() => {}
                written => return written.map(|_| host.clone()).to(format!("ask {}", host.name())),
            }
        }
        backoff.wait().await;
    }
}

/// A query that stays does no harm: the agent removes its answer by itself.
async fn withdraw(session: &Session, host: &ByoHost, id: &str) {
    while let Ok(found) = hosts::reread(session, host).await
        && found.host.spec.query.is_some_and(|query| query.id == id)
    {
        let patch =
            json!({"metadata": {"resourceVersion": found.host.metadata.resource_version}, "spec": {"query": null}});
        if !hosts::patch(session, host, patch).await.is_err_and(|error| error.is_conflict()) {
            return;
        }
    }
}
