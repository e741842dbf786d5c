//! Type inference for the ops with multiple results.

use tensor_core::DType::{F32, U32};

use crate::error::{bail, ensure};
use crate::ir::{AttentionConfig, AttentionOperands, Causality, Op, Type};
use crate::{Error, Result, shape};

impl Op {
    /// Returns the result types of an op that [has multiple results](Self::has_multiple_results).
    ///
    /// # Errors
    /// If the op has one result, or `operands` are invalid. Those of a loop are not checked.
    pub fn infer_result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let create_mismatch_error = || {
            let types: Vec<_> = operands.iter().map(Type::to_string).collect();
            let (name, types) = (self.name(), types.join(", "));
            Error::Invalid(format!("{name} does not accept operands [{types}]"))
        };
        let types = match self {
            Self::Scan(body) => {
                (0..body.graph.outputs.len()).map(|index| body.output_type(index)).collect()
            }
            Self::Attention(config) => {
                let operands = config.split_operands(operands).ok_or_else(create_mismatch_error)?;
                infer_attention_types(config, &operands)?.map(Vec::from)
            }
            Self::AttentionGrad(config) => {
                let (operands, [output, log_sum_exp, output_gradient]) =
                    config.split_gradient_operands(operands).ok_or_else(create_mismatch_error)?;
                let is_valid = output == output_gradient
                    && infer_attention_types(config, &operands)? == Some([output, log_sum_exp]);
                is_valid
                    .then(|| AttentionOperands { seeds: None, ..operands }.into_iter().collect())
            }
            Self::Custom(op) if op.has_multiple_results() => {
                Some(op.result_types(operands).map_err(|error| error.with_op_name(op.name()))?)
            }
            _ => bail!("`output` must read an op with multiple results, got {}", self.name()),
        };
        types.ok_or_else(create_mismatch_error)
    }
}

/// Returns the types of the output and of the log-sum-exp, or `None` if the shapes do not match.
fn infer_attention_types(
    config: &AttentionConfig,
    AttentionOperands { queries, keys, values, bias, seeds }: &AttentionOperands<Type>,
) -> Result<Option<[Type; 2]>> {
    validate_attention_config(config)?;
    let dtype = queries.dtype;
    ensure!(
        dtype.is_float() && dtype == keys.dtype && dtype == values.dtype,
        "`queries`, `keys` and `values`: dtypes {dtype}, {} and {} differ or are not floats; cast \
         them to one float dtype",
        keys.dtype,
        values.dtype
    );
    let accumulation_dtype = if dtype.is_half() { F32 } else { dtype };
    if let Some(bias) = bias.as_ref().filter(|x| ![dtype, accumulation_dtype].contains(&x.dtype)) {
        bail!("`mask` must be bool or have the queries' dtype {dtype}, got {}", bias.dtype);
    }
    let (&[batch, query_count, heads, width], &[_, key_count, kv_heads, value_width]) =
        (&queries.shape[..], &values.shape[..])
    else {
        return Ok(None);
    };
    let rows = shape![batch, heads, query_count];
    let is_valid = values.shape[0] == batch
        && keys.shape == shape![batch, key_count, kv_heads, width]
        && (heads == kv_heads || heads.is_multiple_of(kv_heads))
        && bias.as_ref().is_none_or(|bias| bias.shape == rows.splice(3..3, &[key_count]))
        && seeds.as_ref().is_none_or(|seeds| *seeds == Type::new(U32, &rows));
    Ok(is_valid.then(|| {
        [
            Type::new(dtype, queries.shape.with_dim(3, value_width)),
            Type::new(accumulation_dtype, rows.splice(3..3, &[2.into()])),
        ]
    }))
}

pub(super) fn validate_attention_config(config: &AttentionConfig) -> Result<()> {
    let AttentionConfig { causality, window, soft_cap, dropout, .. } = *config;
    ensure!(
        window == 0 || causality != Causality::None,
        "a `window` of {window} keys requires a causal mask"
    );
    if let Some(cap) = soft_cap.filter(|cap| !(cap.is_finite() && cap.0 > 0.0)) {
        bail!("`soft_cap` must be finite and positive, got {}", cap.0);
    }
    if let Some(probability) = dropout.filter(|p| !(0.0..=1.0).contains(&p.0)) {
        bail!("`dropout` must be a probability in [0, 1], got {}", probability.0);
    }
    Ok(())
}
