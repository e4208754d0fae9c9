//! `token create`, `token list` and `token delete`.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::TryStreamExt;
use kube::{
    Api, Config,
    api::{DeleteParams, ListParams, PostParams},
    core::ObjectMeta,
};

use super::{
    args::{Format, TokenArgs},
    failure::{self, Exit, Request},
    output::{self, Columns, remark, warn},
    session::{self, Session},
    wait,
};
use crate::api::{
    Object,
    bootstrap_kubeconfig::{BootstrapKubeconfig, TokenSpec},
    condition::{Conditions, READY},
    names,
};

pub async fn create(session: &Session, args: TokenArgs) -> Result<()> {
    if session.all_namespaces {
        return Err(Exit::Usage.because("a token serves one namespace; name it with -n in place of -A"));
    }
    let spec = spec(&session.config, args.server.as_deref(), args.certificate_authority.as_deref())?;
    let spec = TokenSpec {
        ttl_seconds: Some(args.ttl),
        max_uses: args.max_uses,
        host_labels: args.label.into_iter().collect(),
        ..spec
    };
    let metadata = ObjectMeta {
        generate_name: args.name.is_none().then(|| "token-".into()),
        name: args.name,
        labels: args.watch_filter.map(|value| [(names::WATCH_FILTER.into(), value)].into()),
        ..ObjectMeta::default()
    };
    let (namespace, api) = (&session.namespace, session.api(&session.namespace));
    let wanted = BootstrapKubeconfig { metadata, spec, ..BootstrapKubeconfig::default() };
    let created = api.create(&PostParams::default(), &wanted).await.to("create a token")?;
    let name = created.name();

    let issued = issued(api.clone(), &wanted.spec, &created, args.timeout).await;
    let printed = issued.and_then(|token| match session.format {
        Format::Table => output::print(&token.status.bootstrap_kubeconfig_data),
        format => output::print(output::serialize(&session.shown(&token), format)?),
    });
    let revoke = format!("`byohctl token delete {name} -n {namespace}`");
    if printed.is_ok() {
        let lifetime = humantime::format_duration(wanted.spec.lifetime());
        remark(format!(
            "This token enrolls hosts in namespace {namespace} for {lifetime}; {revoke} revokes it. On each host, run \
             `sudo byoh-hostagent enroll --bootstrap-kubeconfig FILE`"
        ));
    } else if api.delete(name, &DeleteParams::default()).await.is_err() {
        warn(format!("the unused token may be left; remove it with {revoke}"));
    }
    printed
}

pub async fn list(session: &Session) -> Result<()> {
    let api = session.api_in::<BootstrapKubeconfig>(session.scope());
    let mut tokens = session::list(&api, ListParams::default()).await.to("list tokens")?;
    tokens.iter_mut().for_each(|token| token.status.bootstrap_kubeconfig_data.clear());
    let row = |token: &BootstrapKubeconfig| {
        let limit = token.spec.max_uses.map(|limit| format!("{} of {limit}", token.status.uses));
        let labels = token.spec.host_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let reason = token.condition(READY).map(|ready| ready.reason.clone());
        let [namespace, name, server] = [token.ns(), token.name(), &token.spec.apiserver].map(String::from);
        let expires = format!("{:.0}", token.expiry());
        [
            namespace,
            name,
            reason.unwrap_or_default(),
            expires,
            limit.unwrap_or_default(),
            server,
            Vec::from_iter(labels).join(","),
        ]
    };
    match session.format {
        Format::Json | Format::Yaml => session.print_objects(&tokens, false),
        _ if tokens.is_empty() => {
            remark(format!("There are no tokens {}.", session.place()));
            Ok(())
        }
        Format::Name => output::print(Vec::from_iter(tokens.iter().map(output::kind_and_name)).join("\n")),
        Format::Table | Format::Wide => {
            let headings = ["NAMESPACE", "NAME", "STATE", "EXPIRES", "USES", "SERVER", "HOST-LABELS"].map(String::from);
            let rows = [headings].into_iter().chain(tokens.iter().map(row));
            output::print(
                Columns::default().render(rows.map(|row| row[usize::from(!session.all_namespaces)..].to_vec())),
            )
        }
    }
}

