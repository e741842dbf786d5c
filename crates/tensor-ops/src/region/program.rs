//! Lowering of a pass: allocates storage for each value's tile, and emits an instruction per step.

use std::sync::Arc;

use smallvec::SmallVec;
use tensor_core::DType;

use super::builder::{PerAxis, PerStep};
use super::jit::{self, MachineCode};
use super::merge::merge_steps;
use super::step::StepKind;
use super::tiling::Tiling;
use super::{Access, AffineMap, AxisSet, Region};
use crate::simd::{SimdIsa, VECTOR_BYTES};

/// The maximum slots per instruction. A compiled chain keeps each one's address in a CPU register.
pub(super) const MAX_SLOTS: usize = 13;
/// The maximum slots of a transfer: a register, a tensor, its indices and its bounds.
pub(super) const MAX_TRANSFER_SLOTS: usize = 3 + Access::MAX_BOUNDS;
/// A pseudo-axis that counts as changed at the start of a task.
pub(super) const TASK_START_AXIS: usize = AxisSet::CAPACITY - 1;

/// A task's pointer table holds its registers, then the literals, then its induction pointers.
pub(super) const LITERALS_POINTER: usize = 1;
pub(super) const FIRST_INDUCTION_POINTER: usize = 2;

/// A pointer, or a coordinate in a padded axis, that advances from tile to tile.
#[derive(Clone, Debug)]
pub(super) struct InductionPointer {
    pub(super) operand: Option<usize>,
    /// In bytes, if there is an operand.
    pub(super) map: AffineMap,
    /// The axes that are indexed by the task's partition instead of the tile's origin.
    pub(super) per_task_axes: AxisSet,
}

/// The location of one of an instruction's tiles, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    /// An index into the task's pointer table.
    pub(super) pointer: u32,
    pub(super) offset: u32,
    pub(super) col_stride: isize,
    pub(super) row_stride: isize,
}

/// An executable step. Its first slot is the result or, for a transfer, the register.
/// The axes that an instruction iterates over, and those along which a new tile runs it again.
#[derive(Clone, Copy)]
struct InstructionAxes {
    domain: AxisSet,
    rerun_axes: AxisSet,
}

#[derive(Clone, Debug)]
pub(super) struct Instruction {
    pub(super) kind: StepKind,
    /// The code of the chain of steps that ends with this one. It defines the order of the slots.
    pub(super) code: Option<Arc<MachineCode>>,
    /// It runs again when the tile advances along any of these axes...
    pub(super) rerun_axes: AxisSet,
    /// ...but only for the first tile along each of these.
    pub(super) run_once_axes: AxisSet,
    pub(super) has_columns: bool,
    pub(super) row_axis: Option<usize>,
    /// With this many columns, the rows of an elementwise op are contiguous and run as one row.
    pub(super) flatten_at_cols: Option<usize>,
    /// The remaining axes of the tile, with each slot's stride.
    pub(super) outer_axes: Vec<(usize, [isize; MAX_SLOTS])>,
    pub(super) slots: SmallVec<Slot, 4>,
}

/// The storage of a value's tile: a pointer-table index, an offset, and a stride per axis.
#[derive(Clone, Default)]
struct ValueLocation {
    pointer: usize,
    offset: usize,
    strides: PerAxis<isize>,
}

/// One traversal of all tiles.
#[derive(Debug)]
pub(super) struct Pass {
    pub(super) simd_isa: SimdIsa,
    pub(super) dtype: DType,
    pub(super) tiling: Tiling,
    pub(super) accesses: SmallVec<Access, 4>,
    pub(super) pointers: SmallVec<InductionPointer, 4>,
    pub(super) instructions: SmallVec<Instruction, 3>,
    /// One broadcast vector per literal.
    pub(super) literals: Vec<[u64; VECTOR_BYTES / 8]>,
    /// The scratch memory that a task needs.
    pub(super) register_bytes: usize,
    /// For each access, the last step that reads through it or the first that writes.
    access_steps: SmallVec<usize, 4>,
}

