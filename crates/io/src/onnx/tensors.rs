//! ONNX's element types and stored tensors.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use tensor_core::DType::{self, *};
use tensor_core::{Shape, Tensor};
use tensor_graph::{Graph, ParamKind, ScatterMode};

use super::proto;
use crate::error::{Error, Result, quote_truncated, with_tensor_context};

/// Limits the dense size of a sparse tensor, which the file size does not bound.
const MAX_SPARSE_BYTES: usize = 1 << 31;

/// Each element type's name and dtype, by its code.
#[rustfmt::skip]
const ELEMENT_TYPES: [(&str, Option<DType>); 29] = [
    ("undefined", None), ("float", Some(F32)), ("uint8", Some(U8)), ("int8", Some(I8)),
    ("uint16", Some(U16)), ("int16", Some(I16)), ("int32", Some(I32)), ("int64", Some(I64)),
    ("string", None), ("bool", Some(Bool)), ("float16", Some(F16)), ("double", Some(F64)),
    ("uint32", Some(U32)), ("uint64", Some(U64)), ("complex64", None), ("complex128", None),
    ("bfloat16", Some(BF16)), ("float8e4m3fn", None), ("float8e4m3fnuz", None),
    ("float8e5m2", None), ("float8e5m2fnuz", None), ("uint4", None), ("int4", None),
    ("float4e2m1", None), ("float8e8m0", None), ("uint2", None), ("int2", None),
    ("float6e2m3", None), ("float6e3m2", None),
];

const PARAM_KINDS: [(ParamKind, &str); 3] = [
    (ParamKind::Trainable, "parameter kind: trainable"),
    (ParamKind::Frozen, "parameter kind: frozen"),
    (ParamKind::State, "parameter kind: state"),
];

/// Returns the dtype of an element type code, or the type's name if it is unsupported.
pub(super) fn dtype_from_code(code: impl Into<i64>) -> Result<DType, String> {
    let code = code.into();
    match usize::try_from(code).ok().and_then(|code| ELEMENT_TYPES.get(code)) {
        Some((name, dtype)) => dtype.ok_or_else(|| format!("element type {name}")),
        None => Err(format!("element type {code}")),
    }
}

pub(super) fn dtype_to_code(dtype: DType) -> i32 {
    ELEMENT_TYPES
        .iter()
        .position(|(_, candidate)| *candidate == Some(dtype))
        .map_or(0, |code| code as i32)
}

/// Returns the `doc_string` that records an initializer's kind, for which ONNX has no field.
pub(super) fn format_param_kind(kind: ParamKind) -> &'static str {
    PARAM_KINDS.iter().find(|(candidate, _)| *candidate == kind).map_or("", |(_, text)| text)
}

pub(super) fn parse_param_kind(doc_string: &str) -> Option<ParamKind> {
    PARAM_KINDS.iter().find(|(_, text)| *text == doc_string).map(|&(kind, _)| kind)
}

/// Encodes the name, dtype and shape of `tensor`, without its data.
pub(super) fn to_proto_header(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: name.into(),
        dims: tensor.shape().iter().map(|&len| len as i64).collect(),
        data_type: dtype_to_code(tensor.dtype()),
        ..Default::default()
    }
}

pub(super) fn to_proto(name: &str, tensor: &Tensor) -> tensor_core::Result<proto::Tensor> {
    let raw_data = Some(tensor.contiguous()?.as_bytes()?.to_vec());
    Ok(proto::Tensor { raw_data, ..to_proto_header(name, tensor) })
}

/// Decodes a tensor. `model_path` is needed to locate external data.
pub(super) fn from_proto(stored: &proto::Tensor, model_path: Option<&Path>) -> Result<Tensor> {
    with_tensor_context(&stored.name, || {
        let dtype = dtype_from_code(stored.data_type).map_err(Error::unsupported)?;
        let shape = shape_from_dims(&stored.dims)?;
        if stored.is_external {
            return read_external_data(stored, model_path, dtype, shape);
        }
        Ok(match (&stored.raw_data, dtype) {
            (Some(bytes), _) => Tensor::from_bytes(dtype, shape, bytes)?,
            (_, F32) => Tensor::from_slice(&stored.float_data, shape)?,
            (_, F64) => Tensor::from_slice(&stored.double_data, shape)?,
            (_, I64) => Tensor::from_slice(&stored.int64_data, shape)?,
            (_, U32 | U64) => Tensor::from_slice(&stored.uint64_data, shape)?.cast(dtype)?,
            (_, F16 | BF16) => {
                let bits = Tensor::from_slice(&stored.int32_data, &shape)?.cast(U16)?;
                Tensor::from_bytes(dtype, shape, bits.as_bytes()?)?
            }
            _ => Tensor::from_slice(&stored.int32_data, shape)?.cast(dtype)?,
        })
    })
}

