//! Conversion between the fields of an op and stored attributes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use tensor_core::{Scalar, Tensor};
use tensor_graph::ir::{
    AttentionConfig, AxisList, BinaryOp, BitwiseEq, Body, Causality, CompareOp, Distribution,
    Fourier, LinalgOp, LoopKind, ReduceOp, Type, UnaryOp, Window,
};
use tensor_graph::ir::{CustomKernel, IrGraph};
use tensor_graph::{Dim, ScatterMode, unwrap_custom_op, wrap_custom_op};

use super::program::{ProgramLoader, ProgramSaver};
use super::record::{Attribute, parse_dim};
use crate::binary::serialization::{from_stored_name, to_stored_name};
use crate::error::{Error, Result, quote_truncated};

/// Collects the attributes of a node that is being saved.
pub(super) struct Writer<'a, 'w> {
    pub(super) attributes: BTreeMap<&'a str, Attribute<'a>>,
    pub(super) saver: &'w mut ProgramSaver<'a>,
}

/// The attributes of a node that is being loaded. Each is removed when it is read.
pub(super) struct Reader<'a, 'r> {
    pub(super) attributes: BTreeMap<&'a str, Attribute<'a>>,
    pub(super) ty: &'r Type,
    pub(super) loader: &'r mut ProgramLoader<'a>,
}

pub(super) trait Field: Sized {
    fn store<'a>(&'a self, key: &'static str, writer: &mut Writer<'a, '_>) -> Result<()>;
    fn load(key: &str, reader: &mut Reader<'_, '_>) -> Result<Self>;
}

impl<'a> Writer<'a, '_> {
    fn write_attribute(&mut self, key: &'static str, attribute: Attribute<'a>) -> Result<()> {
        self.attributes.insert(key, attribute);
        Ok(())
    }

    fn write_text(&mut self, key: &'static str, text: impl Into<Cow<'a, str>>) -> Result<()> {
        self.write_attribute(key, Attribute::Text(text.into()))
    }

    fn write_sizes(&mut self, key: &'static str, sizes: &[usize]) -> Result<()> {
        self.write_attribute(
            key,
            Attribute::Integers(sizes.iter().map(|&size| size as u64).collect()),
        )
    }
}

fn make_invalid_attribute_error(key: &str) -> Error {
    Error::invalid(format!("the attribute {key:?} is missing or invalid"))
}

/// Removes and returns an attribute, which must be of the given kind.
macro_rules! take {
    ($reader:expr, $key:expr, $kind:ident) => {
        match $reader.attributes.remove($key) {
            Some(Attribute::$kind(value)) => value,
            _ => return Err(make_invalid_attribute_error($key)),
        }
    };
}

impl Reader<'_, '_> {
    fn read_sizes(&mut self, key: &str) -> Result<Vec<usize>> {
        let integers = take!(self, key, Integers).into_iter();
        integers
            .map(|integer| integer.try_into().map_err(|_| make_invalid_attribute_error(key)))
            .collect()
    }

    fn read_array<const N: usize>(&mut self, key: &str) -> Result<[usize; N]> {
        self.read_sizes(key)?.try_into().map_err(|_| make_invalid_attribute_error(key))
    }

    /// Reads a tensor that has the node's dtype and shape.
    fn read_tensor(&mut self, key: &str) -> Result<Tensor> {
        let shape = self.ty.shape.fixed().ok_or_else(|| make_invalid_attribute_error(key))?;
        Ok(Tensor::from_bytes(self.ty.dtype, shape, &take!(self, key, Bytes))?)
    }
}

/// Implements [`Field`] from two expressions: one that stores `$value`, and one that loads it.
macro_rules! fields {
    (|$value:ident, $key:ident, $writer:ident, $reader:ident| $($($type:ty),+ => $store:expr, $load:expr;)*) => {$($(
        impl Field for $type {
            fn store<'a>(&'a self, $key: &'static str, $writer: &mut Writer<'a, '_>) -> Result<()> {
                let $value = self;
                $store
            }

            fn load($key: &str, $reader: &mut Reader<'_, '_>) -> Result<Self> {
                $load
            }
        }
    )+)*};
}

const SCATTER_MODES: [(ScatterMode, &str); 3] =
    [(ScatterMode::Replace, "replace"), (ScatterMode::Add, "add"), (ScatterMode::Max, "max")];
