//! Register allocation and encoding of a loop over a tile, for x86-64 with AVX2.

use std::mem::offset_of;

use iced_x86::Register::{
    R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RIP, RSI, RSP, XMM0, YMM0,
};
use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};
use smallvec::SmallVec;

use super::loop_body::{LoopBody, VectorInstruction, VectorOp};
use crate::op::CompareOp;
use crate::region::program::MAX_SLOTS;
use crate::region::run::TilePtr;

const YMM_BYTES: usize = 32;

/// The arguments, in the System V ABI.
const TILE_PTRS: Register = RDI;
const ROW_COUNT: Register = RSI;
const ROW_BYTES: Register = RDX;
/// The offset of the current vector within its row.
const COLUMN_OFFSET: Register = RAX;
/// The address of each slot's current row.
const SLOT_REGISTERS: [Register; MAX_SLOTS] =
    [RCX, RDX, RSI, R8, R9, R10, R11, RBX, RBP, R12, R13, R14, R15];
/// The index of the first of those that the callee must preserve.
const FIRST_CALLEE_SAVED: usize = 7;

/// Returns the constants of `body` followed by its function, and the offset of the function. Returns
/// `None` if `body` needs more vector registers than there are.
pub(super) fn assemble_loop(body: &LoopBody) -> Option<(Vec<u8>, usize)> {
    let mut constants = Vec::new();
    for instruction in &body.instructions {
        if let VectorOp::Constant(bits) = instruction.op
            && !constants.contains(&bits)
        {
            constants.push(bits);
        }
    }
    let broadcast_constant = |&bits: &u64| -> [u8; YMM_BYTES] {
        match body.is_f64 {
            true => bytemuck::cast([bits; 4]),
            false => bytemuck::cast([f64::from_bits(bits) as f32; 8]),
        }
    };
    let bytes: Vec<u8> = constants.iter().flat_map(broadcast_constant).collect();
    let entry_offset = bytes.len();
    let mut assembler = Assembler { encoder: Encoder::new(64), bytes, body, constants };
    assembler.emit_function()?;
    Some((assembler.bytes, entry_offset))
}

#[derive(Clone, Copy)]
enum Location {
    /// The number of a vector register.
    Register(u32),
    /// A whole vector that does not change along the row.
    Memory(MemoryOperand),
}

struct Assembler<'a> {
    encoder: Encoder,
    bytes: Vec<u8>,
    body: &'a LoopBody,
    constants: Vec<u64>,
}

