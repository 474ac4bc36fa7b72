//! A serde deserializer that reads a call of a test script from its method's name and its
//! parameters.
//!
//! The method selects the variant of an enum, and the parameters fill that variant's fields.
//! serde's own adjacently tagged enums come close, but the script's protocol needs three more
//! things:
//!
//! - An error names the parameter that is wrong.
//! - A parameter that is left out is the same as `null`, even if `params` is left out as a whole.
//! - Unknown parameters are ignored, even by a method that takes none.

use std::fmt::{self, Display};

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};
use serde_json::Value;

/// Reads an enum whose variants are named after methods, or a struct of only some parameters.
pub(super) fn parse<T: DeserializeOwned>(
    method: &str,
    params: &Value,
) -> Result<T, ParameterError> {
    T::deserialize(CallDeserializer { method, params })
}

/// Why a request does not fit a type.
#[derive(Debug)]
pub(super) enum ParameterError {
    /// The enum has no variant for the method.
    UnknownMethod,
    WrongParameter {
        name: &'static str,
        cause: serde_json::Error,
    },
    /// The type has a shape that this deserializer does not support.
    UnsupportedType(String),
}

impl Display for ParameterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownMethod => f.write_str("unknown method"),
            Self::WrongParameter { cause, .. } => cause.fmt(f),
            Self::UnsupportedType(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for ParameterError {}

impl de::Error for ParameterError {
    fn custom<T: Display>(message: T) -> Self {
        Self::UnsupportedType(message.to_string())
    }

    fn unknown_variant(_variant: &str, _expected: &'static [&'static str]) -> Self {
        Self::UnknownMethod
    }
}

#[derive(Clone, Copy)]
struct CallDeserializer<'de> {
    method: &'de str,
    params: &'de Value,
}

impl<'de> de::Deserializer<'de> for CallDeserializer<'de> {
    type Error = ParameterError;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ParameterError> {
        visitor.visit_enum(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ParameterError> {
        visitor.visit_map(FieldReader { remaining_fields: fields, params: self.params })
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, ParameterError> {
        Err(de::Error::custom("a call has to be an enum or a struct"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl<'de> de::EnumAccess<'de> for CallDeserializer<'de> {
    type Error = ParameterError;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self), ParameterError> {
        Ok((seed.deserialize(StrDeserializer::<ParameterError>::new(self.method))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for CallDeserializer<'de> {
    type Error = ParameterError;

    fn unit_variant(self) -> Result<(), ParameterError> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<S::Value, ParameterError> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(
        self,
        _length: usize,
        visitor: V,
    ) -> Result<V::Value, ParameterError> {
        de::Deserializer::deserialize_any(self, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ParameterError> {
        de::Deserializer::deserialize_struct(self, "", fields, visitor)
    }
}

/// Presents the parameters as a map that has exactly the fields of the struct that is being read.
struct FieldReader<'de> {
    remaining_fields: &'static [&'static str],
    params: &'de Value,
}

impl<'de> de::MapAccess<'de> for FieldReader<'de> {
    type Error = ParameterError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ParameterError> {
        let Some(name) = self.remaining_fields.first() else { return Ok(None) };
        seed.deserialize(StrDeserializer::new(name)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, ParameterError> {
        let name = *self
            .remaining_fields
            .split_off_first()
            .expect("serde asks for a key before its value");
        // Indexing gives `null` for a missing key, and for any value that is not an object.
        seed.deserialize(&self.params[name])
            .map_err(|cause| ParameterError::WrongParameter { name, cause })
    }
}
