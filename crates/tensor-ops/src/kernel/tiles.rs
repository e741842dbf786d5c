//! Turns an elementwise loop on slices into a kernel for any layout.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensor_core::{Result, TensorView, TensorViewMut};

use super::block::{Block, BlockMut, for_each_block};
use super::partition::{COLUMNS, Partition, ROWS};

const TILE_BYTES: usize = 4096;
/// Few enough columns that a tile of a transposed input still uses whole cache lines.
const NARROW_TILE_WIDTH: usize = 64;

/// Scratch memory for a non-contiguous tile. It is zeroed lazily, on first use.
#[derive(Default)]
struct StagingBuffer<'a> {
    buffer: Option<[u64; TILE_BYTES / 8]>,
    /// The tile in `buffer`. A broadcast input requests the same tile repeatedly.
    cached_tile: Option<Block<'a>>,
}

impl<'a> StagingBuffer<'a> {
    #[allow(clippy::unnecessary_lazy_evaluations, reason = "zeroing the buffer is expensive")]
    fn scratch_block(&mut self, template: &Block) -> BlockMut<'_> {
        BlockMut::from_scratch(self.buffer.get_or_insert_with(|| [0; _]), template)
    }

    fn read_tile(&mut self, tile: Block<'a>, overwritten: bool) -> &[u8] {
        if !overwritten && let Some(bytes) = tile.as_bytes() {
            return bytes;
        }
        if self.cached_tile.replace(tile) != Some(tile) {
            self.scratch_block(&tile).assign(&tile);
        }
        let size = tile.len(ROWS) * tile.len(COLUMNS) * tile.dtype().size();
        self.buffer.as_ref().map_or(&[], |buffer| &cast_slice(buffer)[..size])
    }
}

/// An elementwise loop over bytes, so that the tiling code is instantiated once for all dtypes.
type TileKernel<'f, const N: usize> = &'f (dyn Fn([&[u8]; N], &mut [u8]) + Sync);

fn map_block<const N: usize>(inputs: [Block; N], mut out: BlockMut, kernel: TileKernel<N>) {
    let (rows, columns) = (out.as_block().len(ROWS), out.as_block().len(COLUMNS));
    let along_rows = |block: &Block| block.stride(COLUMNS) == 1;
    let unstaged = along_rows(&out.as_block())
        && inputs.iter().all(|x| along_rows(x) && !x.aliases_output(&out));
    let widest = inputs.iter().fold(out.as_block().dtype().size(), |n, x| n.max(x.dtype().size()));
    let capacity = TILE_BYTES / widest;
    let transposed = rows > 1
        && inputs.iter().any(|x| x.stride(ROWS) == 1 && x.prefers_column_major_traversal());
    let (height, width) = match columns {
        NARROW_TILE_WIDTH.. if unstaged => (1, columns),
        NARROW_TILE_WIDTH.. if !transposed => (1, capacity),
        _ => (capacity / columns.min(NARROW_TILE_WIDTH), NARROW_TILE_WIDTH),
    };

    let mut stages: [StagingBuffer; N] = std::array::from_fn(|_| StagingBuffer::default());
    let mut result = StagingBuffer::default();
    for first_row in (0..rows).step_by(height) {
        for first_column in (0..columns).step_by(width) {
            let (rows, columns) =
                (first_row..first_row + height, first_column..first_column + width);
            let mut out = out.slice(rows.clone(), columns.clone());
            let mut slices = [&[][..]; N];
            for ((slice, stage), input) in slices.iter_mut().zip(&mut stages).zip(inputs) {
                let tile = input.slice(ROWS, rows.clone()).slice(COLUMNS, columns.clone());
                *slice = stage.read_tile(tile, tile.aliases_output(&out));
            }
            if let Some(bytes) = out.as_bytes_mut() {
                kernel(slices, bytes);
            } else {
                let mut staged = result.scratch_block(&out.as_block());
                kernel(slices, staged.as_bytes_mut().expect("a staging buffer is contiguous"));
                out.assign(&staged.as_block());
            }
        }
    }
}

/// Calls `kernel` on matching contiguous tiles of all operands. An input may alias the output.
pub(super) fn map_tiles<const N: usize>(
    op: &'static str,
    inputs: [&TensorView; N],
    out: &mut TensorViewMut,
    kernel: TileKernel<N>,
) -> Result<()> {
    for_each_block(op, Partition::Elementwise, inputs, out, &|inputs, out| {
        map_block(inputs, out, kernel)
    })
}

/// Computes `out = f(x)` elementwise.
pub(super) fn map_elements<T: Pod>(
    op: &'static str,
    x: &TensorView,
    out: &mut TensorViewMut,
    f: impl Fn(T) -> T + Sync,
) -> Result<()> {
    map_tiles(op, [x], out, &|[x], out| {
        cast_slice_mut(out).iter_mut().zip(cast_slice(x)).for_each(|(out, &x)| *out = f(x));
    })
}

/// Computes `out = f(a, b)` elementwise, where `[a, b]` are `inputs`.
pub(super) fn zip_elements<T: Pod, O: Pod>(
    op: &'static str,
    inputs: [&TensorView; 2],
    out: &mut TensorViewMut,
    f: impl Fn(T, T) -> O + Sync,
) -> Result<()> {
    map_tiles(op, inputs, out, &|[a, b], out| {
        let pairs = cast_slice(a).iter().zip(cast_slice(b));
        cast_slice_mut(out).iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out = f(a, b));
    })
}