const CAUSALITIES: [(Causality, &str); 3] = [
    (Causality::None, "none"),
    (Causality::FromStart, "from_start"),
    (Causality::FromEnd, "from_end"),
];
const FOURIER_KINDS: [(Fourier, &str); 4] = [
    (Fourier::Forward, "forward"),
    (Fourier::Backward, "backward"),
    (Fourier::OfReal, "of_real"),
    (Fourier::ToReal, "to_real"),
];
const LOOP_KINDS: [(LoopKind, &str); 2] =
    [(LoopKind::While, "while"), (LoopKind::Counted, "counted")];

fields! {
    |value, key, writer, reader|
    usize => writer.write_sizes(key, &[*value]), reader.read_array(key).map(|[size]| size);
    bool => writer.write_sizes(key, &[usize::from(*value)]),
        reader.read_array(key).map(|[flag]| flag != 0);
    u64 => writer.write_attribute(key, Attribute::Integers(vec![*value])),
        <[u64; 1]>::try_from(take!(reader, key, Integers))
            .map(|[n]| n)
            .map_err(|_| make_invalid_attribute_error(key));
    AxisList => writer.write_sizes(key, value), reader.read_sizes(key).map(Self::from);
    BitwiseEq<f64> => writer.write_attribute(key, Attribute::Float(value.0)),
        Ok(BitwiseEq(take!(reader, key, Float)));
    Arc<str> => writer.write_text(key, &**value), Ok(take!(reader, key, Text).into());
    Dim => writer.write_text(key, value.to_string()), parse_dim(&take!(reader, key, Text));
    BitwiseEq<Arc<Tensor>> =>
        writer.write_attribute(key, Attribute::Bytes(value.as_bytes()?.into())),
        Ok(BitwiseEq(Arc::new(reader.read_tensor(key)?)));
    BitwiseEq<Scalar> => writer.write_attribute(
            key,
            Attribute::Bytes(Tensor::scalar(value.0).as_bytes()?.to_vec().into()),
        ),
        Ok(BitwiseEq(reader.read_tensor(key)?.to_scalar()?));
    ScatterMode => writer.write_text(key, to_stored_name(&SCATTER_MODES, *value)?),
        from_stored_name(&SCATTER_MODES, &take!(reader, key, Text));
    Causality => writer.write_text(key, to_stored_name(&CAUSALITIES, *value)?),
        from_stored_name(&CAUSALITIES, &take!(reader, key, Text));
    Option<BitwiseEq<f64>> => value.iter().try_for_each(|number| number.store(key, writer)),
        reader.attributes.contains_key(key).then(|| Field::load(key, reader)).transpose();
    Fourier => writer.write_text(key, to_stored_name(&FOURIER_KINDS, *value)?),
        from_stored_name(&FOURIER_KINDS, &take!(reader, key, Text));
    BitwiseEq<Arc<IrGraph>> =>
        writer.saver.save_graph(value).and_then(|index| writer.write_sizes(key, &[index])),
        reader.read_array(key)
            .and_then(|[index]| reader.loader.load_graph(index))
            .map(|rule| BitwiseEq(Arc::new(rule)));
    UnaryOp, BinaryOp, CompareOp, ReduceOp, LinalgOp => writer.write_text(key, value.name()), {
        let name = take!(reader, key, Text);
        Self::from_name(&name).ok_or_else(|| Error::unknown(&name))
    };
}

impl Field for Window {
    fn store<'a>(&'a self, _: &'static str, writer: &mut Writer<'a, '_>) -> Result<()> {
        writer.write_sizes("size", &self.size)?;
        writer.write_sizes("stride", &self.stride)?;
        writer.write_sizes("dilation", &self.dilation)?;
        writer.write_sizes("pad_before", &self.pad_before)
    }

    fn load(_: &str, reader: &mut Reader<'_, '_>) -> Result<Self> {
        Ok(Self {
            size: reader.read_array("size")?,
            stride: reader.read_array("stride")?,
            dilation: reader.read_array("dilation")?,
            pad_before: reader.read_array("pad_before")?,
        })
    }
}

