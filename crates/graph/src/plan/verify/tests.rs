//! Corrupts a valid plan in each way that the verifier detects.

use tensor_core::{DType, Layout};

use super::{verify_addresses, verify_instructions};
use crate::Result;
use crate::ir::IrGraph;
use crate::plan::{
    AllocatedPlan, Buffer, BufferId, BufferSource, BufferView, Instruction, Kernel,
    UnallocatedPlan, assign_addresses,
};

/// The element count of each buffer, which makes it one unit of alignment.
const LEN: usize = 16;
const INPUT: BufferId = 0;
const FIRST: BufferId = 1;
const SECOND: BufferId = 2;
const OUTPUT: BufferId = 3;

#[derive(Clone)]
struct MockKernel {
    supports_in_place: bool,
}

impl Kernel for MockKernel {
    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        self.supports_in_place
    }

    fn label(&self, _: &str) -> Option<String> {
        None
    }

    fn nested_plan(&self) -> Option<(&AllocatedPlan<Self>, usize)> {
        None
    }

    fn is_data_movement(&self) -> bool {
        false
    }
}

type Plan = UnallocatedPlan<MockKernel>;

/// Builds an instruction whose last operand is its output.
fn build_instruction(buffers: &[BufferId]) -> Instruction<MockKernel> {
    let view =
        |&buffer| BufferView { buffer, dtype: DType::F32, layout: Layout::contiguous([LEN]) };
    Instruction {
        kernel: MockKernel { supports_in_place: true },
        nodes: Default::default(),
        operands: buffers.iter().map(view).collect(),
        input_count: buffers.len() - 1,
        fallible: false,
    }
}

/// Returns `FIRST = f(INPUT); SECOND = f(FIRST); OUTPUT = f(SECOND, INPUT)`, changed by `corrupt`.
fn build_plan(corrupt: impl FnOnce(&mut Plan)) -> Plan {
    use BufferSource::{Input, Output, Temporary};
    let sources = [Input("x".into()), Temporary, Temporary, Output(0)];
    let operands: [&[_]; 3] = [&[INPUT, FIRST], &[FIRST, SECOND], &[SECOND, INPUT, OUTPUT]];
    let mut plan = Plan {
        buffers: sources.map(|source| Buffer { source, bytes: 4 * LEN }).into(),
        instructions: operands.map(build_instruction).into(),
        ..Plan::new()
    };
    corrupt(&mut plan);
    plan
}

fn allocate_plan(corrupt: impl FnOnce(&mut Plan)) -> AllocatedPlan<MockKernel> {
    let graph = IrGraph { nodes: Vec::new(), outputs: Vec::new(), assignments: Vec::new() };
    assign_addresses(build_plan(corrupt), graph).unwrap()
}

/// Verifies the plan in which operand `slot` of `instruction` has the given layout.
fn verify_with_layout(
    [instruction, slot]: [usize; 2],
    len: usize,
    stride: isize,
    offset: usize,
) -> Result<()> {
    let layout = Layout::new([len], &[stride], offset)?;
    let plan = build_plan(|plan| plan.instructions[instruction].operands[slot].layout = layout);
    verify_instructions(&plan, Some(&|_| None))
}

#[track_caller]
fn assert_rejected(result: Result<()>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected `{expected}` in `{message}`");
}

fn alias_second_to_first(plan: &mut Plan) {
    plan.buffers[SECOND].source = BufferSource::Alias(FIRST);
}

#[test]
fn valid_plans_are_accepted() -> Result<()> {
    verify_with_layout([1, 0], LEN, -1, LEN - 1)?;
    verify_addresses(&allocate_plan(|_| {}))?;
    verify_addresses(&allocate_plan(alias_second_to_first))
}

#[test]
fn operand_outside_its_buffer_is_rejected() {
    assert_rejected(verify_with_layout([0, 0], LEN, 1, 1), "bytes 4..68 are outside 0..64");
    assert_rejected(verify_with_layout([0, 1], LEN, 2, 0), "bytes 0..124 are outside 0..64");
    assert_rejected(verify_with_layout([1, 0], 2, -1, 0), "bytes -4..4 are outside 0..64");
}

#[test]
fn strided_input_is_bounded_by_its_layout() -> Result<()> {
    let layout = Layout::new([LEN], &[1], 1)?;
    let find_layout = |x: &BufferSource| matches!(x, BufferSource::Input(_)).then_some(&layout);
    assert_rejected(verify_instructions(&build_plan(|_| {}), Some(&find_layout)), "outside 4..68");
    Ok(())
}

#[test]
fn read_before_write_is_rejected() {
    let reordered = build_plan(|plan| plan.instructions.swap(0, 1));
    assert_rejected(verify_instructions(&reordered, None), "only 0 bytes within 0..0");
    assert_rejected(verify_with_layout([0, 1], LEN / 2, 1, 0), "only 32 bytes within 0..32");
    assert_rejected(verify_with_layout([0, 1], 6, 3, 0), "only 24 bytes within 0..64");
}

#[test]
fn partially_written_output_is_rejected() {
    assert_rejected(verify_with_layout([2, 2], 1, 1, 0), "only 4 of the 64 bytes of Output(0)");
}

#[test]
fn temporary_outside_arena_or_misaligned_is_rejected() {
    let mut plan = allocate_plan(|_| {});
    plan.arena_bytes -= 1;
    assert_rejected(verify_addresses(&plan), "within the arena of 127 bytes");
    let mut plan = allocate_plan(|_| {});
    plan.addresses[1].offset = 4;
    assert_rejected(verify_addresses(&plan), "bytes 4..68 must be aligned to 64");
}

#[test]
fn buffer_with_two_addresses_is_rejected() {
    let mut plan = allocate_plan(|_| {});
    plan.addresses[2].offset ^= 64;
    assert_rejected(verify_addresses(&plan), "buffer 1: it moved");
}

#[test]
fn overwriting_live_buffer_is_rejected() {
    let plan = allocate_plan(|plan| {
        alias_second_to_first(plan);
        plan.instructions[2] = build_instruction(&[SECOND, FIRST, OUTPUT]);
    });
    assert_rejected(verify_addresses(&plan), "still live, but buffer 2 has overwritten it");
}

#[test]
fn unsupported_in_place_write_is_rejected() {
    let corruptions: [fn(&mut Instruction<MockKernel>); 2] = [
        |instruction| instruction.kernel.supports_in_place = false,
        |instruction| instruction.operands[0].layout = Layout::contiguous([LEN]).flip(0).unwrap(),
    ];
    for corrupt in corruptions {
        let plan = allocate_plan(|plan| {
            alias_second_to_first(plan);
            corrupt(&mut plan.instructions[1]);
        });
        assert_rejected(verify_addresses(&plan), "buffer 2: it overlaps buffer 1");
    }
}
