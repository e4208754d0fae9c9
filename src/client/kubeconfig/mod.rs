//! Reading and writing kubeconfigs. What kubectl takes is taken here, with the same meaning.
//!
//! They hold secrets, so no error quotes one.

mod context;
mod files;

pub use context::{config, current_cluster};
pub use files::{load, resolve_paths};
use kube::{Config, config::Kubeconfig};
use serde_json::{Map, Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use super::proxy;
use crate::api::text::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is empty")]
    Empty,
    #[error("it is neither UTF-8 nor UTF-16 text")]
    NotText,
    #[error("it is not a kubeconfig in YAML or JSON{0}")]
    Syntax(String),
    #[error("it runs a command or reads a file for its credentials, and only inline ones are accepted here")]
    NotSelfContained,
    #[error("it has no current-context")]
    NoCurrentContext,
    #[error("it has no {0} named \"{name}\"", name = printable(.1))]
    Missing(&'static str, String),
    #[error("its server must be a URL such as https://example.org:6443")]
    Server,
    #[error("its certificate authority is not PEM, or certificate-authority-data is not base64")]
    Authority,
    #[error("cannot read {path}: {1}", path = printable(.0))]
    File(String, std::io::Error),
    #[error(transparent)]
    Proxy(#[from] proxy::Error),
}

/// Parses a kubeconfig as editors and shells save it: PowerShell's `>` writes UTF-16.
pub fn parse(bytes: &[u8]) -> Result<Kubeconfig, Error> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents = serde_saphyr::from_multiple_with_options(&text.ok_or(Error::NotText)?, options);
    let documents: Vec<Map<String, Value>> = documents.map_err(|error| {
        Error::Syntax(error.location().map(|at| format!(" (line {})", at.line())).unwrap_or_default())
    })?;
    let parsed = documents.into_iter().map(|document| {
        serde_path_to_error::deserialize(Value::Object(as_go_reads_it(document)))
            .map_err(|error| Error::Syntax(format!(" (see its field {})", printable(&error.path().to_string()))))
    });
    parsed.reduce(|first, next| merge(first?, next?)).unwrap_or(Err(Error::Empty))
}

/// The first to set a value or to define a name wins.
fn merge(first: Kubeconfig, next: Kubeconfig) -> Result<Kubeconfig, Error> {
    first.merge(next).map_err(|error| Error::Syntax(format!(" ({error})")))
}

/// In Go an empty string is a field that is not set, and the other way round. Its base64 may be wrapped over lines.
fn as_go_reads_it(mut document: Map<String, Value>) -> Map<String, Value> {
    let tidy = |fields: &mut Map<String, Value>| {
        fields.retain(|_, value| !value.is_null() && value != "");
        for (name, value) in fields {
            match value {
                Value::String(data) if name.ends_with("-data") => data.retain(|c| !c.is_ascii_whitespace()),
                Value::Number(number) => *value = number.to_string().into(),
                _ => {}
            }
        }
    };
    tidy(&mut document);
    for (list, kind) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
        let entries = document.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for entry in entries.filter_map(Value::as_object_mut) {
            tidy(entry);
            entry.entry("name").or_insert("".into());
            if let Some(fields) = entry.get_mut(kind).and_then(Value::as_object_mut) {
                tidy(fields);
                if kind == "context" {
                    fields.entry("cluster").or_insert("".into());
                }
            }
        }
    }
    document
}

/// For a kubeconfig that someone else wrote, which must not run binaries as us or send our files to their server.
pub fn untrusted_config(bytes: &[u8]) -> Result<Config, Error> {
    let kubeconfig = parse(bytes)?;
    let users_reach_out = kubeconfig.auth_infos.iter().filter_map(|user| user.auth_info.as_ref()).any(|user| {
        user.exec.is_some()
            || user.auth_provider.is_some()
            || user.token_file.is_some()
            || user.client_key.is_some()
            || user.client_certificate.is_some()
    });
    let mut clusters = kubeconfig.clusters.iter().filter_map(|cluster| cluster.cluster.as_ref());
    if users_reach_out || clusters.any(|cluster| cluster.certificate_authority.is_some()) {
        return Err(Error::NotSelfContained);
    }
    config(&kubeconfig)
}

/// A kubeconfig with one cluster and one user, under v0.5.0's entry names.
pub fn render(cluster: &Value, user: &Value, namespace: Option<&str>) -> String {
    let mut context = json!({"cluster": "default-cluster", "user": "default-auth"});
    if let Some(namespace) = namespace {
        context["namespace"] = namespace.into();
    }
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default-cluster", "cluster": cluster}],
        "users": [{"name": "default-auth", "user": user}],
        "contexts": [{"name": "default-context", "context": context}],
        "current-context": "default-context",
    });
    // JSON is YAML too.
    serde_saphyr::to_string(&kubeconfig).unwrap_or_else(|_| kubeconfig.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    fn sample(user: Value) -> String {
        render(&json!({"server": "https://127.0.0.1:6443"}), &user, Some("pool"))
    }

    #[test]
    fn kubeconfigs_open_however_they_were_saved() {
        let text = sample(json!({"token": "abcdef.0123456789abcdef"}));
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.clone().into(), text.replace('\n', "\r\n").into(), format!("\u{feff}{text}").into(), utf16] {
            let config = untrusted_config(&bytes).unwrap();
            assert_eq!((config.cluster_url.host(), config.default_namespace.as_str()), (Some("127.0.0.1"), "pool"));
        }
    }

    #[test]
    fn a_syntax_error_quotes_nothing() {
        let error = parse(b"users:\n- name: a\n  user: {token: hunter2\n  x: ]").unwrap_err().to_string();
        assert!(error.contains("line") && !error.contains("hunter2"), "{error}");
        let error = parse(b"users:\n- name: a\n  user: {as-groups: hunter2}").unwrap_err().to_string();
        assert!(error.contains("users[0].user.as-groups") && !error.contains("hunter2"), "{error}");
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_damage_makes_an_error_quote_the_token(text in damaged(&[&sample(json!({"token": "hunter2hunter2"}))])) {
            let error = untrusted_config(text.as_bytes()).err().map(|error| error.to_string()).unwrap_or_default();
            proptest::prop_assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn an_untrusted_kubeconfig_reaches_nothing_of_ours() {
        for user in [json!({"exec": {"command": "true"}}), json!({"tokenFile": "token"}), json!({"client-key": "key"})]
        {
            assert!(matches!(untrusted_config(sample(user).as_bytes()), Err(Error::NotSelfContained)));
        }
    }
}
