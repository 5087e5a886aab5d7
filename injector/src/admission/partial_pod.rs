//! Reading only the parts of a pod that a patch depends on. Building the rest was most of the cost of a review.
//!
//! A template can read any part, so it gets the whole pod. What is left out is still checked as JSON.

use std::fmt;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

#[derive(Default)]
pub(crate) struct PartialPod(pub(crate) Value);

pub(crate) fn of_container(container: &Value) -> Value {
    CONTAINER.deserialize(container).unwrap_or_default()
}

/// The name of a list's item, which in an outline may be all that is left of it.
pub(crate) fn name_of(item: &Value) -> Option<&str> {
    item.as_str().or_else(|| item["name"].as_str())
}

/// A manifest may still use the field's old name.
pub(crate) fn service_account(spec: &Value) -> &str {
    let named = |field| spec[field].as_str().filter(|name| !name.is_empty());
    named("serviceAccountName").or_else(|| named("serviceAccount")).unwrap_or("default")
}

/// All that `decision` and `patch` read.
const POD: Projection = Projection::Only(&[
    (
        "metadata",
        Projection::Only(&[
            ("annotations", Projection::Whole),
            ("labels", Projection::Whole),
            ("namespace", Projection::Whole),
        ]),
    ),
    (
        "spec",
        Projection::Only(&[
            ("containers", CONTAINER),
            ("initContainers", CONTAINER),
            ("volumes", Projection::Name),
            ("imagePullSecrets", Projection::Name),
            ("hostAliases", Projection::Only(&[])),
            ("dnsConfig", Projection::Whole),
            ("dnsPolicy", Projection::Whole),
            ("hostNetwork", Projection::Whole),
            ("hostPID", Projection::Whole),
            ("restartPolicy", Projection::Whole),
            ("serviceAccount", Projection::Whole),
            ("serviceAccountName", Projection::Whole),
        ]),
    ),
]);
const CONTAINER: Projection =
    Projection::Only(&[("name", Projection::Whole), ("env", Projection::Name), ("volumeMounts", Projection::Whole)]);

/// What to keep of a value, or of each item if it is a list.
#[derive(Clone, Copy)]
enum Projection {
    Whole,
    Only(Fields),
    /// An object becomes its `name`.
    Name,
}

type Fields = &'static [(&'static str, Projection)];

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
            Self::Only(fields) => fields,
            Self::Name => &[("name", Self::Whole)],
        };
        let (mut kept, mut name) = (Map::new(), Value::Null);
        while let Some(field) = entries.next_key_seed(FieldLookup(fields))? {
            match (field, self) {
                (None, _) => entries.next_value_seed(SkipValue)?,
                (Some(_), Self::Name) => name = entries.next_value()?,
                (Some((key, shape)), _) => drop(kept.insert(key.into(), entries.next_value_seed(shape)?)),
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

/// Passes over a value. Unlike `IgnoredAny`, it refuses just what reading the value would, such as deep nesting.
#[derive(Clone, Copy)]
struct SkipValue;

impl<'de> DeserializeSeed<'de> for SkipValue {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! pass_over {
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

    pass_over! { visit_str(&str), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_unit(), }
}

/// Finds a key among the fields, without copying it.
struct FieldLookup(Fields);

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
