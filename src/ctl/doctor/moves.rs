//! Moves that were interrupted, which leave their cluster paused.

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;

use super::{Finding, Level};
use crate::{
    api::{
        Object,
        moving::{MoveRecord, MoveStage},
        names,
    },
    ctl::session::{self, Session},
};

pub async fn check(session: &Session) -> Vec<Finding> {
    let scope = session.scope().filter(|_| session.namespace_is_chosen);
    let leases: Vec<Lease> =
        match session::list(&session.api_in(scope), ListParams::default().labels(names::MOVE_RECORD)).await {
            Ok(leases) => leases,
            Err(error) => return vec![Finding::of("Moves", Err(error))],
        };
    let unfinished = |lease: &Lease| {
        let record = MoveRecord::read(lease).filter(|record| record.stage != MoveStage::Moved)?;
        let message = format!(
            "it is at stage {:?} on the way to {}. Unless byohctl is still running, finish it, or add --rollback",
            record.stage, record.target
        );
        let next = format!("byohctl move {} -n {} --to-kubeconfig FILE", record.flag(), lease.ns());
        Some(Finding::of(format!("The move of {}", record.title()), Ok(Level::Problem.says(message).next(next))))
    };
    leases.iter().filter_map(unfinished).collect()
}
