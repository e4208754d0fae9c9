//! Label selectors.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unset;

/// Patterns for the CRDs.
pub const LABEL_KEY: &str = r"^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub const LABEL_VALUE: &str = r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";

/// Chooses objects by their labels. Every term must hold; an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct Selector {
    /// Labels that must have exactly these values.
    #[serde(skip_serializing_if = "unset")]
    pub match_labels: BTreeMap<String, String>,
    /// Further requirements.
    #[serde(skip_serializing_if = "unset")]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    /// The label's key.
    pub key: String,
    /// In, NotIn, Exists or DoesNotExist.
    pub operator: String,
    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "unset")]
    pub values: Vec<String>,
}

impl Selector {
    /// The CRD takes any operator, as v0.5.0's did, so that stored objects stay writable.
    pub fn check(&self) -> Result<(), String> {
        for Requirement { key, operator, values } in &self.match_expressions {
            match (operator.as_str(), values.is_empty()) {
                ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => {}
                ("In" | "NotIn", true) => return Err(format!("{operator} on {key:?} needs values")),
                ("Exists" | "DoesNotExist", false) => return Err(format!("{operator} on {key:?} takes no values")),
                _ => return Err(format!("operator {operator:?} is none of In, NotIn, Exists and DoesNotExist")),
            }
        }
        Ok(())
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().all(|Requirement { key, operator, values }| {
                let listed = label(key).is_some_and(|found| values.iter().any(|value| value == found));
                match operator.as_str() {
                    "In" => listed,
                    "NotIn" => !listed,
                    "Exists" => label(key).is_some(),
                    "DoesNotExist" => label(key).is_none(),
                    _ => false,
                }
            })
    }
}

/// As `kubectl get --selector` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let expressions =
            self.match_expressions.iter().map(|Requirement { key, operator, values }| match &**operator {
                "Exists" => key.clone(),
                "DoesNotExist" => format!("!{key}"),
                _ => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
            });
        formatter.write_str(&labels.chain(expressions).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_is_shown_as_kubectl_takes_it() {
        let expressions =
            json!([{"key": "b", "operator": "NotIn", "values": ["1", "2"]}, {"key": "c", "operator": "DoesNotExist"}]);
        let selector = json!({"matchLabels": {"a": "x"}, "matchExpressions": expressions});
        assert_eq!(serde_json::from_value::<Selector>(selector).unwrap().to_string(), "a=x,b notin (1,2),!c");
    }

    #[test]
    fn operators() {
        let cases = [
            ("site", "In", vec!["a", "b"], Ok(true)),
            ("rack", "In", vec!["a"], Ok(false)),
            ("site", "NotIn", vec!["a"], Ok(false)),
            ("rack", "NotIn", vec!["a"], Ok(true)),
            ("site", "Exists", vec![], Ok(true)),
            ("site", "DoesNotExist", vec![], Ok(false)),
            ("site", "In", vec![], Err(())),
            ("site", "Exists", vec!["a"], Err(())),
            ("site", "in", vec!["a"], Err(())),
        ];
        for (key, operator, values, expected) in cases {
            let terms = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
            let selector: Selector = serde_json::from_value(terms).unwrap();
            let found = selector.check().map(|()| selector.matches(|key| (key == "site").then_some("a")));
            assert_eq!(found.map_err(drop), expected, "{key} {operator}");
        }
    }
}
