//! OpenAPI schemas of the values that may be written in more than one way.

use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder, OneOfBuilder, Schema, SchemaType, Type};
use utoipa::{PartialSchema, ToSchema};

use crate::{After, Bytes, Count, Milli, OneOf, Span, Text};

macro_rules! text_or {
    ($($name:ident: $other:ident, $description:literal;)*) => {$(
        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                let types = SchemaType::from_iter([Type::String, Type::$other]);
                ObjectBuilder::new().schema_type(types).description(Some($description)).into()
            }
        }

        impl ToSchema for $name {}
    )*};
}

text_or! {
    Milli: Number, "An amount in steps of 0.001, such as 2, 0.5 or \"500m\".";
    Bytes: Number, "A number of bytes, or a size such as \"512Mi\" or \"2G\".";
    Span: Number, "A number of seconds, or a duration such as \"100ms\", \"1h30m\" or \"2d\".";
    Count: Integer, "A whole number from 0, or a size such as \"10Gi\".";
    After: Integer, "A job's id, or the name of a job of the same submission. In a stage, another stage's name.";
}

/// Only TOML and YAML may leave it unquoted.
impl PartialSchema for Text {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl ToSchema for Text {}

impl PartialSchema for OneOf {
    fn schema() -> RefOr<Schema> {
        let either = OneOfBuilder::new().item(Text::schema()).item(ArrayBuilder::new().items(Text::schema()));
        either.description(Some("A value, or a list of values of which any will do.")).into()
    }
}

impl ToSchema for OneOf {}
