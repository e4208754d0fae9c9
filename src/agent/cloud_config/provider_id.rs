//! Refuses data that would give the Node a providerID by which its Machine can never find it.

use serde_json::Value;

use super::{CloudConfig, Error, kubeadm_config};
use crate::{agent::host::FileWrite, api::names::host_of_provider_id};

const FLAG: &str = "provider-id";
const KUBELET_ENVIRONMENT_FILES: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];

pub(super) fn check(config: &CloudConfig, own_id: &str) -> Result<(), Error> {
    let is_mentioned = |text: &str| config.bootcmd.iter().chain(&config.runcmd).any(|command| command.contains(text));
    // Templates also write a placeholder, and have a command fill it in.
    let is_final = |id: &String| {
        let is_plain = id.chars().all(|c| c.is_ascii_alphanumeric() || "/:._-".contains(c));
        let has_placeholder = id.split('/').any(|part| part.contains(char::is_uppercase) && is_mentioned(part));
        is_plain && id.contains("://") && !has_placeholder && !is_mentioned(id) && !is_mentioned(FLAG)
    };
    let mut ids = config.files.iter().flat_map(|(_, file)| ids_in(file)).filter(is_final);
    ids.find(|id| host_of_provider_id(id) != host_of_provider_id(own_id))
        .map_or(Ok(()), |id| Err(Error::ProviderId(id)))
}

fn ids_in(file: &FileWrite) -> Vec<String> {
    let text = str::from_utf8(&file.content).unwrap_or_default();
    if KUBELET_ENVIRONMENT_FILES.iter().any(|path| file.path == **path) {
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let values = lines.filter_map(|line| line.split_once("--provider-id=")?.1.split([' ', '"', '\'']).next());
        return values.map(String::from).collect();
    }
    let parts = if kubeadm_config::is_one(file) { kubeadm_config::parts(text) } else { Vec::new() };
    parts.iter().filter_map(|part| id_in(&serde_saphyr::from_str(part).ok()?)).collect()
}

/// The kubelet's flags were a mapping until kubeadm's v1beta4 made them a list.
fn id_in(document: &Value) -> Option<String> {
    let id = match &document["nodeRegistration"]["kubeletExtraArgs"] {
        Value::Array(flags) => &flags.iter().rfind(|flag| flag["name"] == FLAG)?["value"],
        Value::Object(flags) => flags.get(FLAG)?,
        _ => &document["providerID"],
    };
    id.as_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::tests::parse;
    use super::*;

    #[test]
    fn an_id_is_refused_only_where_the_data_shows_that_it_cannot_work() {
        const JOIN: &str = "/run/kubeadm/kubeadm-join-config.yaml";
        let listed =
            |id| format!("---\nnodeRegistration:\n  kubeletExtraArgs: [{{name: provider-id, value: '{id}'}}]\n");
        let mapped = |id| format!("nodeRegistration:\n  kubeletExtraArgs: {{provider-id: '{id}'}}\n");
        for (path, content, command, refused) in [
            (JOIN, listed("byoh://elsewhere/abc123"), "", Some("byoh://elsewhere/abc123")),
            (JOIN, listed("byoh://node1.example.com"), "", Some("byoh://node1.example.com")),
            (JOIN, mapped("metal3://7"), "", Some("metal3://7")),
            (JOIN, "a: 1\n---\nkind: KubeletConfiguration\nproviderID: aws:///i-1\n".into(), "", Some("aws:///i-1")),
            ("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=\"--provider-id=gce://a\"".into(), "", Some("gce://a")),
            (JOIN, listed("byoh://node1.example.com/mine"), "", None),
            (JOIN, listed("PROVIDER_ID"), "", None),
            (JOIN, listed("byoh://${HOST}/a"), "", None),
            (JOIN, listed("byoh://HOST/a"), "sed -i s/HOST/$(hostname)/ /run/kubeadm/*", None),
            (JOIN, mapped("metal3://7"), "sed -i /provider-id/d /run/kubeadm/*", None),
            ("/etc/default/kubelet", "# --provider-id=gce://a".into(), "", None),
            ("/etc/notes", mapped("metal3://7"), "", None),
        ] {
            let data = json!({"write_files": [{"path": path, "content": content}], "runcmd": [command]});
            assert_eq!(parse(&data.to_string()).err(), refused.map(|id| Error::ProviderId(id.into())), "{data}");
        }
    }
}
