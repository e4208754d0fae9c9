//! What comes from specs, servers and Secrets, damaged.

use proptest::prelude::*;

use crate::{
    api::tests::properties::{damaged, seeded},
    artifacts::{address, download::parse_digest, plan::Plan},
};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_base_url_is_a_plain_web_address(text in damaged(&["https://files.example.org/byoh/", "http://[::1]:80"])) {
        if let Ok(url) = address::base_url(&text) {
            prop_assert!(url.parse::<http::Uri>().is_ok_and(|url| url.host().is_some()), "{url}");
            prop_assert_eq!(address::base_url(&url), Ok(url));
        }
    }

    #[test]
    fn an_image_or_a_host_is_safe_in_a_configuration_file(text in damaged(&["registry.example.org:5000", "a.org/b/pause:3.10"])) {
        let is_plain = !text.contains(|c: char| c.is_whitespace() || c.is_control() || "\"'\\".contains(c));
        prop_assert!(is_plain || !(address::is_host(&text) || address::is_image(&text)));
        prop_assert!(text.contains(address::host_of(&text)) && text.contains(address::split_repository(&text).1));
    }

    #[test]
    fn a_redirect_stays_on_the_web(location in damaged(&["/next?a=b", "https://other.example.org/file", "file:///etc/shadow"])) {
        let next = address::redirect(&"https://files.example.org/a/b".parse().unwrap(), &location);
        prop_assert!(next.is_none_or(|next| next.scheme() == "https"));
    }

    #[test]
    fn a_digest_is_64_small_digits(text in damaged(&[&"aB".repeat(32), &format!("sha256:{}", "0".repeat(64))])) {
        let is_digest = |it: String| it.len() == 64 && it.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        prop_assert!(parse_digest(&text).is_none_or(is_digest));
    }

    #[test]
    fn a_plan_that_opens_is_the_same_when_stored_again(
        text in damaged(&[&serde_json::to_string(&super::plan_of(serde_json::json!({}), "v1.34.3", "amd64").unwrap()).unwrap()])
    ) {
        if let Ok(plan) = Plan::parse(text.as_bytes()) {
            let stored = serde_json::to_vec(&plan).unwrap();
            prop_assert!(Plan::parse(&stored).is_ok_and(|again| serde_json::to_vec(&again).unwrap() == stored));
        }
    }
}
