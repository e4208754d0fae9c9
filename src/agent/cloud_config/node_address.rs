//! Tells kubeadm, and through it the kubelet, the node's address.
//!
//! One template serves many hosts, so the address goes into each host's copy of the kubeadm configuration. It is then
//! where kubeadm looks for it, and it goes with the bootstrap data. What the template itself sets stays.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{Error, kubeadm_config};
use crate::agent::host::FileWrite;

const NODE_IP: &str = "node-ip";

pub(super) fn pin(files: &mut [(usize, FileWrite)], addresses: &[IpAddr]) -> Result<(), Error> {
    if addresses.is_empty() {
        return Ok(());
    }
    for (index, file) in files.iter_mut().filter(|(_, file)| kubeadm_config::is_one(file)) {
        let problem = "is no kubeadm configuration that this host's node address can be put into; correct it";
        let pinned = str::from_utf8(&file.content).ok().and_then(|text| with_addresses(text, addresses));
        file.content = pinned.ok_or_else(|| Error::invalid(&format!("write_files[{index}]"), problem))?.into_bytes();
    }
    Ok(())
}

/// The other documents keep their text, which users' commands may search and edit.
fn with_addresses(text: &str, addresses: &[IpAddr]) -> Option<String> {
    let is_ours = |line: &str| ["kind: InitConfiguration", "kind: JoinConfiguration"].contains(&line.trim_end());
    let mut result = String::new();
    for part in kubeadm_config::parts(text) {
        if part.lines().any(is_ours) {
            let mut document = serde_saphyr::from_str(&part).ok()?;
            set_addresses(&mut document, addresses)?;
            result += &serde_saphyr::to_string(&document).ok()?;
        } else {
            result += &part;
        }
    }
    Some(result)
}

fn set_addresses(document: &mut Value, addresses: &[IpAddr]) -> Option<()> {
    let node_ip = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(",");
    // Flags were a mapping until v1beta4 made them a list.
    let is_old =
        ["/v1beta2", "/v1beta3"].iter().any(|old| document["apiVersion"].as_str().is_some_and(|it| it.ends_with(old)));
    let flags = field(
        field(document, "nodeRegistration", json!({}))?,
        "kubeletExtraArgs",
        if is_old { json!({}) } else { json!([]) },
    )?;
    match flags {
        Value::Array(flags) if flags.iter().any(|flag| flag["name"] == NODE_IP) => {}
        Value::Array(flags) => flags.push(json!({"name": NODE_IP, "value": node_ip})),
        flags => drop(field(flags, NODE_IP, node_ip.into())?),
    }
    let control_plane = match document["kind"] == "InitConfiguration" {
        true => Some(document),
        false => document.get_mut("controlPlane").filter(|section| !section.is_null()),
    };
    if let Some(section) = control_plane {
        field(
            field(section, "localAPIEndpoint", json!({}))?,
            "advertiseAddress",
            addresses.first()?.to_string().into(),
        )?;
    }
    Some(())
}

/// The field of a mapping, set to `default` if it was missing or empty.
fn field<'a>(mapping: &'a mut Value, name: &str, default: Value) -> Option<&'a mut Value> {
    let value = mapping.as_object_mut()?.entry(name).or_insert(Value::Null);
    if value.is_null() || *value == "" {
        *value = default;
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(text: &str) -> Option<String> {
        with_addresses(text, &["fd00::7", "10.0.0.7"].map(|ip| ip.parse().unwrap()))
    }

    fn document(version: &str, kind: &str, rest: &str) -> Value {
        let text = format!("apiVersion: kubeadm.k8s.io/{version}\nkind: {kind}Configuration\n{rest}");
        serde_saphyr::from_str(&pinned(&text).unwrap()).unwrap()
    }

    #[test]
    fn each_kind_and_version_gets_the_address_where_it_wants_it() {
        let init = document("v1beta3", "Init", "localAPIEndpoint: {}");
        assert_eq!(init["nodeRegistration"]["kubeletExtraArgs"], json!({"node-ip": "fd00::7,10.0.0.7"}));
        assert_eq!(init["localAPIEndpoint"]["advertiseAddress"], "fd00::7");

        let join = document("v1beta4", "Join", "controlPlane: {localAPIEndpoint: {bindPort: 443}}");
        assert_eq!(
            join["nodeRegistration"]["kubeletExtraArgs"],
            json!([{"name": "node-ip", "value": "fd00::7,10.0.0.7"}])
        );
        assert_eq!(join["controlPlane"]["localAPIEndpoint"], json!({"advertiseAddress": "fd00::7", "bindPort": 443}));
        assert!(document("v1beta4", "Join", "").get("controlPlane").is_none());
    }

    #[test]
    fn what_the_template_says_stays() {
        let own = "localAPIEndpoint: {advertiseAddress: 192.0.2.1}\n\
                   nodeRegistration: {kubeletExtraArgs: [{name: node-ip, value: 192.0.2.1}]}";
        assert!(!document("v1beta4", "Init", own).to_string().contains("fd00"));

        let cluster = "---\nkind: ClusterConfiguration # as written\nkubernetesVersion: v1.34.3\n\n---\n";
        let words = ["yes", "on", "n", "true", "null", "0644", "1e3", "1_000", "0x1f", "1.10"];
        let text = pinned(&format!("{cluster}kind: InitConfiguration\nwords: {words:?}\n")).unwrap();
        assert!(text.starts_with(cluster), "{text}");
        // kubeadm reads YAML 1.1, where these are no strings without their quotes.
        assert!(
            words.iter().all(|word| text.contains(&format!("\"{word}\"")) || text.contains(&format!("'{word}'"))),
            "{text}"
        );
    }

    #[test]
    fn a_broken_configuration_is_refused() {
        for rest in ["nodeRegistration: 1", "nodeRegistration: {kubeletExtraArgs: a}", "controlPlane: []", "a: ["] {
            assert_eq!(pinned(&format!("kind: JoinConfiguration\n{rest}")), None, "{rest}");
        }
    }
}