impl Assembler<'_> {
    fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        let address = self.bytes.len() as u64;
        self.encoder.set_buffer(std::mem::take(&mut self.bytes));
        instruction
            .and_then(|instruction| self.encoder.encode(&instruction, address))
            .expect("the operands match the opcode");
        self.bytes = self.encoder.take_buffer();
    }

    /// Emits a jump with a 32-bit displacement, and then the code that it skips.
    fn emit_skipped(
        &mut self,
        jump: Code,
        emit_code: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.emit(Instruction::with_branch(jump, 0));
        let start = self.bytes.len();
        emit_code(self)?;
        let displacement = (self.bytes.len() - start) as u32;
        self.bytes[start - size_of::<u32>()..start].copy_from_slice(&displacement.to_le_bytes());
        Some(())
    }

    fn emit_function(&mut self) -> Option<()> {
        let slots = &SLOT_REGISTERS[..self.body.slot_count];
        let saved = slots.get(FIRST_CALLEE_SAVED..).unwrap_or_default();
        let address_field = |slot: usize, field_offset: usize| {
            let offset = slot * size_of::<TilePtr>() + field_offset;
            MemoryOperand::with_base_displ(TILE_PTRS, offset as i64)
        };
        // The stack holds the bytes of a row's whole vectors, those of the row, and the rows left.
        let [vector_bytes, row_bytes, rows_left] =
            [0, 8, 16].map(|offset| MemoryOperand::with_base_displ(RSP, offset));
        for &register in saved.iter().chain(&[ROW_COUNT, ROW_BYTES, ROW_BYTES]) {
            self.emit(Instruction::with1(Code::Push_r64, register));
        }
        self.emit(Instruction::with2(Code::And_rm64_imm8, vector_bytes, -(YMM_BYTES as i32)));
        for (slot, &register) in slots.iter().enumerate() {
            let first_row = address_field(slot, offset_of!(TilePtr, ptr));
            self.emit(Instruction::with2(Code::Mov_r64_rm64, register, first_row));
        }

        let row_loop = self.bytes.len() as u64;
        self.emit(Instruction::with2(Code::Sub_rm64_imm8, rows_left, 1));
        self.emit_skipped(Code::Jb_rel32_64, |this| {
            this.emit_row(vector_bytes, row_bytes)?;
            for (slot, &register) in slots.iter().enumerate() {
                let stride = address_field(slot, offset_of!(TilePtr, row_stride));
                this.emit(Instruction::with2(Code::Add_r64_rm64, register, stride));
            }
            this.emit(Instruction::with_branch(Code::Jmp_rel32_64, row_loop));
            Some(())
        })?;

        self.emit(Instruction::with2(Code::Add_rm64_imm8, RSP, 24));
        for &register in saved.iter().rev() {
            self.emit(Instruction::with1(Code::Pop_r64, register));
        }
        self.emit(Ok(Instruction::with(Code::VEX_Vzeroupper)));
        self.emit(Ok(Instruction::with(Code::Retnq)));
        Some(())
    }

    /// Emits a loop over whole vectors, and one narrower iteration for each set bit of the remainder.
    fn emit_row(&mut self, vector_bytes: MemoryOperand, row_bytes: MemoryOperand) -> Option<()> {
        let compare_offset = |end| Instruction::with2(Code::Cmp_r64_rm64, COLUMN_OFFSET, end);
        self.emit(Instruction::with2(Code::Xor_r64_rm64, COLUMN_OFFSET, COLUMN_OFFSET));
        self.emit(compare_offset(vector_bytes));
        self.emit_skipped(Code::Je_rel32_64, |this| {
            let vector_loop = this.bytes.len() as u64;
            this.emit_iteration(YMM_BYTES)?;
            this.emit(compare_offset(vector_bytes));
            this.emit(Instruction::with_branch(Code::Jb_rel32_64, vector_loop));
            Some(())
        })?;
        self.emit(compare_offset(row_bytes));
        self.emit_skipped(Code::Je_rel32_64, |this| {
            let widths: &[usize] = if this.body.is_f64 { &[16, 8] } else { &[16, 8, 4] };
            widths.iter().try_for_each(|&width| {
                this.emit(Instruction::with2(Code::Test_rm64_imm32, row_bytes, width as i32));
                this.emit_skipped(Code::Je_rel32_64, |this| this.emit_iteration(width))
            })
        })
    }

    /// Emits the body for `width` bytes, with linear-scan register allocation. Narrow loads zero the
    /// other lanes.
    fn emit_iteration(&mut self, width: usize) -> Option<()> {
        let instructions = &self.body.instructions;
        let mut last_use: Vec<usize> = (0..instructions.len()).collect();
        for (index, instruction) in instructions.iter().enumerate() {
            instruction.operands.iter().for_each(|&operand| last_use[operand] = index);
        }
        let (mut locations, mut free_registers) = (Vec::<Location>::new(), u16::MAX);
        for (index, VectorInstruction { op, operands }) in instructions.iter().enumerate() {
            if let Some(memory) = self.locate_invariant(*op) {
                locations.push(Location::Memory(memory));
                continue;
            }
            let sources = operands.iter().map(|&operand| locations[operand]).collect();
            let sources = self.legalize_sources(*op, sources, free_registers)?;
            for &operand in operands.iter().filter(|&&operand| last_use[operand] == index) {
                if let Location::Register(register) = locations[operand] {
                    free_registers |= 1 << register;
                }
            }
            let result = free_registers.lowest_one()?;
            if last_use[index] > index {
                free_registers &= !(1 << result);
            }
            locations.push(Location::Register(result));
            self.emit(match (*op, &sources[..]) {
                (VectorOp::Load(slot), []) => encode_load(result, slot, width),
                (VectorOp::Store(slot), &[Location::Register(x)]) => encode_store(x, slot, width),
                _ => encode_arithmetic(*op, self.body.is_f64, result, &sources),
            });
        }
        self.emit(Instruction::with2(Code::Add_rm64_imm8, COLUMN_OFFSET, width as i32));
        Some(())
    }

    fn locate_invariant(&self, op: VectorOp) -> Option<MemoryOperand> {
        match op {
            VectorOp::Broadcast(slot) => Some(MemoryOperand::with_base(SLOT_REGISTERS[slot])),
            VectorOp::Constant(bits) => {
                let index = self.constants.iter().position(|&constant| constant == bits)?;
                Some(MemoryOperand::with_base_displ(RIP, (index * YMM_BYTES) as i64))
            }
            _ => None,
        }
    }

    /// Loads memory operands into temporary registers, except the second, which the encoding allows.
    fn legalize_sources(
        &mut self,
        op: VectorOp,
        mut sources: SmallVec<Location, 3>,
        mut free_registers: u16,
    ) -> Option<SmallVec<Location, 3>> {
        use VectorOp::{Add, And, Compare, Mul, Xor};
        if let (Add | Mul | And | Xor | Compare(CompareOp::Ne), [Location::Memory(_), _]) =
            (op, &sources[..])
        {
            sources.reverse();
        }
        for (_, source) in sources.iter_mut().enumerate().filter(|&(index, _)| index != 1) {
            if let Location::Memory(memory) = *source {
                let register = free_registers.lowest_one()?;
                free_registers &= !(1 << register);
                self.emit(Instruction::with2(
                    Code::VEX_Vmovups_ymm_ymmm256,
                    YMM0 + register,
                    memory,
                ));
                *source = Location::Register(register);
            }
        }
        Some(sources)
    }
}

