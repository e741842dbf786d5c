//! Dtype inference for each primitive.

use tensor_core::DType::{self, Bool, F32, F64, I8, I32, I64, U8};

use super::InferenceContext;
use super::results::validate_attention_config;
use crate::error::{bail, ensure};
use crate::ir::{AttentionConfig, Distribution, Family, LinalgOp, Op};
use crate::{Result, ScatterMode};

impl InferenceContext<'_> {
    pub(super) fn infer_dtype(&self) -> Result<DType> {
        let any = |_| true;
        let number = |dtype| dtype != Bool;
        match self.op {
            Op::Input(_) | Op::Parameter(_) | Op::Argument(_) => self.check_declared_dtype(any),
            Op::Constant(value) => Ok(value.dtype()),
            Op::Literal(value) => Ok(value.dtype()),
            Op::Size(_) | Op::Iota => self.check_declared_dtype(number),
            Op::Random { distribution: Distribution::Bernoulli(p), .. } => {
                self.check_declared_dtype(|_| (0.0..=1.0).contains(&p.0))
            }
            Op::Random { .. } => self.check_declared_dtype(DType::is_float),

            Op::Unary(op) => self.check_common_dtype(|dtype| op.supports(dtype)),
            Op::Binary(op) => self.check_common_dtype(|dtype| op.supports(dtype)),
            Op::Reduce { op, .. } | Op::CumulativeReduce { op, .. } => {
                self.check_common_dtype(|dtype| op.supports(dtype))
            }
            Op::Compare(_) => self.check_common_dtype(any).map(|_| Bool),
            Op::ArgReduce { .. } | Op::ArgSort { .. } => self.check_common_dtype(any).map(|_| I64),
            Op::SearchSorted { .. } => {
                self.check_common_dtype(|dtype| !dtype.is_complex()).map(|_| I64)
            }
            Op::Cast => self
                .check_common_dtype(any)
                .map(|source| self.declared.map_or(source, |declared| declared.dtype)),

            Op::Select
            | Op::StopGradient
            | Op::Variable
            | Op::Reshape
            | Op::Permute(_)
            | Op::Broadcast
            | Op::Slice { .. }
            | Op::Flip { .. }
            | Op::Pad { .. }
            | Op::Concat { .. }
            | Op::Take { .. }
            | Op::Gather { .. }
            | Op::Scatter { mode: ScatterMode::Replace, .. }
            | Op::MaxPool(_)
            | Op::MaxPoolScatter(_)
            | Op::MaxPoolGather(_)
            | Op::Unfold(_) => self.check_common_dtype(any),
            Op::IndexAdd { .. } | Op::Scatter { .. } | Op::Fold(_) => {
                self.check_common_dtype(number)
            }
            Op::MatMul => self.check_contraction_dtype(number),
            Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => {
                self.check_contraction_dtype(DType::is_float)
            }
            Op::Linalg(LinalgOp::Solve) => self.check_common_dtype(|dtype| dtype.real().is_float()),
            Op::Softmax { .. }
            | Op::LogSoftmax { .. }
            | Op::Normalize { .. }
            | Op::Norm { .. }
            | Op::GroupedMatMul
            | Op::GroupedMatMulWeightGrad
            | Op::Fourier { .. }
            | Op::Linalg(_) => self.check_common_dtype(DType::is_float),
            &Op::CachedAttention { scale, soft_cap, .. } => {
                let config = AttentionConfig { soft_cap, ..AttentionConfig::new(scale.0) };
                validate_attention_config(&config)?;
                let dtypes: Vec<_> = self.operands.iter().map(|x| x.dtype).collect();
                let [q, k, v, cached, cached_v, I64, ref mask @ ..] = dtypes[..] else {
                    return Err(self.create_type_mismatch_error());
                };
                ensure!(
                    q == k && q == v,
                    "`queries`, `keys` and `values`: dtypes {q}, {k} and {v} differ; \
                     cast them to one dtype"
                );
                if let Some(mask) = mask.iter().find(|&&mask| mask != q) {
                    bail!("`mask` must be bool or have the queries' dtype {q}, got {mask}");
                }
                let is_valid = q.is_float() && cached.is_float() && (q == F64) == (cached == F64);
                ensure!(
                    is_valid && cached == cached_v,
                    "cannot attend with {q} queries to a cache of {cached} keys and {cached_v} \
                     values; expected floats, one dtype for keys and values, and f64 for all three \
                     or none"
                );
                Ok(q)
            }
            Op::ConjugateGradients { .. } | Op::SparseSolve { .. } => {
                match self.operands.iter().map(|x| x.dtype).collect::<Vec<_>>()[..] {
                    [values @ (F32 | F64), b, I64, I64] if b == values => Ok(b),
                    [values @ (F32 | F64), b, I64, I64, guess] if [b, guess] == [values; 2] => {
                        Ok(b)
                    }
                    _ => Err(self.create_type_mismatch_error()),
                }
            }
            Op::CustomVjp(_) | Op::LinearSolve { .. } => self
                .operands
                .first()
                .map(|y| y.dtype)
                .ok_or_else(|| self.create_type_mismatch_error()),
            Op::Complex => self
                .check_common_dtype(DType::is_float)?
                .complex()
                .ok_or_else(|| self.create_type_mismatch_error()),
            Op::ComplexPart { .. } => self.check_common_dtype(DType::is_complex).map(DType::real),

            Op::IntegerMatMul => {
                let dtypes: Vec<_> = self.operands.iter().map(|x| x.dtype).collect();
                self.require_condition(matches!(dtypes[..], [U8 | I8 | F32, U8 | I8, I32, I32]))
                    .map(|()| I32)
            }
            Op::BitCast => self.check_common_dtype(number).and_then(|source| {
                self.check_declared_dtype(|dtype| number(dtype) && dtype.size() == source.size())
            }),
            Op::BindDim(_) => self.check_common_dtype(|dtype| dtype == I64),
            Op::Scan(_) => Ok(Bool),
            Op::Output(_) => Err(self.create_type_mismatch_error()),
            Op::Attention(_) | Op::AttentionGrad(_) | Op::Custom(_) => {
                Ok(self.infer_first_result_type()?.dtype)
            }
        }
    }

    /// Returns the declared result dtype, if `accepts` is true for it.
    fn check_declared_dtype(&self, accepts: impl FnOnce(DType) -> bool) -> Result<DType> {
        let dtype = self.require_declared_type()?.dtype;
        self.require_condition(accepts(dtype)).map(|()| dtype)
    }

    /// Returns the operands' dtype, or f32 if that is declared for half-precision operands. They
    /// accumulate in f32, and such a result is the unrounded accumulator.
    fn check_contraction_dtype(&self, accepts: impl Fn(DType) -> bool) -> Result<DType> {
        let dtype = self.check_common_dtype(accepts)?;
        let returns_accumulator =
            dtype.is_half() && self.declared.is_some_and(|ty| ty.dtype == F32);
        Ok(if returns_accumulator { F32 } else { dtype })
    }

    /// Returns the dtype that all operands share, except a condition or indices.
    fn check_common_dtype(&self, accepts: impl Fn(DType) -> bool) -> Result<DType> {
        let special = if self.op.family() == Family::Indexing {
            Some((1, I64, "indices"))
        } else if matches!(self.op, Op::GroupedMatMul | Op::GroupedMatMulWeightGrad) {
            Some((2, I64, "`group_sizes`"))
        } else {
            matches!(self.op, Op::Select).then_some((0, Bool, "the condition"))
        };
        let mut common_dtype = None;
        for (index, x) in self.operands.iter().enumerate() {
            if let Some((_, dtype, role)) =
                special.filter(|&(special_index, ..)| special_index == index)
            {
                ensure!(x.dtype == dtype, "{role} must be {dtype}, got {}", x.dtype);
            } else {
                let first = *common_dtype.get_or_insert(x.dtype);
                ensure!(x.dtype == first, "dtypes {first} and {} differ; cast one", x.dtype);
            }
        }
        let dtype = common_dtype.ok_or_else(|| self.create_type_mismatch_error())?;
        let accepted_names =
            || DType::ALL.iter().filter(|&&other| accepts(other)).map(|other| other.name());
        ensure!(
            accepts(dtype),
            "{} is not defined for {dtype}; cast to one of {}",
            self.op.name(),
            accepted_names().collect::<Vec<_>>().join(", ")
        );
        Ok(dtype)
    }
}
