//! The serialized form of a program. These records define the format: see `docs/formats.md`.
//!
//! They are independent of the op set, so a new op or attribute needs no new version. Strings and
//! bytes borrow from the file, so a corrupt length cannot cause an allocation.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use tensor_graph::{Dim, Dims, Type};

use crate::error::{self, Error};

/// Limited because parsing expands products in a dim expression, which takes superlinear time.
const MAX_DIM_TEXT_BYTES: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct ProgramRecord<'a> {
    /// The declared inputs. An input that no node reads may still bind a symbolic dim.
    #[serde(borrow)]
    pub(super) inputs: Vec<(&'a str, TypeRecord<'a>)>,
    /// The scan bodies, each before the graph that uses it, followed by the main graph.
    pub(super) lists: Vec<GraphRecord<'a>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct GraphRecord<'a> {
    #[serde(borrow)]
    pub(super) nodes: Vec<NodeRecord<'a>>,
    pub(super) outputs: Vec<usize>,
    pub(super) assignments: Vec<(&'a str, usize)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NodeRecord<'a> {
    pub(super) op: &'a str,
    pub(super) attributes: BTreeMap<&'a str, Attribute<'a>>,
    pub(super) operands: Vec<usize>,
    pub(super) ty: TypeRecord<'a>,
    pub(super) group: Option<&'a str>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TypeRecord<'a> {
    dtype: &'a str,
    shape: Vec<Text<'a>>,
}

/// Variants are serialized by index, so new ones must be appended.
#[derive(Serialize, Deserialize)]
pub(super) enum Attribute<'a> {
    Integers(Vec<u64>),
    Float(f64),
    Text(#[serde(borrow)] Cow<'a, str>),
    Bytes(#[serde(borrow, serialize_with = "serialize_as_bytes")] Cow<'a, [u8]>),
}

#[derive(Serialize, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn serialize_as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl TypeRecord<'_> {
    pub(super) fn new(ty: &Type) -> Self {
        let shape = ty.shape.iter().map(|dim| Text(dim.to_string().into())).collect();
        Self { dtype: ty.dtype.name(), shape }
    }

    pub(super) fn parse_type(&self) -> error::Result<Type> {
        let shape =
            self.shape.iter().map(|dim| parse_dim(&dim.0)).collect::<error::Result<Dims>>()?;
        Ok(Type::new(self.dtype.parse().map_err(|_| Error::unknown(self.dtype))?, shape))
    }
}

pub(super) fn parse_dim(text: &str) -> error::Result<Dim> {
    if text.len() > MAX_DIM_TEXT_BYTES {
        return Err(Error::unsupported(format!(
            "a dim expression must be at most {MAX_DIM_TEXT_BYTES} bytes, got {}",
            text.len()
        )));
    }
    Ok(text.parse()?)
}