impl Field for AttentionConfig {
    fn store<'a>(&'a self, _: &'static str, writer: &mut Writer<'a, '_>) -> Result<()> {
        self.scale.store("scale", writer)?;
        self.causality.store("causality", writer)?;
        self.window.store("window", writer)?;
        self.soft_cap.store("soft_cap", writer)?;
        self.dropout.store("dropout", writer)
    }

    fn load(_: &str, reader: &mut Reader<'_, '_>) -> Result<Self> {
        Ok(Self {
            scale: Field::load("scale", reader)?,
            causality: Field::load("causality", reader)?,
            window: Field::load("window", reader)?,
            soft_cap: Field::load("soft_cap", reader)?,
            dropout: Field::load("dropout", reader)?,
        })
    }
}

impl Field for Distribution {
    fn store<'a>(&'a self, key: &'static str, writer: &mut Writer<'a, '_>) -> Result<()> {
        match self {
            Self::Uniform => writer.write_text(key, "uniform"),
            Self::Normal => writer.write_text(key, "normal"),
            Self::Bernoulli(probability) => {
                probability.store("probability", writer)?;
                writer.write_text(key, "bernoulli")
            }
        }
    }

    fn load(key: &str, reader: &mut Reader<'_, '_>) -> Result<Self> {
        match &*take!(reader, key, Text) {
            "uniform" => Ok(Self::Uniform),
            "normal" => Ok(Self::Normal),
            "bernoulli" => Field::load("probability", reader).map(Self::Bernoulli),
            other => Err(Error::unknown(other)),
        }
    }
}

impl Field for BitwiseEq<Arc<Body>> {
    fn store<'a>(&'a self, key: &'static str, writer: &mut Writer<'a, '_>) -> Result<()> {
        let Body {
            graph: step,
            carry_count: carries,
            sequence_count: sequences,
            length,
            reverse,
            kind: steps,
        } = &*self.0;
        let list = writer.saver.save_graph(step)?;
        writer.write_sizes(key, &[list])?;
        carries.store("carries", writer)?;
        sequences.store("sequences", writer)?;
        length.store("length", writer)?;
        // Omitted for scans, so that releases that support only scans can still load the file.
        if *steps != LoopKind::Scan {
            writer.write_text("steps", to_stored_name(&LOOP_KINDS, *steps)?)?;
        }
        reverse.store("reverse", writer)
    }

    fn load(key: &str, reader: &mut Reader<'_, '_>) -> Result<Self> {
        let list = Field::load(key, reader)?;
        Ok(BitwiseEq(Arc::new(Body {
            graph: reader.loader.load_graph(list)?,
            carry_count: Field::load("carries", reader)?,
            sequence_count: Field::load("sequences", reader)?,
            length: Field::load("length", reader)?,
            reverse: Field::load("reverse", reader)?,
            kind: match reader.attributes.contains_key("steps") {
                true => from_stored_name(&LOOP_KINDS, &take!(reader, "steps", Text))?,
                false => LoopKind::Scan,
            },
        })))
    }
}

impl Field for BitwiseEq<Arc<dyn CustomKernel>> {
    fn store<'a>(&'a self, key: &'static str, writer: &mut Writer<'a, '_>) -> Result<()> {
        let (custom, ops) = (unwrap_custom_op(self), &mut writer.saver.custom_ops);
        if !ops.iter().any(|op| Arc::ptr_eq(op, custom)) {
            ops.push(custom.clone());
        }
        if self.has_multiple_results() {
            true.store("multiple_results", writer)?;
        }
        writer.write_text("settings", custom.settings())?;
        writer.write_text(key, self.name())
    }

    fn load(key: &str, reader: &mut Reader<'_, '_>) -> Result<Self> {
        let (name, settings) = (take!(reader, key, Text), take!(reader, "settings", Text));
        let has_multiple_results = reader.attributes.contains_key("multiple_results")
            && bool::load("multiple_results", reader)?;
        let mut supplied = reader.loader.custom_ops.iter();
        let op = supplied.find(|op| op.name() == name && op.settings() == settings);
        op.map(|op| wrap_custom_op(op.clone(), has_multiple_results)).ok_or_else(|| {
            let [name, settings] = [name, settings].map(|text| quote_truncated(&text));
            Error::unsupported(format!(
                "no custom op {name} with settings {settings} was supplied; pass it to `custom_op`"
            ))
        })
    }
}