impl Pass {
    pub(super) fn new(mut region: Region, tiling: Tiling) -> Self {
        let (simd_isa, step_axes) = (SimdIsa::current(), region.compute_step_axes());
        merge_steps(&mut region.steps, &step_axes);
        let step_axes = jit::schedule_steps(&mut region.steps, step_axes, simd_isa);
        let mut pass = Self {
            simd_isa,
            dtype: region.dtype,
            tiling,
            accesses: SmallVec::new(),
            pointers: SmallVec::new(),
            instructions: SmallVec::new(),
            literals: Vec::new(),
            register_bytes: 0,
            access_steps: std::iter::repeat_n(0, region.accesses.len()).collect(),
        };
        let zero_copy = pass.find_zero_copy_accesses(&region, &step_axes);
        let mut last_use: PerStep<usize> = (0..step_axes.len()).collect();
        let mut rerun_axes = PerStep::<AxisSet>::new();
        // A value that is not recomputed for each tile that reads it keeps its register.
        let mut is_persistent: PerStep<bool> =
            std::iter::repeat_n(false, step_axes.len()).collect();
        for (index, step) in region.steps.iter().enumerate() {
            let own_axes = (region.get_iteration_axes(index, &step_axes) & pass.tiling.tiled_axes)
                | AxisSet::from_axis(TASK_START_AXIS);
            rerun_axes.push(
                step.operands.iter().fold(own_axes, |axes, operand| axes | rerun_axes[operand.0]),
            );
            for operand in &step.operands {
                // A reduction writes its result before it has read all of its operand.
                let reduces_in_place = matches!(step.kind, StepKind::Reduce(..))
                    && step_axes[operand.0] == step_axes[index];
                last_use[operand.0] = index + usize::from(reduces_in_place);
                is_persistent[operand.0] |= rerun_axes[operand.0] != rerun_axes[index];
            }
        }

        let chains = jit::compile_chains(&region, &step_axes, pass.tiling.vector_axis, simd_isa);
        let mut chains = chains.into_iter().peekable();
        let (mut locations, mut free) =
            (PerStep::<ValueLocation>::new(), SmallVec::<usize, 4>::new());
        for (index, step) in region.steps.iter().enumerate() {
            for (operand_index, operand) in
                step.operands.iter().map(|operand| operand.0).enumerate()
            {
                let is_last_use = last_use[operand] == index
                    && !step.operands[..operand_index].iter().any(|x| x.0 == operand);
                if is_last_use && !is_persistent[operand] && locations[operand].pointer == 0 {
                    free.push(operand);
                }
            }
            let is_compatible = |&dead: &usize| {
                (step_axes[dead], rerun_axes[dead]) == (step_axes[index], rerun_axes[index])
            };
            let location = match zero_copy[index] {
                Some(access) => {
                    pass.access_steps[access] =
                        if step.kind == StepKind::Load(access) { last_use[index] } else { index };
                    pass.add_induction_pointers(&region.accesses[access], AxisSet::EMPTY)
                        .swap_remove(0)
                }
                None if let StepKind::Literal(bits) = step.kind => {
                    pass.add_literal(f64::from_bits(bits))
                }
                None if step.kind.is_write() || step.kind == StepKind::Nop => {
                    ValueLocation::default()
                }
                None if let Some(free_index) = free.iter().rposition(is_compatible) => {
                    locations[free.remove(free_index)].clone()
                }
                None => pass.allocate_register(step_axes[index]),
            };
            locations.push(location);
            let is_done = match step.kind {
                StepKind::Nop | StepKind::Literal(_) => true,
                StepKind::Load(_) => zero_copy[index].is_some(),
                StepKind::Store(access) => zero_copy[step.operands[0].0] == Some(access),
                _ => chains.peek().is_some_and(|chain| chain.steps.contains(&index)),
            };
            let domain = region.get_iteration_axes(index, &step_axes);
            let axes = InstructionAxes { domain, rerun_axes: rerun_axes[index] };
            if let Some(chain) = chains.next_if(|chain| chain.steps.end == index + 1) {
                let slots: SmallVec<_, MAX_SLOTS> =
                    chain.slots.iter().map(|&value| &locations[value]).collect();
                let instruction = pass.create_instruction(step.kind, &slots, None, axes);
                pass.instructions.push(Instruction { code: Some(chain.code), ..instruction });
            } else if !is_done {
                pass.emit_step(&region, index, &locations, axes);
            }
        }
        pass.accesses = region.accesses;
        pass
    }

