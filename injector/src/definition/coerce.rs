//! Checking a JSON value against a Kubernetes type, and converting its scalars to the types of their fields.
//!
//! YAML guesses the type of an unquoted scalar, so `args: [8080]` holds a number where Kubernetes wants a string. If
//! the API server cannot decode a patch, it rejects the pod even under `failurePolicy: Ignore`. The injector therefore
//! settles every type before it builds a patch.
//!
//! The schema comes from k8s-openapi: a type's `Deserialize` tells the deserializer what it expects in each field, and
//! [`Coercer`] edits the value to match. The compiler emits each type's `Deserialize` once for each deserializer, and
//! the types of a pod are very large. Do not read them through any other deserializer in this crate.

use std::fmt::Write;

use hookway_base::yaml::{self, PathSegment};
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Expected, Unexpected, Visitor};
use serde_json::{Error, Value};

use super::source::{DocumentSource, with_line};

/// Converts the scalars in `value` so that it reads as a `T`, and returns that `T`. No field is added or removed, and
/// fields that `T` does not know are left as they are.
///
/// A number or a boolean becomes a string where a string is expected. A string such as `0644` or `yes` becomes a
/// number or a boolean where one of those is expected.
///
/// With a `source`, a new string has its original spelling, and a quantity such as `cpu: 0.5` becomes a string too.
/// Without one, a fraction is not converted, because `1.10` has already lost its last digit.
///
/// An error gives the path of the first value that cannot be converted, and its line if there is a `source`.
pub(crate) fn coerce<T: DeserializeOwned>(value: &mut Value, source: Option<DocumentSource<'_>>) -> Result<T, String> {
    coerce_listing_unknown(value, source).map(|(read, _)| read)
}

/// Like [`coerce`], but also returns the path of each field that `T` does not know.
pub(super) fn coerce_listing_unknown<T: DeserializeOwned>(
    value: &mut Value,
    source: Option<DocumentSource<'_>>,
) -> Result<(T, Vec<String>), String> {
    let mut cursor = Cursor { path: Vec::new(), source, unknown_fields: Vec::new() };
    let read = T::deserialize(Coercer { value, cursor: &mut cursor }).map_err(|error| cursor.describe(&error))?;
    Ok((read, cursor.unknown_fields))
}

/// A deserializer that converts `value` in place to the type that is asked of it.
struct Coercer<'de, 'a> {
    value: &'de mut Value,
    cursor: &'a mut Cursor<'de>,
}

/// The position of a [`Coercer`] in the document.
struct Cursor<'de> {
    /// A segment is removed only after its value has been read, so after an error this leads to the faulty value.
    path: Vec<PathSegment<'de>>,
    source: Option<DocumentSource<'de>>,
    unknown_fields: Vec<String>,
}

impl<'de> Cursor<'de> {
    /// Reads the field or the list item at `segment`.
    // Every field of every struct calls this, so inlining it would multiply the size of the code.
    #[inline(never)]
    fn descend<S>(&mut self, segment: PathSegment<'de>, value: &'de mut Value, seed: S) -> Result<S::Value, Error>
    where
        S: DeserializeSeed<'de>,
    {
        self.path.push(segment);
        let read = seed.deserialize(Coercer { value, cursor: self })?;
        self.path.pop();
        Ok(read)
    }

    /// Formats an error as `containers[0].args: <error> at line 4`.
    fn describe(&self, error: &Error) -> String {
        let path = self.path_text();
        let message = if path.is_empty() { error.to_string() } else { format!("{path}: {error}") };
        with_line(message, self.source, &self.path)
    }

    fn path_text(&self) -> String {
        let mut path = String::new();
        for segment in &self.path {
            let _ = match segment {
                PathSegment::Index(index) => write!(path, "[{index}]"),
                PathSegment::Key(key) if path.is_empty() => write!(path, "{key}"),
                PathSegment::Key(key) => write!(path, ".{key}"),
            };
        }
        path
    }
}

