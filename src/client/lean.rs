//! Decoding objects without their `managedFields`, which cost more time and memory than all the rest.

use std::{borrow::Cow, fmt};

use kube::{Resource, core::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::{Map, Value};

/// An object, or just the metadata of one that cannot be decoded: that one must not fail the list that it is in.
#[derive(Clone, Debug)]
pub struct Lean<K>(pub Result<K, Box<ObjectMeta>>);

impl<K> Lean<K> {
    pub fn decoded(self) -> kube::Result<K> {
        self.0.map_err(|_| kube::Error::SerdeError(Error::custom("the object has another shape than its kind")))
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lean<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = object(deserializer)?;
        Ok(Self(match K::deserialize(&object) {
            Ok(object) => Ok(object),
            Err(_) => Err(Deserialize::deserialize(&object["metadata"]).map_err(Error::custom)?),
        }))
    }
}

/// For a field that holds any object as JSON, or null.
pub fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    #[derive(Deserialize)]
    struct Present(#[serde(deserialize_with = "object")] Value);
    Ok(Option::deserialize(deserializer)?.map_or(Value::Null, |Present(object)| object))
}

fn object<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    Part::Object.deserialize(deserializer)
}

#[derive(Clone, Copy)]
enum Part {
    Object,
    Metadata,
}

impl<'de> DeserializeSeed<'de> for Part {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Part {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            let value = match (self, key.as_str()) {
                (Self::Object, "metadata") => fields.next_value_seed(Self::Metadata)?,
                (Self::Metadata, "managedFields") => {
                    fields.next_value::<IgnoredAny>()?;
                    continue;
                }
                _ => fields.next_value()?,
            };
            kept.insert(key, value);
        }
        Ok(Value::Object(kept))
    }
}

impl<K: Resource> Resource for Lean<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(kind: &K::DynamicType) -> Cow<'_, str> {
        K::kind(kind)
    }

    fn group(kind: &K::DynamicType) -> Cow<'_, str> {
        K::group(kind)
    }

    fn version(kind: &K::DynamicType) -> Cow<'_, str> {
        K::version(kind)
    }

    fn plural(kind: &K::DynamicType) -> Cow<'_, str> {
        K::plural(kind)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|metadata| &**metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|metadata| &mut **metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_str, json};

    use super::*;
    use crate::api::{Object, host::ByoHost};

    #[test]
    fn a_list_loses_its_managed_fields_and_survives_a_malformed_object() {
        let labels = json!({"managedFields": "a label"});
        let good = json!({"metadata": {"name": "a", "labels": labels, "managedFields": [{"manager": "m"}]}});
        let list = json!([good, {"metadata": {"name": "b"}, "spec": {"claim": 7}}]);
        let [good, bad]: [Lean<ByoHost>; 2] = from_str(&list.to_string()).unwrap();
        assert_eq!(json!(good.decoded().unwrap().metadata), json!({"name": "a", "labels": labels}));
        assert_eq!(bad.name(), "b");
        assert!(bad.decoded().is_err());
    }
}
