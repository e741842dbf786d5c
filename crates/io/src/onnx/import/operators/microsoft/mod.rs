//! The operators of `com.microsoft` that ONNX Runtime's optimizer and quantizer put into models.

mod attention;
mod fused;
mod group_query_attention;
mod quantized;

use super::Operator;

pub(super) const FAMILIES: &[&[Operator]] = &[
    attention::OPERATORS,
    fused::OPERATORS,
    group_query_attention::OPERATORS,
    quantized::OPERATORS,
];