impl<'de> Coercer<'de, '_> {
    /// Converts a number or a boolean to a string. Any other value but a string is an error.
    fn into_string(self, expected: &dyn Expected) -> Result<&'de str, Error> {
        if self.value.is_number() || self.value.is_boolean() {
            if let Some(spelling) =
                self.cursor.source.and_then(|source| source.map.scalar(source.index, &self.cursor.path))
            {
                *self.value = spelling.into();
            } else if !self.value.is_f64() {
                *self.value = self.value.to_string().into();
            }
        }
        match self.value {
            Value::String(text) => Ok(text),
            other => Err(Error::custom(format_args!("{}; put text in quotes", type_error(other, expected)))),
        }
    }

    /// Converts a string to the number or the boolean that it spells, if that has the expected type.
    fn into_parsed(self, has_expected_type: fn(&Value) -> bool) -> &'de Value {
        let parsed = match (&*self.value, self.cursor.source) {
            (Value::String(text), Some(_)) => parse_scalar(&text.trim().to_ascii_lowercase(), b"-+_"),
            // Without a source the string may have come from a pod, so only the simplest forms are parsed.
            (Value::String(text), None) => parse_scalar(text, b"-"),
            _ => None,
        };
        if let Some(parsed) = parsed
            && has_expected_type(&parsed)
        {
            *self.value = parsed;
        }
        self.value
    }

    /// Converts a quantity that was written as a number to a string, which is how Kubernetes writes quantities.
    fn normalize_quantity(&mut self) {
        if let Value::Number(number) = &*self.value {
            let text = match number.as_f64() {
                // serde_json would write `1.0` and `1e21`, where k8s-openapi writes `1` and all of the digits.
                Some(fraction) if number.is_f64() => fraction.to_string(),
                _ => number.to_string(),
            };
            *self.value = text.into();
        }
    }
}

impl<'de> Deserializer<'de> for Coercer<'de, '_> {
    type Error = Error;

    /// Reads a field that takes several types, such as an `IntOrString`. Its value keeps its type, with two exceptions.
    ///
    /// A `port` of digits becomes a number, because Kubernetes would take it for a port's name, and no name is all
    /// digits. A boolean in a value that has no `source` becomes a string. No such field takes a boolean, but `true` is
    /// a valid name for a port, and an expression can yield it.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.cursor.path.last(), Some(PathSegment::Key("port")))
            && let Some(port) = self.value.as_str().and_then(|text| text.parse::<u16>().ok())
        {
            *self.value = port.into();
        }
        if self.value.is_boolean() && self.cursor.source.is_none() {
            return self.deserialize_str(visitor);
        }
        (&*self.value).deserialize_any(visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.into_string(&visitor)?;
        visitor.visit_borrowed_str(text)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.into_parsed(Value::is_boolean).deserialize_bool(visitor)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.into_parsed(Value::is_number).deserialize_i32(visitor)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.into_parsed(Value::is_number).deserialize_i64(visitor)
    }

    /// A null stays, even in a required field. The API server reads it there as the field's zero value.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(mut self, name: &str, visitor: V) -> Result<V::Value, Error> {
        if name == "Quantity" && self.cursor.source.is_some() {
            self.normalize_quantity();
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Array(items) => {
                visitor.visit_seq(ListItems { rest: items.iter_mut().enumerate(), cursor: self.cursor })
            }
            other => Err(type_error(other, &visitor)),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Object(fields) => {
                visitor.visit_map(ObjectFields { rest: fields.iter_mut(), current: None, cursor: self.cursor })
            }
            other => Err(type_error(other, &visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // `position: {first}` means the same as `position: first`.
        if self.value.is_object() {
            return (&*self.value).deserialize_enum(name, variants, visitor);
        }
        let variant = self.into_string(&visitor)?;
        visitor.visit_enum(BorrowedStrDeserializer::new(variant))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.cursor.unknown_fields.push(self.cursor.path_text());
        visitor.visit_unit()
    }

    // No field of a pod has one of these types.
    serde::forward_to_deserialize_any! {
        i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

struct ListItems<'de, 'a> {
    rest: std::iter::Enumerate<std::slice::IterMut<'de, Value>>,
    cursor: &'a mut Cursor<'de>,
}

impl<'de> serde::de::SeqAccess<'de> for ListItems<'de, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((index, item)) = self.rest.next() else { return Ok(None) };
        self.cursor.descend(PathSegment::Index(index), item, seed).map(Some)
    }
}

struct ObjectFields<'de, 'a> {
    rest: serde_json::map::IterMut<'de>,
    /// The field whose key has been read, and whose value comes next.
    current: Option<(&'de str, &'de mut Value)>,
    cursor: &'a mut Cursor<'de>,
}

impl<'de> serde::de::MapAccess<'de> for ObjectFields<'de, '_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.current = Some((key, value));
        seed.deserialize(BorrowedStrDeserializer::new(key)).map(Some)
    }

    #[inline(never)]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let (key, value) = self.current.take().expect("serde reads a key before its value");
        self.cursor.descend(PathSegment::Key(key), value, seed)
    }
}

