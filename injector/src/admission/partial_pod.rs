//! Parsing only the fields of a pod that a patch depends on.
//!
//! Building a `Value` for the whole pod would be most of the cost of a review. The fields that are left out are still
//! validated as JSON. A review whose sidecars read other fields, as a template may, is parsed again in full.

use std::fmt;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use self::Projection::{Fields, NameOnly, Whole};

/// A pod that has only the fields which [`POD`] lists.
#[derive(Default)]
pub(super) struct PartialPod(pub(super) Value);

/// Copies the fields of `container` that a partial pod would have kept.
pub(crate) fn partial_container(container: &Value) -> Value {
    CONTAINER.deserialize(container).unwrap_or_default()
}

/// The name of a list item, such as a volume. In a partial pod, the item may have been reduced to that string.
pub(crate) fn name_of(item: &Value) -> Option<&str> {
    item.as_str().or_else(|| item["name"].as_str())
}

/// Every field that `decision` and `patch` read. A field that is missing here looks unset to them.
const POD: Projection = Fields(&[
    ("metadata", Fields(&[("annotations", Whole), ("labels", Whole), ("namespace", Whole)])),
    (
        "spec",
        Fields(&[
            ("containers", CONTAINER),
            ("initContainers", CONTAINER),
            ("volumes", NameOnly),
            ("imagePullSecrets", NameOnly),
            ("hostAliases", Fields(&[])),
            ("dnsConfig", Whole),
            ("dnsPolicy", Whole),
            ("hostNetwork", Whole),
            ("hostPID", Whole),
            ("restartPolicy", Whole),
            ("serviceAccount", Whole),
            ("serviceAccountName", Whole),
        ]),
    ),
]);
const CONTAINER: Projection = Fields(&[("name", Whole), ("env", NameOnly), ("volumeMounts", Whole)]);

/// What to keep of a JSON value. For a list, it applies to each item.
#[derive(Clone, Copy)]
enum Projection {
    Whole,
    /// Keeps only the listed fields of an object.
    Fields(FieldList),
    /// Replaces an object with the string in its `name`.
    NameOnly,
}

type FieldList = &'static [(&'static str, Projection)];

impl<'de> Deserialize<'de> for PartialPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        POD.deserialize(deserializer).map(Self)
    }
}

impl<'de> DeserializeSeed<'de> for Projection {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Projection {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let fields = match self {
            Self::Whole => return Value::deserialize(MapAccessDeserializer::new(entries)),
            Self::Fields(fields) => fields,
            Self::NameOnly => &[("name", Self::Whole)],
        };
        let mut kept = Map::new();
        let mut name = Value::Null;
        while let Some(field) = entries.next_key_seed(FieldLookup(fields))? {
            match field {
                None => entries.next_value_seed(SkipValue)?,
                Some(_) if matches!(self, Self::NameOnly) => name = entries.next_value()?,
                Some((key, projection)) => {
                    kept.insert(key.into(), entries.next_value_seed(projection)?);
                }
            }
        }
        Ok(if name.is_string() { name } else { kept.into() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            kept.push(item);
        }
        Ok(kept.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}

/// Skips a value. Unlike `IgnoredAny`, it rejects exactly what parsing the value would reject, such as deep nesting.
#[derive(Clone, Copy)]
struct SkipValue;

impl<'de> DeserializeSeed<'de> for SkipValue {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Defines visitor methods that accept a scalar and do nothing with it.
macro_rules! skip_scalars {
    ($($method:ident($($type:ty)?),)*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for SkipValue {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    skip_scalars! { visit_str(&str), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_unit(), }
}

/// Looks up an object's key in a list of fields, without allocating a string for the key.
struct FieldLookup(FieldList);

impl<'de> DeserializeSeed<'de> for FieldLookup {
    type Value = Option<(&'static str, Projection)>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for FieldLookup {
    type Value = Option<(&'static str, Projection)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(self.0.iter().find(|(name, _)| *name == key).copied())
    }
}
