//! The manager: one reconciler per kind, the certificate approver, and the admission webhooks.
//!
//! Watches wake it and nothing polls. It stays correct with a stale cache, a crash between any two writes, or a
//! second manager that believes it leads.

mod approver;
mod cache;
mod census;
mod cluster;
mod context;
mod events;
mod flags;
mod host;
mod installer_config;
mod leader;
mod legacy;
mod liveness;
mod machine;
mod metrics;
mod moved;
mod pool;
mod queue;
mod schedule;
mod template;
mod token;
mod voucher;
mod watches;
mod webhook;
mod workload;
mod writes;

use std::{process::ExitCode, sync::Arc};

use anyhow::Context as _;
use axum::{Router, routing::get};
use kube::{Client, Config, config::Kubeconfig};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use self::{context::Context, flags::Flags, leader::Election, metrics::Metrics};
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
    let config = management_cluster(&flags).await.context("no usable management cluster; set KUBECONFIG")?;
    let lease_namespace = flags.leader_election_namespace.clone().unwrap_or(config.default_namespace.clone());
    let client = client::connect(config)?;

    let mut registry = daemon::new_registry();
    let metrics = Metrics::register(&mut registry);
    // Every replica serves the webhooks. They outlive the reconcilers, whose last writes pass through them.
    let webhooks = webhook::start(client.clone(), &flags, &mut registry).await?;
    serve_probes_and_metrics(&flags, registry).await?;
    tracing::info!(version = crate::api::VERSION, "serving webhooks on port {}", flags.webhook_port);

    let flags = Arc::new(flags);
    if flags.leader_elect {
        let mut election = Election::new(client.clone(), &lease_namespace);
        while shutdown.run_until_cancelled(election.win()).await.is_some() {
            tokio::select! {
                () = reconcile(client.clone(), flags.clone(), &metrics, &shutdown) => election.resign().await,
                () = election.hold() => tracing::warn!("lost the leader's Lease; standing by"),
            }
        }
    } else {
        reconcile(client, flags, &metrics, &shutdown).await;
    }
    webhooks.stop().await;
    Ok(())
}

async fn management_cluster(flags: &Flags) -> anyhow::Result<Config> {
    let kubeconfig = match &flags.kubeconfig {
        Some(path) => Some(Kubeconfig::read_from(path)),
        None if std::env::var_os("KUBECONFIG").is_some() => Some(Kubeconfig::read()),
        None => None,
    };
    let kubeconfig = match kubeconfig {
        Some(kubeconfig) => kubeconfig,
        None => match Config::incluster() {
            Ok(config) => return Ok(config),
            Err(_) => Kubeconfig::read(),
        },
    };
    let kubeconfig = kubeconfig.map_err(client::kubeconfig::Error::from)?;
    Ok(client::kubeconfig::config(kubeconfig).await?)
}

async fn serve_probes_and_metrics(flags: &Flags, registry: Registry) -> anyhow::Result<()> {
    let probes = Router::new().route("/healthz", get("ok")).route("/readyz", get("ok"));
    for (flag, address, routes) in [
        ("--metrics-addr", &flags.metrics_addr, daemon::metrics_routes(registry)),
        ("--health-probe-bind-address", &flags.health_probe_bind_address, probes),
    ] {
        address
            .serve(routes)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))?;
    }
    Ok(())
}

/// Runs the reconcilers until shutdown, and lets the passes that have begun finish. Dropping it ends them at once.
async fn reconcile(client: Client, flags: Arc<Flags>, metrics: &Metrics, shutdown: &CancellationToken) {
    let leading = metrics.lead();
    let Some(core) = shutdown.run_until_cancelled(wait_for_cluster_api(&client)).await else { return };
    let ctx = Arc::new(Context::new(client, flags, core));
    let _end_of_term = ctx.term.clone().drop_guard();
    if shutdown.run_until_cancelled(watches::start(&ctx)).await.is_none() {
        return;
    }
    leading.publish(ctx.census.clone());
    tracing::info!(cluster_api = core.as_str(), "reconciling");
    let (queues, durations, metrics) = (&ctx.queues, &metrics.durations, &metrics.passes);
    tokio::join!(
        queues.machines.run(16, |key| machine::reconcile(ctx.clone(), key, durations.clone()), metrics, shutdown),
        queues.hosts.run(8, |key| host::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.clusters.run(2, |key| cluster::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.templates.run(1, |key| template::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.tokens.run(2, |key| token::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.installer_configs.run(8, |key| installer_config::reconcile(ctx.clone(), key), metrics, shutdown),
        queues.requests.run(4, |key| approver::reconcile(ctx.clone(), key), metrics, shutdown),
        shutdown.run_until_cancelled(watches::notice_silent_hosts(&ctx)),
        shutdown.run_until_cancelled(legacy::grants::close(&ctx)),
    );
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
