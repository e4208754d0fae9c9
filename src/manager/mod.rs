//! The manager: one controller per kind, and the admission webhooks.
//!
//! It stays correct with a stale cache, a crash between any two writes, or a second manager that believes it is the
//! leader. Imports point downwards in this list, and `tests::layers` keeps them so:
//!
//! | Module | Job |
//! |---|---|
//! | this file, `watches`, `flags` | Start-up, and which change enqueues which object |
//! | `controllers` | One module per kind: observe, decide, apply |
//! | `webhook`, `extension` | Admission; Cluster API's runtime hooks |
//! | `legacy` | All that exists only for v0.5.0's hosts |
//! | `scheduler`, `workload`, `rollout` | Which host a machine gets; Nodes and drains in workload clusters; what Cluster API is rolling out |
//! | `runtime` | Caches, queues, patches, Events and leader election, for any kind |

pub(crate) mod controllers;
mod extension;
mod flags;
mod legacy;
mod rollout;
pub(crate) mod runtime;
pub(crate) mod scheduler;
mod watches;
mod webhook;
pub(crate) mod workload;

use std::{process::ExitCode, sync::Arc};

use anyhow::Context as _;
use axum::{Router, routing::get};
use kube::{Client, Config};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use self::{
    controllers::{Context, Metrics},
    flags::Flags,
    runtime::LeaderElection,
};
use crate::{
    api::core::CoreVersion,
    client::{self, Backoff},
    daemon,
};

pub fn main() -> ExitCode {
    let flags = Flags::read(std::env::args_os()).unwrap_or_else(|error| error.exit());
    daemon::start_logging(&flags.log);
    client::install_crypto();
    daemon::exit("byoh-controller-manager", run(flags))
}

#[tokio::main(worker_threads = 2)]
async fn run(flags: Flags) -> anyhow::Result<()> {
    let shutdown = daemon::shutdown_signal()?;
    if !flags.ignored.is_empty() {
        tracing::warn!("these flags have no effect on this manager: {}", flags.ignored.join(", "));
    }
    let config = management_cluster(&flags).context("no usable management cluster; set KUBECONFIG")?;
    let lease_namespace = flags.leader_election_namespace.clone().unwrap_or(config.default_namespace.clone());
    let client = client::connect(config)?;

    let mut registry = daemon::new_registry();
    let metrics = Metrics::register(&mut registry);
    // Every replica serves the webhooks. They outlive the controllers, whose last writes pass through them.
    let webhooks = webhook::start(
        client.clone(),
        extension::routes(client.clone()),
        flags.webhook_port,
        &flags.webhook_cert_dir,
        &mut registry,
    )
    .await?;
    serve_probes_and_metrics(&flags, registry).await?;
    tracing::info!(version = crate::api::VERSION, "serving webhooks on port {}", flags.webhook_port);

    if flags.leader_elect {
        let mut election = LeaderElection::new(client.clone(), &lease_namespace);
        while shutdown.run_until_cancelled(election.acquire()).await.is_some() {
            tokio::select! {
                outcome = run_controllers(client.clone(), &flags, &metrics, &shutdown) => {
                    election.release().await;
                    outcome?;
                }
                () = election.renew() => tracing::warn!("lost the leader election Lease; standing by"),
            }
        }
    } else {
        run_controllers(client, &flags, &metrics, &shutdown).await?;
    }
    webhooks.stop().await;
    Ok(())
}

/// In controller-runtime's order: the flag, `$KUBECONFIG`, the pod's ServiceAccount, `~/.kube/config`.
fn management_cluster(flags: &Flags) -> anyhow::Result<Config> {
    let is_named = flags.kubeconfig.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
    match Config::incluster() {
        Ok(config) if !is_named => Ok(config),
        _ => client::kubeconfig::load(flags.kubeconfig.as_deref(), None),
    }
}

async fn serve_probes_and_metrics(flags: &Flags, registry: Registry) -> anyhow::Result<()> {
    let probes = Router::new().route("/healthz", get("ok")).route("/readyz", get("ok"));
    for (flag, address, routes) in [
        ("--metrics-addr", flags.metrics_address(), daemon::metrics_routes(registry)),
        ("--health-probe-bind-address", &flags.health_probe_bind_address, probes),
    ] {
        address
            .serve(routes)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))?;
    }
    Ok(())
}

/// Runs until shutdown, and lets the reconciles in progress finish. Dropping it ends them at once.
async fn run_controllers(
    client: Client,
    flags: &Flags,
    metrics: &Metrics,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    let leading = metrics.lead();
    let Some(core) = shutdown.run_until_cancelled(wait_for_cluster_api(&client)).await else { return Ok(()) };
    let ctx = Arc::new(Context::new(client, flags.settings(), core, metrics.durations.clone()));
    let _tasks = ctx.tasks.cancel_on_drop();
    let Some(prepared) = shutdown.run_until_cancelled(prepare_credentials(&ctx)).await else { return Ok(()) };
    prepared?;
    let run = async {
        if shutdown.run_until_cancelled(watches::start(&ctx)).await.is_some() {
            leading.publish(ctx.fleet_metrics.clone());
            tracing::info!(cluster_api = core.as_str(), "reconciling");
            controllers::run(&ctx, &metrics.queues, shutdown).await;
        }
    };
    tokio::select! {
        () = run => Ok(()),
        task = ctx.tasks.failure() => anyhow::bail!("internal error: {task} has ended"),
    }
}

async fn prepare_credentials(ctx: &Context) -> runtime::Result<()> {
    let mut backoff = Backoff::for_requests();
    loop {
        match controllers::credentials::prepare(ctx).await {
            Err(error @ runtime::Error::Request { .. }) => tracing::warn!("{error}"),
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}

async fn wait_for_cluster_api(client: &Client) -> CoreVersion {
    let mut backoff = Backoff::for_requests();
    loop {
        match client::core_version(client).await {
            Ok(Some(version)) => return version,
            Ok(None) => tracing::warn!("waiting for Cluster API to be installed; run `clusterctl init`"),
            Err(error) => tracing::warn!("cannot reach the management cluster: {}", client::describe(&error)),
        }
        backoff.wait().await;
    }
}
