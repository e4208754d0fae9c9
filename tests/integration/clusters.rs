//! The management clusters that tests share. Starting one costs more than most tests do, so use these where you can.

use std::cell::RefCell;

use anyhow::{Result, anyhow};
use byoh_lab::{Management, Options, api};
use kube::ResourceExt;
use kube::api::Patch;
use serde_json::json;
use tokio::sync::{Mutex, OnceCell};

use crate::support::CORE;

static SHARED: OnceCell<Result<Management>> = OnceCell::const_new();
static SECOND: OnceCell<Result<Management>> = OnceCell::const_new();
static MANAGED: OnceCell<Result<Management>> = OnceCell::const_new();
static OLD: OnceCell<Result<Management>> = OnceCell::const_new();
static EXCLUSIVE: Mutex<Option<Management>> = Mutex::const_new(None);

thread_local! {
    /// The server and the name of each namespace that this thread's test has made.
    static NAMESPACES: RefCell<Vec<(String, String)>> = RefCell::default();
}

/// The management cluster of all tests that keep to a namespace of their own, and leave the manager running.
pub async fn shared() -> Result<&'static Management> {
    let manager_args = vec!["--host-offline-after=15s".into(), "--release-timeout=20s".into()];
    start_once(&SHARED, Options { manager_args, ..Options::default() }).await
}

/// The target of moves. Its releases never time out, it enrolls v0.5.0's agents, and it can upgrade in place.
pub async fn second() -> Result<&'static Management> {
    let flags = ["--host-offline-after=15s", "--release-timeout=24h", "--enroll-legacy-agents"];
    start_once(
        &SECOND,
        Options { manager_args: flags.map(String::from).into(), in_place_gates: true, ..Options::default() },
    )
    .await
}

/// Like EKS, so its hosts have ServiceAccounts.
pub async fn managed() -> Result<&'static Management> {
    let manager_args = vec!["--host-offline-after=15s".into()];
    start_once(&MANAGED, Options { manager_args, managed: true, ..Options::default() }).await
}

/// With a Cluster API that serves only v1beta1, and with the providers in another namespace than their default.
pub async fn shared_with_old_core() -> Result<&'static Management> {
    start_once(&OLD, Options { old_core: true, target_namespace: Some("elsewhere".into()), ..Options::default() }).await
}

async fn start_once(cell: &'static OnceCell<Result<Management>>, options: Options) -> Result<&'static Management> {
    let started = cell.get_or_init(|| Management::start(options)).await;
    started.as_ref().map_err(|error| anyhow!("a shared management cluster did not start: {error:#}"))
}

/// Runs a test that restarts or reconfigures the manager, one at a time. The manager starts with its default flags and
/// an empty log. Other namespaces may have objects of earlier tests. The test must remove the replicas that it adds.
pub async fn exclusively(test: impl AsyncFnOnce(&Management) -> Result<()>) -> Result<()> {
    let mut slot = EXCLUSIVE.lock().await;
    // A cluster whose test has failed is not used again.
    let management = match slot.take() {
        Some(management) => management,
        None => Management::start(Options { manager_stopped: true, ..Options::default() }).await?,
    };
    management.manager().restart_with_empty_log(&[]).await?;
    test(&management).await?;
    *slot = Some(management);
    Ok(())
}

pub fn note_namespace(management: &Management, namespace: &str) {
    NAMESPACES.with_borrow_mut(|all| all.push((management.server().into(), namespace.into())));
}

/// Pauses the Clusters that a test has left in the shared management clusters. Cluster API would work on them for ever.
pub async fn pause_leftovers() {
    for (server, namespace) in NAMESPACES.take() {
        let mut started = [&SHARED, &SECOND, &MANAGED, &OLD].into_iter().filter_map(|cell| cell.get()?.as_ref().ok());
        let Some(management) = started.find(|management| management.server() == server) else { continue };
        let clusters = api(&management.client(), CORE, "Cluster", Some(&namespace));
        let pause = Patch::Merge(json!({"spec": {"paused": true}}));
        // They may be going away.
        for cluster in clusters.list_metadata(&Default::default()).await.into_iter().flatten() {
            let _ = clusters.patch_metadata(&cluster.name_any(), &Default::default(), &pause).await;
        }
    }
}
