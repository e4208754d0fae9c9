//! Fresh evidence that a Machine's host is up. Every condition lags behind a power cut by a minute or more.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{TryStreamExt, future::join_all};
use k8s_openapi::api::coordination::v1::Lease;

use crate::{
    api::{Object, core::Machine, names},
    ctl::{
        output::{remark, warn},
        session::Session,
        wait,
    },
};

/// For how long an answer is used again, as when nobody had to be asked in between.
const MAX_AGE: Duration = Duration::from_secs(10);

/// By Machine: whether its host was silent, and when.
#[derive(Default)]
pub struct Heartbeats(HashMap<[String; 2], (bool, Instant)>);

impl Heartbeats {
    /// Waits for the next heartbeat of each Machine's host, and returns the Machines for which none came.
    pub async fn silent<'a>(&mut self, session: &Session, machines: &'a [Machine]) -> Vec<&'a str> {
        let key = |machine: &Machine| [machine.ns(), machine.name()].map(str::to_owned);
        self.0.retain(|_, (_, heard)| heard.elapsed() < MAX_AGE);
        let unknown: Vec<_> = machines.iter().filter(|machine| !self.0.contains_key(&key(machine))).collect();
        if !unknown.is_empty() {
            remark("Waiting for a heartbeat from each control-plane host");
        }
        for (machine, answer) in unknown.iter().zip(join_all(unknown.iter().map(|it| is_silent(session, it))).await) {
            let answer = answer.inspect_err(|error| {
                warn(format!("going by Machine {}'s conditions alone: {error:#}", machine.name()))
            });
            self.0.insert(key(machine), (answer.unwrap_or(false), Instant::now()));
        }
        machines
            .iter()
            .filter(|machine| self.0.get(&key(machine)).is_some_and(|(silent, _)| *silent))
            .map(Object::name)
            .collect()
    }
}

/// It compares no times, so no clock has to be right. A host without a Lease has an agent that sends no heartbeats.
async fn is_silent(session: &Session, machine: &Machine) -> Result<bool> {
    let Some(host) = names::host_of_provider_id(&machine.spec.provider_id) else { return Ok(false) };
    let mut leases = wait::follow(session.api::<Lease>(machine.ns()), &names::access_name(host));
    let Some(first) = leases.try_next().await?.flatten().and_then(|lease| lease.spec) else { return Ok(false) };
    let renewal = async {
        while let Some(lease) = leases.try_next().await? {
            if lease.and_then(|lease| lease.spec).is_some_and(|spec| spec.renew_time != first.renew_time) {
                break;
            }
        }
        Ok(false)
    };
    // An agent renews at least three times in the Lease's duration.
    let seconds = first.lease_duration_seconds.unwrap_or(90).unsigned_abs() / 2 + 1;
    wait::within(Duration::from_secs(seconds.into()), renewal).await.unwrap_or(Ok(true))
}
