//! Reads weight matrices in the format that they are stored in.

mod blocks;

use tensor_core::DType::{self, F32, I32, U8, U16, U32};
use tensor_core::{Code, Encoding, Scheme, Shape};

use self::blocks::{Block, DECODED_WIDTH, convert_code};
use super::tensor::{Tensor, find_row_width, for_each_point};
use super::{GeneratedKernel, KernelRequest};
use crate::backend::gpu::ir::{Array, Builder, Type, Value};

/// A tensor whose rows (1-D slices along the last axis) input 0 of a kernel holds. If it is dense,
/// that input is a matrix, and otherwise the encoded bytes.
#[derive(Clone, Debug)]
pub(crate) struct WeightFormat {
    pub(crate) encoding: Encoding,
    pub(crate) shape: Shape,
}

impl WeightFormat {
    pub(crate) fn count_columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub(crate) fn count_rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// Returns the bytes of `rows` rows.
    pub(super) fn count_bytes(&self, rows: usize) -> usize {
        let total = self.encoding.byte_count(&self.shape).unwrap_or(usize::MAX);
        (total / self.count_rows().max(1)).saturating_mul(rows).min(total)
    }

    /// Returns the number of consecutive elements that a thread loads.
    pub(super) fn choose_width(&self, request: KernelRequest<'_>) -> usize {
        match self.encoding {
            Encoding::Dense(_) => {
                find_row_width(request.options, &request.inputs[0]).min(DECODED_WIDTH)
            }
            Encoding::Quantized(_) if self.count_columns().is_multiple_of(DECODED_WIDTH) => {
                DECODED_WIDTH
            }
            Encoding::Quantized(_) => 1,
        }
    }

    /// Loads `width` elements of `weights` as floats. `width` must divide `column`.
    pub(super) fn load<'b>(
        &self,
        weights: &Tensor<'b>,
        [row, column]: [Value<'b>; 2],
        width: usize,
    ) -> Vec<Value<'b>> {
        let builder = weights.builder;
        match self.encoding {
            Encoding::Dense(_) => weights.load_row(&[row, column], width, builder.boolean(true)),
            Encoding::Quantized(
                scheme @ (Scheme::PerTensor(code) | Scheme::PerChannel(code, _)),
            ) => {
                let decode = |index: usize| {
                    self.decode_affine(weights.array, scheme, code, [row, column + index])
                };
                (0..width).map(decode).collect()
            }
            Encoding::Quantized(scheme) => {
                let block_len = scheme.block_sizes().0;
                let index = row * (self.count_columns() / block_len) + column / block_len;
                Block { scheme, memory: weights.array.memory, index }.decode(column % block_len)
            }
        }
    }

    fn decode_affine<'b>(
        &self,
        bytes: Array,
        scheme: Scheme,
        code: Code,
        [row, column]: [Value<'b>; 2],
    ) -> Value<'b> {
        let load = |dtype: DType, index| row.builder.load(Array { dtype, ..bytes }, index);
        let (channel_count, channel) = match scheme {
            Scheme::PerChannel(_, axis) if axis + 1 == self.shape.rank() => {
                (self.shape[axis], column)
            }
            Scheme::PerChannel(_, axis) => {
                let rows_per_channel: usize =
                    self.shape[axis + 1..self.shape.rank() - 1].iter().product();
                (self.shape[axis], row / rows_per_channel % self.shape[axis])
            }
            _ => (1, row.coerce(0)),
        };
        let (header_bytes, columns) = (8 * channel_count, self.count_columns());
        let bits = match code.bits() {
            4 => {
                let pair =
                    load(U8, row * columns.div_ceil(2) + column / 2 + header_bytes).convert(U32);
                (pair >> (column % 2 * 4).convert(U32)) & 15
            }
            8 => load(U8, row * columns + column + header_bytes).convert(U32),
            _ => load(U16, row * columns + column + header_bytes / 2).convert(U32),
        };
        // Flipping the sign bit of a signed code adds this bias to it.
        let bias = code.range().start().unsigned_abs() as usize;
        load(F32, channel)
            * (convert_code(bits ^ bias, bias) - load(I32, channel + channel_count).convert(F32))
    }
}

/// Generates a kernel that decodes rows into its output, a contiguous matrix. They are those that
/// input 1 indexes, or all if there is none. A separate check reports invalid indices.
pub(crate) fn generate_row_decoder(
    request: KernelRequest<'_>,
    format: &WeightFormat,
) -> GeneratedKernel {
    let (width, out) = (format.choose_width(request), &request.outputs[0]);
    let [rows, columns] = [0, 1].map(|axis| out.layout.shape()[axis]);
    let kernel = request.generate(|builder: &Builder| {
        let tensors = request.declare_tensors(builder);
        for_each_point(builder, &[rows, columns / width], |point| {
            let row = tensors[..request.inputs.len()].get(1).map_or(point[0], |indices| {
                let index = indices.load(point);
                index
                    .is_within(index.coerce(format.count_rows()))
                    .select(index, 0)
                    .convert(Type::Index)
            });
            let values = format.load(&tensors[0], [row, point[1] * width], width);
            tensors[request.inputs.len()].store_row(&[point[0], point[1] * width], &values);
        })
    });
    let traffic_bytes =
        format.count_bytes(rows).saturating_add(out.layout.len() * out.dtype.size());
    GeneratedKernel { traffic_bytes, ..kernel }
}
