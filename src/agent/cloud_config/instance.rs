//! What a cloud-config may know about the host: cloud-init's instance data, and v0.5.0's one placeholder.

use serde_json::{Value, json};

use super::{Error, go_template};
use crate::agent::host::{Facts, NodeNetwork};
use crate::api::names::sha256_hex;

const PLATFORM: &str = "byoh";
const INTERFACE_PLACEHOLDER: &str = "DefaultNetworkInterfaceName";

#[derive(Clone, Debug)]
pub struct InstanceData {
    hostname: String,
    provider_id: String,
    facts: Facts,
    pub(super) network: NodeNetwork,
}

impl InstanceData {
    pub fn new(hostname: &str, provider_id: &str, facts: &Facts, network: NodeNetwork) -> InstanceData {
        InstanceData {
            hostname: hostname.to_owned(),
            provider_id: provider_id.to_owned(),
            facts: facts.clone(),
            network,
        }
    }

    /// Templates often make node names and provider IDs from it, so it is the host's name.
    pub(super) fn instance_id(&self) -> &str {
        &self.hostname
    }

    pub(super) fn provider_id(&self) -> &str {
        &self.provider_id
    }

    /// Like a cloud instance's, it is new with each machine. It is a UUID of version 8, made from the provider ID.
    fn uuid(&self) -> String {
        let hash = sha256_hex(self.provider_id.as_bytes());
        format!("{}-{}-8{}-8{}-{}", &hash[..8], &hash[8..12], &hash[13..16], &hash[17..20], &hash[20..32])
    }

    pub(super) fn fill_placeholder(&self, text: &str) -> Result<String, Error> {
        match &self.network.interface {
            Some(interface) => Ok(go_template::render_go_placeholder(text, INTERFACE_PLACEHOLDER, interface)),
            None if go_template::actions(text).any(|action| action.is_placeholder(INTERFACE_PLACEHOLDER)) => {
                Err(Error::NoDefaultInterface)
            }
            None => Ok(text.to_owned()),
        }
    }

    /// The data as cloud-init would store it, before any alias is added.
    pub(super) fn document(&self) -> Value {
        let Self { hostname, provider_id, facts, network } = self;
        let mut meta_data = json!({
            "hostname": hostname,
            "local-hostname": hostname,
            "instance-id": self.instance_id(),
            "name": hostname,
            "provider-id": provider_id,
            "uuid": self.uuid(),
        });
        for ip in &network.addresses {
            meta_data[if ip.is_ipv4() { "local-ipv4" } else { "local-ipv6" }] = ip.to_string().into();
        }
        json!({
            "ds": { "meta-data": meta_data },
            "v1": {
                "availability-zone": null,
                "cloud_id": PLATFORM,
                "cloud-name": PLATFORM,
                "distro": facts.os_id,
                "distro_release": facts.os_codename,
                "distro_version": facts.os_version,
                "instance-id": self.instance_id(),
                "kernel_release": facts.kernel_version,
                "local-hostname": hostname.split('.').next(),
                "machine": facts.machine,
                "platform": PLATFORM,
                "public_ssh_keys": [],
                "region": null,
            },
        })
    }

    /// The document with cloud-init's aliases: `_` for `-` in every key, and all of `v1` at the top level.
    pub(super) fn variables(&self) -> Value {
        let mut variables = with_underscores(self.document());
        for (key, value) in variables["v1"].as_object().cloned().unwrap_or_default() {
            variables[key] = value;
        }
        variables
    }
}

fn with_underscores(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let both_spellings = |(key, value): (String, Value)| {
        let value = with_underscores(value);
        [(key.replace('-', "_"), value.clone()), (key, value)]
    };
    Value::Object(fields.into_iter().flat_map(both_spellings).collect())
}
