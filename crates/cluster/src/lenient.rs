//! Declaring structs that read a few fields of a Kubernetes object, and accept that any of them is missing or null.

use serde::{Deserialize, Deserializer};

/// Declares structs that deserialize from camelCase keys, and whose missing or null fields take their defaults.
macro_rules! lenient {
    ($(
        $(#[$struct_attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$attribute:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$struct_attribute])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "a mapping")]
        $visibility struct $name {
            $(
                $(#[$attribute])*
                #[serde(deserialize_with = "crate::lenient::null_as_default")]
                $field_visibility $field: $type,
            )*
        }
    )*};
}
pub(crate) use lenient;

/// Reads `null` as the type's default. Go writes an empty list or map as `null`, and so does a YAML key with no value.
pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