/// Reads a sparse tensor as a dense one.
pub(super) fn from_sparse_proto(
    stored: &proto::SparseTensor,
    model_path: Option<&Path>,
) -> Result<Tensor> {
    let component = |field: &str, component: &Option<proto::Tensor>| match component {
        Some(component) => from_proto(component, model_path),
        None => Err(Error::invalid(format!(
            "sparse tensor {} is missing `{field}`",
            quote_truncated(stored.name())
        ))),
    };
    let (values, indices) =
        (component("values", &stored.values)?, component("indices", &stored.indices)?);
    with_tensor_context(stored.name(), || {
        let (dtype, shape) = (values.dtype(), shape_from_dims(&stored.dims)?);
        if shape.byte_count(dtype)? > MAX_SPARSE_BYTES {
            return Err(Error::unsupported(format!(
                "sparse {dtype}{shape} would take over 2 GiB as a dense tensor, which is the limit"
            )));
        }
        let g = Graph::new();
        let (mut zeros, mut coordinates) = (g.zeros(dtype, &shape), g.constant(&indices));
        if indices.rank() == 1 {
            (zeros, coordinates) = (zeros.flatten(0), coordinates.unsqueeze(1));
        }
        let dense = zeros.scatter_nd(coordinates, g.constant(&values), ScatterMode::Replace);
        Ok(dense.reshape(&shape).value()?)
    })
}

fn shape_from_dims(dims: &[i64]) -> Result<Shape> {
    let sizes = dims.iter().map(|&len| usize::try_from(len));
    sizes.collect::<Result<_, _>>().map_err(|_| {
        Error::invalid(format!(
            "`dims` must be non-negative, got {}",
            quote_truncated(&format!("{dims:?}"))
        ))
    })
}

fn read_external_data(
    stored: &proto::Tensor,
    model_path: Option<&Path>,
    dtype: DType,
    shape: Shape,
) -> Result<Tensor> {
    let field =
        |key: &str| Some(&stored.external_data.iter().find(|entry| entry.key == key)?.value);
    let number = |key| {
        let number = field(key).map(|text| text.parse::<u64>()).transpose();
        number.map_err(|_| {
            Error::invalid(format!(
                "external data `{key}` must be an unsigned integer, got {}",
                quote_truncated(field(key).map_or("", String::as_str))
            ))
        })
    };
    let Some(model_path) = model_path else {
        return Err(Error::unsupported("the data is external: load the model from a path"));
    };
    let location = field("location").map_or("", String::as_str);
    let mut file = File::open(resolve_external_path(model_path, location)?)?;
    let (offset, byte_count) = (number("offset")?.unwrap_or(0), shape.byte_count(dtype)? as u64);
    let available = file.metadata()?.len().saturating_sub(offset);
    let size_error = |actual: String| {
        Error::invalid(format!(
            "{} does not hold {dtype}{shape} at offset {offset}: expected {byte_count} bytes, got \
             {actual}",
            quote_truncated(location)
        ))
    };
    if available < byte_count {
        return Err(size_error(available.to_string()));
    }
    if let Some(length) = number("length")?.filter(|&length| length != byte_count) {
        return Err(size_error(format!("`length` {length}")));
    }
    file.seek(SeekFrom::Start(offset))?;
    Tensor::from_bytes_with(dtype, shape, |bytes| Ok(file.read_exact(bytes)?))
}

/// Reads the external tensors of the nodes of `graph` and of its subgraphs into memory, so that a
/// loaded model does not depend on a data file that a later save removes.
pub(super) fn inline_external_constants(
    graph: &mut proto::Graph,
    model_path: Option<&Path>,
) -> Result<()> {
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        let mut stored_tensors: Vec<_> = attribute.t.as_deref_mut().into_iter().collect();
        if let Some(subgraph) = attribute.g.as_deref_mut() {
            inline_external_constants(subgraph, model_path)?;
            stored_tensors.extend(&mut subgraph.initializer);
        }
        for stored in stored_tensors.into_iter().filter(|stored| stored.is_external) {
            *stored = to_proto(&stored.name, &from_proto(stored, model_path)?)?;
        }
    }
    Ok(())
}

/// Resolves `location` to a regular file, which must be inside the model's directory.
fn resolve_external_path(model_path: &Path, location: &str) -> Result<PathBuf> {
    let location_error = |reason: &str| {
        Error::invalid(format!("external data {} {reason}", quote_truncated(location)))
    };
    let outside_error = || location_error("is outside the model's directory");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(descends) {
        return Err(outside_error());
    }
    let directory = fs::canonicalize(model_path.parent().ok_or_else(outside_error)?)?;
    // If the model is a symbolic link, its data may be next to the link's target.
    let file = fs::canonicalize(directory.join(location))
        .or_else(|_| fs::canonicalize(fs::canonicalize(model_path)?.with_file_name(location)));
    let file = file.map_err(|error| location_error(&format!("cannot be read: {error}")))?;
    // In a download cache, the model and its data are both symlinks into one blob directory.
    if !file.starts_with(&directory) && file.parent() != fs::canonicalize(model_path)?.parent() {
        return Err(outside_error());
    }
    if file.is_file() { Ok(file) } else { Err(location_error("is not a regular file")) }
}
