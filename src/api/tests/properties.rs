//! Property tests of this directory's parsers, and the input that the other directories' tests share.

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{from_value, json};

use crate::api::{
    bootstrap_kubeconfig::TokenSpec,
    host::ByoHost,
    identity::{self, HostUser},
    names,
    preflight::Minor,
    quantity::Quantity,
    text::printable,
};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// One of these well-formed samples, with parts cut out and odd ones put in. Random text would stop at the first byte.
pub fn damaged(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    let odd = [
        "",
        " ",
        "\r\n",
        "\n",
        "\0",
        "\u{feff}",
        "é",
        "\u{1b}[2J",
        "\"",
        "'",
        "\\",
        "=",
        ":",
        "/",
        ".",
        "-",
        "@",
        "[",
        "{",
    ];
    let insert = prop_oneof![prop::sample::select(odd.to_vec()).prop_map(String::from), "[0-9]{1,25}", ".{0,3}"];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), 0..6usize, insert), 0..4);
    let samples: Vec<Vec<char>> = samples.iter().map(|sample| sample.chars().collect()).collect();
    (prop::sample::select(samples), edits).prop_map(|(mut text, edits)| {
        for (at, cut, insert) in edits {
            let start = at.index(text.len() + 1);
            text.splice(start..(start + cut).min(text.len()), insert.chars());
        }
        text.into_iter().collect()
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_user_name_has_one_reading(text in damaged(&[&format!("byoh:agent:pool:node1.example:{}", "a".repeat(64))])) {
        prop_assert!(HostUser::parse(&text).is_none_or(|user| user.to_string() == text && !user.host.contains(':')));
    }

    #[test]
    fn only_a_real_request_names_a_host(text in damaged(&["-----BEGIN CERTIFICATE REQUEST-----\nMIIBAjCBqQIBADA=\n-----END CERTIFICATE REQUEST-----\n"])) {
        let request = k8s_openapi::ByteString(text.into_bytes());
        let spec = json!({"request": request, "signerName": crate::api::host_credentials::HostCredentials::Certificate.signer(), "usages": [identity::CLIENT_AUTH]});
        let request = from_value(json!({"spec": spec})).unwrap();
        prop_assert!(identity::requested_user(&request).is_err());
    }

    #[test]
    fn a_quantity_without_a_digit_is_nothing(text in damaged(&["16Gi", "1.5e3", "500m", "Ei"])) {
        let amount = Quantity::Text(text.clone()).amount();
        prop_assert!(text.contains(|c: char| c.is_ascii_digit()) || amount == Quantity::Text(String::new()).amount());
    }

    #[test]
    fn a_version_that_is_read_is_of_kubernetes_1(text in damaged(&["v1.35.0", "1.34"])) {
        prop_assert!(text.parse::<Minor>().is_err() || text.contains("1."));
    }

    #[test]
    fn no_agent_label_is_reserved(
        key in damaged(&["site", "trusted.byoh.infrastructure.cluster.x-k8s.io/role", "cluster.x-k8s.io/cluster-name"]),
        value in damaged(&["north"]),
    ) {
        if names::check_agent_label(&key, &value).is_ok() {
            prop_assert!(!key.starts_with(names::TRUSTED_PREFIX) && !key.starts_with("cluster.x-k8s.io/"));
            prop_assert!(key.is_ascii() && value.len() <= 63 && names::check_token_label(&key, &value).is_ok());
        }
    }

    #[test]
    fn a_provider_id_gives_its_host_back(host in "[a-z0-9][a-z0-9.-]{0,80}", claim in "[a-z0-9]{6,20}") {
        let id = names::provider_id(&host, &claim);
        prop_assert_eq!(names::host_of_provider_id(&id), Some(host.as_str()));
        prop_assert!(names::label_value(&host).len() <= 63);
    }

    #[test]
    fn a_token_without_a_certificate_is_refused(server in damaged(&["https://[::1]:6443"]), data in damaged(&["LS0tLS1CRUdJTg=="])) {
        let spec = TokenSpec { apiserver: server, certificate_authority_data: data, ..TokenSpec::default() };
        prop_assert!(spec.check().is_err());
    }

    #[test]
    fn printable_text_cannot_steer_a_terminal(text in damaged(&["step failed:\n\u{1b}]0;title\u{7}\u{9b}31m"])) {
        prop_assert!(printable(&text).chars().all(|c| !c.is_control() || c == '\n' || c == '\t'));
    }

    #[test]
    fn no_report_hides_a_hosts_claim(agent in damaged(&[r#"{"carries":{"id":"a","stage":"New"},"labels":{"a":1}}"#, r#"{"released":"a"}"#])) {
        let agent = serde_json::from_str(&agent).unwrap_or(json!(agent));
        let claim = json!({"id": "abcdef", "byoMachine": "m", "machine": "m", "cluster": "c"});
        let host = json!({"spec": {"claim": claim}, "status": {"phase": "Provisioned", "agent": agent}});
        let host: ByoHost = from_value(host).unwrap();
        prop_assert!(host.spec.claim.is_some() && host.status.phase == Some(crate::api::host::Phase::Provisioned));
    }
}