    /// Returns, for each value, the access through which it is read or written without a register.
    fn find_zero_copy_accesses(
        &self,
        region: &Region,
        step_axes: &[AxisSet],
    ) -> PerStep<Option<usize>> {
        let is_like_register = |access: usize| {
            let access = &region.accesses[access];
            access.is_affine()
                && access.dtype == self.dtype
                && access.element.strides.get(self.tiling.vector_axis) == Some(&1)
        };
        let mut locations: PerStep<Option<usize>> =
            std::iter::repeat_n(None, step_axes.len()).collect();
        for (index, step) in region.steps.iter().enumerate() {
            match (step.kind, &step.operands[..]) {
                (StepKind::Load(access), _) if is_like_register(access) => {
                    locations[index] = Some(access)
                }
                (StepKind::Store(access), [value]) if is_like_register(access) => {
                    let is_computed_once = step_axes[value.0] == step_axes[index]
                        && (self.tiling.tiled_axes - step_axes[index]).is_empty();
                    if is_computed_once && !matches!(region.steps[value.0].kind, StepKind::Load(_))
                    {
                        locations[value.0].get_or_insert(access);
                    }
                }
                _ => {}
            }
        }
        locations
    }

    fn add_literal(&mut self, value: f64) -> ValueLocation {
        self.literals.push(match self.dtype {
            DType::F64 => bytemuck::cast([value; VECTOR_BYTES / 8]),
            _ => bytemuck::cast([value as f32; VECTOR_BYTES / 4]),
        });
        ValueLocation {
            pointer: LITERALS_POINTER,
            offset: (self.literals.len() - 1) * VECTOR_BYTES,
            strides: std::iter::repeat_n(0, self.tiling.dims.len()).collect(),
        }
    }

    /// Allocates a register. A value that is broadcast along a row gets one vector per row.
    fn allocate_register(&mut self, shape: AxisSet) -> ValueLocation {
        let Tiling { vector_axis: columns, extents, .. } = &self.tiling;
        let mut strides: PerAxis<isize> = std::iter::repeat_n(0, extents.len()).collect();
        let mut bytes = VECTOR_BYTES;
        if shape.contains(*columns) {
            strides[*columns] = self.dtype.size() as isize;
            bytes = (extents[*columns] * self.dtype.size()).next_multiple_of(VECTOR_BYTES);
        }
        for axis in
            (0..extents.len()).rev().filter(|&axis| shape.contains(axis) && axis != *columns)
        {
            strides[axis] = bytes as isize;
            bytes *= extents[axis];
        }
        self.register_bytes += bytes;
        ValueLocation { pointer: 0, offset: self.register_bytes - bytes, strides }
    }

    /// Adds the induction pointers of `access`: its element, its optional index, and its bounds.
    /// `per_task_axes` applies only to the element.
    fn add_induction_pointers(
        &mut self,
        access: &Access,
        per_task_axes: AxisSet,
    ) -> SmallVec<ValueLocation, 2> {
        let element = (Some(access.operand), access.dtype.size(), &access.element, per_task_axes);
        let index = access.lookup.iter().map(|lookup| {
            (Some(lookup.operand), size_of::<i64>(), &lookup.element, AxisSet::EMPTY)
        });
        let bounds = access.bounds.iter().map(|bound| (None, 1, &bound.coordinate, AxisSet::EMPTY));
        let add_pointer = |(operand, size, map, per_task_axes): (_, usize, &AffineMap, AxisSet)| {
            let size = size as isize;
            let mut map =
                AffineMap::new(map.start * size, map.strides.iter().map(|stride| stride * size));
            map.strides.resize(self.tiling.dims.len(), 0);
            let mut strides = map.strides.clone();
            per_task_axes.iter().for_each(|axis| strides[axis] = 0);
            self.pointers.push(InductionPointer { operand, map, per_task_axes });
            ValueLocation {
                pointer: self.pointers.len() - 1 + FIRST_INDUCTION_POINTER,
                offset: 0,
                strides,
            }
        };
        std::iter::once(element).chain(index).chain(bounds).map(add_pointer).collect()
    }

    fn emit_step(
        &mut self,
        region: &Region,
        index: usize,
        locations: &[ValueLocation],
        axes: InstructionAxes,
    ) {
        let step = &region.steps[index];
        let reduced = get_accumulated_axes(step.kind);
        // Each task has a separate result along these axes.
        let per_task_axes = match step.kind {
            StepKind::Scatter { colliding, .. } => {
                colliding.iter().filter(|&axis| self.tiling.parts[axis] > 1).collect()
            }
            _ => reduced,
        };
        let tensor = step.kind.access().map(|access| {
            self.access_steps[access] = index;
            self.add_induction_pointers(&region.accesses[access], per_task_axes)
        });
        let result = match &tensor {
            Some(total) if !reduced.is_empty() => Some(&total[0]),
            _ => (!step.kind.is_write()).then(|| &locations[index]),
        };
        let operands = step.operands.iter().map(|operand| &locations[operand.0]);
        let slot_locations: SmallVec<_, MAX_SLOTS> =
            result.into_iter().chain(operands).chain(tensor.iter().flatten()).collect();
        let tensor = tensor.as_ref().map(|tensor| &tensor[0]);
        self.instructions.push(self.create_instruction(step.kind, &slot_locations, tensor, axes));
    }

