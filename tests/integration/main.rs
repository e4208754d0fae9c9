//! The integration tests: one program, which runs inside a lab (see `tests/lab`).
//!
//! A test is an `async fn() -> anyhow::Result<()>` that its module lists in `tests![..]`. Four kinds are ignored unless
//! asked for: those with `e2e` in their name or their module's, which `make e2e` runs; likewise those with
//! `release_check`, which try the files of a release; those with `shared_files`, which read `../shared` and which
//! `.ci/run` runs; and the module `vm`, which `make vm-test` runs.

use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::Result;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use tokio::runtime::Runtime;

use self::clusters::{exclusively, managed, second, shared, shared_with_old_core};

/// Lists a module's tests.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            vec![$(crate::trial(module_path!(), stringify!($test), || Box::pin($test()))),*]
        }
    };
}

/// Likewise for tests that take a management cluster. Each runs with certificates, and with ServiceAccounts.
macro_rules! tests_for_both_credentials {
    ($($test:ident),* $(,)?) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            vec![$(
                crate::trial(module_path!(), stringify!($test), || Box::pin(async { $test(crate::shared().await?).await })),
                crate::trial(module_path!(), concat!(stringify!($test), "_with_service_accounts"), || {
                    Box::pin(async { $test(crate::managed().await?).await })
                }),
            )*]
        }
    };
}

mod accidents;
mod admission;
mod bootstrap;
mod chaos;
mod claims;
mod cleanup;
mod clusterctl;
mod clusters;
mod commands;
mod credentials;
mod ctl;
mod e2e;
mod enrollment;
mod fleet;
mod flow_control;
mod helm;
mod identity;
mod idle;
mod in_place;
mod in_pods;
mod install;
mod isolation;
mod kubeconfigs;
mod lab;
mod leftovers;
mod legacy;
mod manager;
mod manual;
mod monitoring;
mod moving;
mod networks;
mod outage;
mod packages;
mod preflight;
mod proxy;
mod real_cluster;
mod release;
mod scheduling;
mod service_accounts;
mod settings;
mod shared_files;
mod sources;
mod support;
mod templates;
mod third_party;
mod times;
mod tunnel;
mod vm;

const MODULES: &[fn() -> Vec<Trial>] = &[
    accidents::tests,
    admission::tests,
    bootstrap::tests,
    chaos::tests,
    chaos::watcher::tests,
    claims::tests,
    cleanup::tests,
    clusterctl::tests,
    commands::tests,
    credentials::tests,
    ctl::tests,
    e2e::tests,
    enrollment::tests,
    fleet::tests,
    flow_control::tests,
    helm::tests,
    identity::tests,
    idle::tests,
    in_place::tests,
    in_pods::tests,
    install::tests,
    isolation::tests,
    kubeconfigs::tests,
    lab::tests,
    leftovers::tests,
    legacy::tests,
    manager::tests,
    manual::tests,
    monitoring::tests,
    moving::tests,
    networks::tests,
    outage::tests,
    packages::tests,
    preflight::tests,
    real_cluster::tests,
    release::tests,
    scheduling::tests,
    service_accounts::tests,
    settings::tests,
    shared_files::tests,
    sources::tests,
    templates::tests,
    third_party::tests,
    vm::tests,
];

/// Tests mostly wait, so more of them run at once than a small machine has cores.
const TESTS_AT_ONCE: usize = 11;
/// These take longest, and would otherwise run on by themselves at the end.
const FIRST: [&str; 5] = ["real_cluster::", "scheduling::zones::", "sources::", "templates::", "third_party::"];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(TESTS_AT_ONCE);
    let mut trials: Vec<_> = MODULES.iter().flat_map(|module| module()).collect();
    trials.sort_by_key(|trial| !FIRST.iter().any(|module| trial.name().starts_with(module)));
    // The runner takes one filter. Commas make it several.
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| filters.split(',').any(|filter| trial.name().contains(filter)));
    }
    let is_run = |trial| !arguments.is_filtered_out(trial) && !arguments.is_ignored(trial);
    if !arguments.list && trials.iter().any(is_run) {
        byoh_lab::enter();
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    times::report();
    conclusion.exit_code()
}

fn trial(module: &str, name: &str, test: fn() -> LocalBoxFuture<'static, Result<()>>) -> Trial {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("starting tokio"));
    let name = format!("{}::{name}", module.trim_start_matches("integration::"));
    let ignored = ["e2e", "shared_files", "release_check", "vm::"].iter().any(|kind| name.contains(kind));
    let label = name.clone();
    let run = move || {
        let outcome = times::timed(&label, || RUNTIME.block_on(test()));
        RUNTIME.block_on(clusters::pause_leftovers());
        // The runner shows failures only at the end, which may be many minutes away.
        let outcome = outcome.inspect_err(|error| eprintln!("{label} fails: {error:#}"));
        outcome.map_err(|error| format!("{error:#}\nlogs: {}", byoh_lab::logs().display()).into())
    };
    Trial::test(name, run).with_ignored_flag(ignored)
}
