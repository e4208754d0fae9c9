//! The request in an AdmissionReview.

use k8s_openapi::api::authentication::v1::UserInfo;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::client::without_managed_fields;

/// The objects stay JSON, so that a malformed one gets a denial and not an HTTP error.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AdmissionRequest {
    pub uid: String,
    pub namespace: String,
    pub kind: Kind,
    pub user_info: UserInfo,
    #[serde(deserialize_with = "without_managed_fields")]
    pub object: Value,
    #[serde(deserialize_with = "without_managed_fields")]
    pub old_object: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Kind {
    pub kind: String,
}

impl AdmissionRequest {
    pub fn is_from_group(&self, group: &str) -> bool {
        self.user_info.groups.iter().flatten().any(|member| member == group)
    }

    /// The old and the new object. A create has no old one, and a delete no new one.
    pub fn objects<K: DeserializeOwned>(&self) -> Result<(Option<K>, Option<K>), String> {
        let new = Option::deserialize(&self.object).map_err(|error| format!("the object is malformed: {error}"))?;
        // A malformed object that is already stored must stay correctable and deletable.
        Ok((Option::deserialize(&self.old_object).unwrap_or(None), new))
    }
}