fn address_column(slot: usize) -> MemoryOperand {
    MemoryOperand::with_base_index(SLOT_REGISTERS[slot], COLUMN_OFFSET)
}

fn encode_load(register: u32, slot: usize, width: usize) -> Result<Instruction, IcedError> {
    let (code, first_register) = match width {
        YMM_BYTES => (Code::VEX_Vmovups_ymm_ymmm256, YMM0),
        16 => (Code::VEX_Vmovups_xmm_xmmm128, XMM0),
        8 => (Code::VEX_Vmovsd_xmm_m64, XMM0),
        _ => (Code::VEX_Vmovss_xmm_m32, XMM0),
    };
    Instruction::with2(code, first_register + register, address_column(slot))
}

fn encode_store(register: u32, slot: usize, width: usize) -> Result<Instruction, IcedError> {
    let (code, first_register) = match width {
        YMM_BYTES => (Code::VEX_Vmovups_ymmm256_ymm, YMM0),
        16 => (Code::VEX_Vmovups_xmmm128_xmm, XMM0),
        8 => (Code::VEX_Vmovsd_m64_xmm, XMM0),
        _ => (Code::VEX_Vmovss_m32_xmm, XMM0),
    };
    Instruction::with2(code, address_column(slot), first_register + register)
}

fn encode_arithmetic(
    op: VectorOp,
    is_f64: bool,
    result: u32,
    sources: &[Location],
) -> Result<Instruction, IcedError> {
    use Location::{Memory, Register};
    let (code, out) = (select_opcodes(op)[usize::from(is_f64)], YMM0 + result);
    match (sources, select_immediate(op)) {
        (&[Register(x)], None) => Instruction::with2(code, out, YMM0 + x),
        (&[Register(x)], Some(mode)) => Instruction::with3(code, out, YMM0 + x, mode),
        (&[Register(a), Register(b)], None) => Instruction::with3(code, out, YMM0 + a, YMM0 + b),
        (&[Register(a), Memory(b)], None) => Instruction::with3(code, out, YMM0 + a, b),
        (&[Register(a), Register(b)], Some(predicate)) => {
            Instruction::with4(code, out, YMM0 + a, YMM0 + b, predicate)
        }
        (&[Register(a), Memory(b)], Some(predicate)) => {
            Instruction::with4(code, out, YMM0 + a, b, predicate)
        }
        (&[Register(a), Register(b), Register(mask)], None) => {
            Instruction::with4(code, out, YMM0 + a, YMM0 + b, YMM0 + mask)
        }
        (&[Register(a), Memory(b), Register(mask)], None) => {
            Instruction::with4(code, out, YMM0 + a, b, YMM0 + mask)
        }
        _ => unreachable!("the sources of {op:?} are not legalized"),
    }
}