/// A misspelt name does not keep the other tokens alive.
pub async fn delete(session: &Session, names: &[String]) -> Result<()> {
    session.require_one_namespace("a token")?;
    let (api, mut failures) = (session.api::<BootstrapKubeconfig>(&session.namespace), Vec::new());
    for name in names {
        match api.delete(name, &DeleteParams::default()).await.to(format!("delete token {name}")) {
            Ok(_) => output::print(format!("{name} deleted"))?,
            Err(error) => failures.push(error),
        }
    }
    failure::all(failures)
}

/// Waits until the manager has put a token into this BootstrapKubeconfig.
pub async fn issued(
    api: Api<BootstrapKubeconfig>,
    wanted: &TokenSpec,
    created: &BootstrapKubeconfig,
    timeout: Duration,
) -> Result<BootstrapKubeconfig> {
    // An older CRD drops what it does not know, and the token would have none of those limits.
    if created.spec != *wanted {
        return Err(Exit::Refused.because("the cluster's provider is too old for such a token; upgrade it"));
    }
    let name = created.name();
    let mut excuse = "If it runs with --watch-filter, give the same here; if with --namespace, give that with -n. \
                      Otherwise run `byohctl doctor`"
        .to_owned();
    let waiting = async {
        let mut states = wait::follow(api, name);
        while let Some(Some(token)) = states.try_next().await? {
            if !token.status.bootstrap_kubeconfig_data.is_empty() {
                return Ok(token);
            }
            if let Some(ready) = token.condition(READY).filter(|ready| !ready.is_true()) {
                excuse = format!("{}: {}", ready.reason, ready.message);
            }
        }
        bail!("BootstrapKubeconfig {name} was deleted before it had a token")
    };
    wait::within(timeout, waiting).await.unwrap_or_else(|| {
        let waited = humantime::format_duration(timeout);
        Err(Exit::TimedOut.because(format!("the manager issued no token within {waited}. {excuse}")))
    })
}

/// The server of this kubeconfig as hosts see it, with a warning if they will not.
pub fn spec(config: &Config, server: Option<&str>, authority: Option<&Path>) -> Result<TokenSpec> {
    let is_guessed = server.is_none();
    let server = server.map_or_else(|| config.cluster_url.to_string(), Into::into);
    let certificates: Vec<_> = match authority {
        Some(path) => {
            let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            // A key that shares the file stays out of the cluster.
            let blocks = pem::parse_many(text).unwrap_or_default().into_iter();
            blocks.filter(|block| block.tag() == "CERTIFICATE").collect()
        }
        None => config.root_cert.iter().flatten().map(|der| pem::Pem::new("CERTIFICATE", der.clone())).collect(),
    };
    if certificates.is_empty() {
        let source = authority.map_or("the kubeconfig".into(), Path::to_string_lossy);
        bail!(
            "{source} holds no certificate by which hosts could trust the API server. Name a PEM file with its \
             authority in --certificate-authority"
        );
    }
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let spec = TokenSpec {
        apiserver: server.trim_end_matches('/').to_owned(),
        certificate_authority_data: BASE64_STANDARD.encode(pem::encode_many_config(&certificates, unix)),
        ..TokenSpec::default()
    };
    spec.check().map_err(|fault| Exit::Usage.because(fault.replace("spec.apiserver", "--server")))?;
    if is_local(&spec.apiserver) {
        warn(format!(
            "only this machine can reach {}. Give the address as hosts see it with --server; for a kind cluster, \
             that of its control-plane container on port 6443",
            spec.apiserver
        ));
    } else if let Some(name) = config.tls_server_name.as_ref().filter(|_| is_guessed) {
        warn(format!("the kubeconfig expects a certificate for {name}, which hosts do not. They may need --server"));
    }
    Ok(spec)
}

/// Whether an address means "this machine" wherever it is used.
fn is_local(server: &str) -> bool {
    let Ok(uri) = server.parse::<http::Uri>() else { return false };
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']', '.']).to_ascii_lowercase();
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next() == Some("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_no_other_machine_reaches_are_known() {
        for host in
            ["127.0.0.1", "127.8.0.1", "0.0.0.0", "[::1]", "[::]", "[::ffff:127.0.0.1]", "LocalHost", "a.localhost"]
        {
            assert!(is_local(&format!("https://{host}:6443")), "{host}");
        }
        for host in ["192.0.2.1", "[2001:db8::1]", "localhost.example.org", "notlocalhost"] {
            assert!(!is_local(&format!("https://{host}:6443")), "{host}");
        }
    }
}
