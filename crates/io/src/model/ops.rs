//! The stored name and attributes of each op.

use tensor_graph::ir::{Op, ReduceOp};

use super::field::{Field, Reader, Writer};
use crate::error::{Error, Result};

/// Generates the serializer and the deserializer from the table of primitives.
macro_rules! stored_ops {
    ($($(#[$family_doc:meta])* $family:ident {$(
        $(#[$doc:meta])* $name:literal => $variant:ident
            $(($only:ident as $only_key:literal: $only_type:ty))?
            $({ $($field:ident as $key:literal: $type:ty),* $(,)? })?,
    )*})*) => {
        /// Writes the attributes of `op`, and returns its stored name.
        pub(super) fn serialize_op<'a>(op: &'a Op, writer: &mut Writer<'a, '_>) -> Result<&'static str> {
            match op {
                $($(Op::$variant $(($only))? $({ $($field),* })? => {
                    $($only.store($only_key, writer)?;)?
                    $($($field.store($key, writer)?;)*)?
                })*)*
            }
            Ok(op.stored_name())
        }

        pub(super) fn deserialize_op(name: &str, reader: &mut Reader<'_, '_>) -> Result<Op> {
            Ok(match name {
                $($($name => Op::$variant
                    $((Field::load($only_key, reader)?))?
                    $({ $($field: Field::load($key, reader)?),* })?,
                )*)*
                // Release 0.1 stores a cumulative sum under its own name.
                "cumsum" => {
                    Op::CumulativeReduce { op: ReduceOp::Sum, axis: Field::load("axis", reader)? }
                }
                _ => return Err(Error::unknown(name)),
            })
        }
    };
}

tensor_graph::with_primitives!(stored_ops);