    /// Chooses the loops over the tiles at `slot_locations`. `tensor` is the one of a transfer.
    fn create_instruction(
        &self,
        kind: StepKind,
        slot_locations: &[&ValueLocation],
        tensor: Option<&ValueLocation>,
        InstructionAxes { domain, rerun_axes }: InstructionAxes,
    ) -> Instruction {
        let strides = |axis: usize| {
            std::array::from_fn(|slot_index| {
                slot_locations.get(slot_index).map_or(0, |location| location.strides[axis])
            })
        };

        let Tiling { vector_axis: columns, extents, tiled_axes: cut, .. } = &self.tiling;
        let loop_axes = domain - get_accumulated_axes(kind);
        let spans = || loop_axes.iter().filter(|&axis| axis != *columns && extents[axis] > 1);
        let row_axis = match kind {
            StepKind::Reduce(_, axis) if !axis.contains(*columns) => axis.iter().next(),
            // A tensor that is strided along the vector axis is transposed with its contiguous
            // axis.
            _ => spans().max_by_key(|&axis| {
                let size = self.dtype.size() as isize;
                (tensor.is_some_and(|tensor| tensor.strides[axis] == size), extents[axis])
            }),
        };
        let (col, row): ([isize; MAX_SLOTS], _) =
            (strides(*columns), row_axis.map_or([0; MAX_SLOTS], strides));
        let slot = |(slot_index, location): (usize, &&ValueLocation)| Slot {
            pointer: location.pointer as u32,
            offset: location.offset as u32,
            col_stride: col[slot_index],
            row_stride: row[slot_index],
        };
        let slots: SmallVec<_, _> = slot_locations.iter().enumerate().map(slot).collect();
        let is_elementwise = matches!(kind, StepKind::Apply(_) | StepKind::Merged(_));
        let can_flatten = is_elementwise
            && loop_axes.contains(*columns)
            && slots
                .iter()
                .all(|slot: &Slot| slot.row_stride == slot.col_stride * extents[*columns] as isize);
        Instruction {
            kind,
            code: None,
            rerun_axes,
            run_once_axes: if kind.is_write() { *cut - domain } else { AxisSet::EMPTY },
            has_columns: loop_axes.contains(*columns),
            row_axis,
            outer_axes: spans()
                .filter(|&axis| Some(axis) != row_axis)
                .map(|axis| (axis, strides(axis)))
                .collect(),
            flatten_at_cols: can_flatten.then_some(extents[*columns]),
            slots,
        }
    }

    fn iter_operand_accesses(&self, operand: usize) -> impl Iterator<Item = (&Access, usize)> {
        let uses_operand = move |access: &Access| {
            access.operand == operand
                || access.lookup.as_ref().is_some_and(|lookup| lookup.operand == operand)
        };
        self.accesses
            .iter()
            .zip(self.access_steps.iter().copied())
            .filter(move |(access, _)| uses_operand(access))
    }

    pub(super) fn accesses_operand(&self, operand: usize) -> bool {
        self.iter_operand_accesses(operand).next().is_some()
    }

    /// Returns whether each element of `input` is read by only one tile, before that writes
    /// `output`.
    pub(super) fn can_update_in_place(&self, output: usize, input: usize) -> bool {
        self.iter_operand_accesses(output).all(|(to, written)| {
            self.iter_operand_accesses(input).all(|(from, read)| {
                let is_compatible = from.is_affine()
                    && to.is_affine()
                    && from.element == to.element
                    && from.dtype == to.dtype;
                is_compatible
                    && read <= written
                    && (self.tiling.tiled_axes - from.axes()).is_empty()
            })
        })
    }
}

fn get_accumulated_axes(kind: StepKind) -> AxisSet {
    match kind {
        StepKind::Accumulate { axes, .. } => axes,
        _ => AxisSet::EMPTY,
    }
}