/// Parses `text` as YAML, if it is short and has only letters, digits and `punctuation`.
fn parse_scalar(text: &str, punctuation: &[u8]) -> Option<Value> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || punctuation.contains(&byte);
    if text.len() > MAX_PARSED_LENGTH || !text.bytes().all(is_allowed) {
        return None;
    }
    yaml::parse(text).ok()?.pop()
}

#[cold]
fn type_error(value: &Value, expected: &dyn Expected) -> Error {
    let found = match value {
        Value::Null => Unexpected::Unit,
        Value::Bool(flag) => Unexpected::Bool(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => Unexpected::Signed(integer),
            None => Unexpected::Float(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => Unexpected::Str(text),
        Value::Array(_) => Unexpected::Seq,
        Value::Object(_) => Unexpected::Map,
    };
    Error::invalid_type(found, expected)
}

/// The length of the longest string that is tried as a number or a boolean. Any 64-bit integer fits.
const MAX_PARSED_LENGTH: usize = 23;

#[cfg(test)]
mod tests {
    use hookway_base::yaml::SourceMap;
    use k8s_openapi::api::core::v1::PodSpec;
    use serde_json::json;

    use super::*;

    fn coerce_text(text: &str) -> Result<Value, String> {
        let mut spec = yaml::parse(text).unwrap().remove(0);
        coerce::<PodSpec>(&mut spec, Some(DocumentSource { map: &SourceMap::new(text), index: 0 }))?;
        Ok(spec)
    }

    #[test]
    fn scalars_take_the_type_of_their_field() {
        let spec = |argument, mode, flag| {
            json!({
                "containers": [{"args": [argument, "yes"], "tty": flag, "new": "1"}],
                "volumes": [{"secret": {"defaultMode": mode}}],
            })
        };
        let mut loose = spec(json!(8080), json!("0644"), json!("yes"));
        coerce::<PodSpec>(&mut loose, None).unwrap();
        assert_eq!(loose, spec(json!("8080"), json!(420), json!(true)));

        let error = |mut spec| coerce::<PodSpec>(&mut spec, None).unwrap_err();
        assert!(error(spec(json!(1.10), json!(1), json!(true))).ends_with("put text in quotes"));
        assert!(error(spec(json!("a"), json!("{a: 1}"), json!(true))).starts_with("volumes[0].secret.defaultMode: "));
    }

    #[test]
    fn without_a_source_a_boolean_port_becomes_a_name() {
        let spec = |port: Value| json!({"containers": [{"livenessProbe": {"tcpSocket": {"port": port}}}]});
        let mut loose = spec(json!(true));
        coerce::<PodSpec>(&mut loose, None).unwrap();
        assert_eq!(loose, spec(json!("true")));
    }

    #[test]
    fn a_port_of_digits_becomes_a_number_in_every_probe_and_hook() {
        let spec = |port: Value| {
            let handler = json!({"httpGet": {"port": port}, "tcpSocket": {"port": port}});
            json!({"containers": [{
                "livenessProbe": handler,
                "readinessProbe": handler,
                "startupProbe": handler,
                "lifecycle": {"postStart": handler, "preStop": handler},
                "resources": {"limits": {"cpu": "2"}},
            }]})
        };
        let mut loose = spec(json!("8080"));
        coerce::<PodSpec>(&mut loose, None).unwrap();
        assert_eq!(loose, spec(json!(8080)));
    }

    #[test]
    fn with_a_source_strings_keep_their_spelling_and_quantities_become_strings() {
        let text = "containers:
            - args: [1.10, 0x1F, True, 1e3, &mode 0644, *mode]
              resources: {limits: {cpu: 0.50, memory: 1e3, pods: 2}}
              livenessProbe: {tcpSocket: {port: 80}, periodSeconds: '1_0'}";
        let container = json!({
            "args": ["1.10", "0x1F", "True", "1e3", "0644", "0644"],
            "resources": {"limits": {"cpu": "0.5", "memory": "1000", "pods": "2"}},
            "livenessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 10},
        });
        assert_eq!(coerce_text(text).unwrap()["containers"][0], container);
    }

    #[test]
    fn an_error_has_the_path_and_the_line_of_the_faulty_value() {
        assert_eq!(
            coerce_text("containers:\n- name: a\n- name: b\n  tty: maybe\n").unwrap_err(),
            r#"containers[1].tty: invalid type: string "maybe", expected a boolean at line 4"#
        );
    }
}