/// Returns the opcodes of `op` for f32 and for f64.
fn select_opcodes(op: VectorOp) -> [Code; 2] {
    use Code::*;
    match op {
        VectorOp::Add => [VEX_Vaddps_ymm_ymm_ymmm256, VEX_Vaddpd_ymm_ymm_ymmm256],
        VectorOp::Sub => [VEX_Vsubps_ymm_ymm_ymmm256, VEX_Vsubpd_ymm_ymm_ymmm256],
        VectorOp::Mul => [VEX_Vmulps_ymm_ymm_ymmm256, VEX_Vmulpd_ymm_ymm_ymmm256],
        VectorOp::Div => [VEX_Vdivps_ymm_ymm_ymmm256, VEX_Vdivpd_ymm_ymm_ymmm256],
        VectorOp::Min => [VEX_Vminps_ymm_ymm_ymmm256, VEX_Vminpd_ymm_ymm_ymmm256],
        VectorOp::Max => [VEX_Vmaxps_ymm_ymm_ymmm256, VEX_Vmaxpd_ymm_ymm_ymmm256],
        VectorOp::And => [VEX_Vandps_ymm_ymm_ymmm256, VEX_Vandpd_ymm_ymm_ymmm256],
        VectorOp::AndNot => [VEX_Vandnps_ymm_ymm_ymmm256, VEX_Vandnpd_ymm_ymm_ymmm256],
        VectorOp::Xor => [VEX_Vxorps_ymm_ymm_ymmm256, VEX_Vxorpd_ymm_ymm_ymmm256],
        VectorOp::Sqrt => [VEX_Vsqrtps_ymm_ymmm256, VEX_Vsqrtpd_ymm_ymmm256],
        VectorOp::Floor | VectorOp::Ceil | VectorOp::Round => {
            [VEX_Vroundps_ymm_ymmm256_imm8, VEX_Vroundpd_ymm_ymmm256_imm8]
        }
        VectorOp::Compare(_) => [VEX_Vcmpps_ymm_ymm_ymmm256_imm8, VEX_Vcmppd_ymm_ymm_ymmm256_imm8],
        VectorOp::Blend => [VEX_Vblendvps_ymm_ymm_ymmm256_ymm, VEX_Vblendvpd_ymm_ymm_ymmm256_ymm],
        VectorOp::Constant(_) | VectorOp::Broadcast(_) | VectorOp::Load(_) | VectorOp::Store(_) => {
            unreachable!("{op:?} is not arithmetic")
        }
    }
}

/// Returns the rounding mode or the comparison predicate of `op`.
fn select_immediate(op: VectorOp) -> Option<i32> {
    use std::arch::x86_64::*;
    Some(match op {
        VectorOp::Round => _MM_FROUND_TO_NEAREST_INT,
        VectorOp::Floor => _MM_FROUND_TO_NEG_INF,
        VectorOp::Ceil => _MM_FROUND_TO_POS_INF,
        VectorOp::Compare(CompareOp::Eq) => _CMP_EQ_OQ,
        VectorOp::Compare(CompareOp::Ne) => _CMP_NEQ_UQ,
        VectorOp::Compare(CompareOp::Lt) => _CMP_LT_OQ,
        VectorOp::Compare(CompareOp::Le) => _CMP_LE_OQ,
        VectorOp::Compare(CompareOp::Gt) => _CMP_GT_OQ,
        VectorOp::Compare(CompareOp::Ge) => _CMP_GE_OQ,
        _ => return None,
    })
}
