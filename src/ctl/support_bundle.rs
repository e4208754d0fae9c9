//! `support-bundle`: one archive with what someone needs to look into a problem, and no secret.

use std::{fs::File, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde_json::{Value, json};
use strum::VariantArray;

use super::{
    args::{Format, Hosts, host_name, narrowing_selector},
    doctor,
    failure::Request,
    hosts,
    output::{self, remark, warn},
    query,
    session::{self, Session},
    version,
};
use crate::api::{Object, VERSION, host::ByoHost, names, query::LogUnit};

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(20);
const HOSTS_BY_DEFAULT: usize = 20;
const CONCURRENT_HOSTS: usize = 8;
/// Fields that hold a token, or commands that may have one in them, or a copy of those.
const PRIVATE_FIELDS: [&str; 5] = [
    "bootstrapKubeconfigData",
    "resetCommands",
    "uninstallationScript",
    "kubectl.kubernetes.io/last-applied-configuration",
    "answer",
];

#[derive(Debug, Args)]
pub struct BundleArgs {
    /// The hosts whose logs are gathered [default: up to 20, those that are not Ready first]
    #[arg(value_name = "HOST", value_parser = host_name)]
    names: Vec<String>,
    /// Gather the logs of the hosts with these labels
    #[arg(short = 'l', long, value_parser = narrowing_selector, conflicts_with = "names")]
    selector: Option<String>,
    /// The archive, which must not exist [default: byoh-support-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
}

/// A file's path in the archive, and its content or why it has none.
type Part = (String, Result<String>);

pub async fn run(session: &Session, args: BundleArgs) -> Result<()> {
    let directory = format!("byoh-support-{}", Timestamp::now().strftime("%Y%m%dT%H%M%SZ"));
    let path = args.file.unwrap_or_else(|| format!("{directory}.tar.gz").into());
    let cannot_write = || format!("cannot write {}; choose another file with --file", path.display());
    anyhow::ensure!(!path.exists(), "{} exists; choose another file with --file", path.display());
    // It is private, and has its name only once it is whole.
    let draft =
        tempfile::NamedTempFile::new_in(std::path::absolute(&path)?.with_file_name("")).with_context(cannot_write)?;
    let chosen = choose_hosts(session, Hosts { names: args.names, selector: args.selector }).await?;

    let (mut archive, mut missing) =
        (tar::Builder::new(GzEncoder::new(draft.as_file(), Compression::default())), Vec::new());
    let mut add = |(name, content): Part| match content {
        Ok(text) => append(&mut archive, &format!("{directory}/{name}"), &text).with_context(cannot_write),
        Err(error) => {
            missing.push(format!("{name}: {error:#}"));
            Ok(())
        }
    };
    let manager = version::manager_image(session).await.ok().flatten().unwrap_or("unknown".into());
    add(("version.txt".into(), Ok(format!("byohctl: {VERSION}\nManager: {manager}\n"))))?;
    add(("doctor.txt".into(), doctor::report(session, DOCTOR_TIMEOUT).await))?;
    for kind in doctor::KINDS {
        add((format!("objects/{kind}.yaml"), objects(session, kind).await))?;
    }
    let mut logs = stream::iter(&chosen).map(|host| logs_of(session, host)).buffered(CONCURRENT_HOSTS);
    while let Some(parts) = logs.next().await {
        parts.into_iter().try_for_each(&mut add)?;
    }
    if !missing.is_empty() {
        append(&mut archive, &format!("{directory}/missing.txt"), &(missing.join("\n") + "\n"))
            .with_context(cannot_write)?;
        warn(format!("{} parts are missing, as missing.txt lists. The first is {}", missing.len(), missing[0]));
    }
    archive.into_inner().and_then(GzEncoder::finish).and_then(File::sync_all).with_context(cannot_write)?;
    draft.persist_noclobber(&path).with_context(cannot_write)?;
    remark(
        "It has names, addresses and serial numbers. Logs are redacted by patterns, so read them before you share it.",
    );
    output::print(path.display().to_string())
}

fn append(archive: &mut tar::Builder<impl std::io::Write>, path: &str, text: &str) -> std::io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(0o600);
    header.set_mtime(Timestamp::now().as_second().unsigned_abs());
    archive.append_data(&mut header, path, text.as_bytes())
}

async fn choose_hosts(session: &Session, wanted: Hosts) -> Result<Vec<ByoHost>> {
    if !wanted.names.is_empty() || wanted.selector.is_some() {
        return Ok(hosts::find(session, &wanted).await?.into_iter().map(|found| found.host).collect());
    }
    let mut all: Vec<_> =
        hosts::list(session, ListParams::default()).await?.into_iter().map(|found| found.host).collect();
    all.sort_by_key(|host| {
        (hosts::is_offline(host), hosts::unready(&host.status.conditions).is_none(), host.holder().is_none())
    });
    if all.len() > HOSTS_BY_DEFAULT {
        remark(format!(
            "Gathering the logs of {HOSTS_BY_DEFAULT} of {} hosts. Name hosts, or give -l, for others.",
            all.len()
        ));
    }
    Ok(all.into_iter().take(HOSTS_BY_DEFAULT).collect())
}

async fn objects(session: &Session, kind: &str) -> Result<String> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(names::GROUP, "v1beta1", kind));
    let listed =
        session::list(&session.dynamic_api::<DynamicObject>(session.scope(), &resource), ListParams::default()).await;
    let mut list = json!({"apiVersion": "v1", "kind": "List", "items": listed.to(format!("list {kind}s"))?});
    redact(&mut list);
    output::serialize(&list, Format::Yaml)
}

fn redact(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.remove("managedFields");
            for (name, value) in fields {
                if PRIVATE_FIELDS.contains(&name.as_str()) { *value = "[redacted]".into() } else { redact(value) }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(redact),
        _ => {}
    }
}

/// A host answers one question at a time.
async fn logs_of(session: &Session, host: &ByoHost) -> Vec<Part> {
    let mut parts = Vec::new();
    for &unit in LogUnit::VARIANTS {
        let log = query::read_log(session, host, unit, query::default_lines(unit)).await;
        parts.push((format!("logs/{}/{}/{}.log", host.ns(), host.name(), <&str>::from(unit)), log));
    }
    parts
}
