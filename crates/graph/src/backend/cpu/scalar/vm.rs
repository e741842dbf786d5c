//! The portable executor: a VM with one register per value.

use std::ops::{Add, Mul};
use std::ptr::with_exposed_provenance_mut;

use super::ScalarExecutor;
use super::assemble::{Bytecode, Instruction, Opcode, assemble_bytecode};
use super::code::{Failure, ScalarCode};

pub(super) struct Vm {
    bytecode: Bytecode,
    scratch_words: usize,
}

impl Vm {
    pub(super) fn new(code: &ScalarCode) -> Self {
        Self { bytecode: assemble_bytecode(code), scratch_words: code.scratch_words }
    }
}

impl ScalarExecutor for Vm {
    fn name(&self) -> &'static str {
        "interpreted"
    }

    fn working_memory_word_count(&self) -> usize {
        self.bytecode.registers as usize + self.scratch_words
    }

    unsafe fn run(&self, addresses: &[*mut u8], memory: *mut u64) -> Result<(), Failure> {
        let Bytecode { instructions, multiply_adds, registers } = &self.bytecode;
        let mut remaining = instructions.iter();
        while let Some(Instruction { opcode, to, from }) = remaining.next() {
            // SAFETY: `memory` starts with the registers, and each is written before it is read.
            let get = |operand: usize| unsafe { memory.add(from[operand] as usize).read() };
            let address_at = |offset: i32| {
                with_exposed_provenance_mut::<u8>(get(0) as usize).wrapping_offset(offset as isize)
            };
            let result = match *opcode {
                Opcode::MultiplyAdds { is_f64 } => {
                    let multiply_adds = &multiply_adds[from[0] as usize..from[1] as usize];
                    // SAFETY: `memory` holds every register, and each is written before it is read.
                    unsafe {
                        match is_f64 {
                            true => run_multiply_adds(
                                multiply_adds,
                                memory,
                                f64::from_bits,
                                f64::to_bits,
                            ),
                            false => {
                                run_multiply_adds(multiply_adds, memory, f32_from_bits, f32_to_bits)
                            }
                        }
                    }
                    continue;
                }
                Opcode::DivF64 => (f64::from_bits(get(0)) / f64::from_bits(get(1))).to_bits(),
                Opcode::DivF32 => f32_to_bits(f32_from_bits(get(0)) / f32_from_bits(get(1))),
                Opcode::AddI64 => get(0).wrapping_add(get(1)),
                Opcode::MulI64 => get(0).wrapping_mul(get(1)),
                Opcode::LessI64 => u64::from((get(0) as i64) < get(1) as i64),
                Opcode::Select => get(if get(0) == 0 { 2 } else { 1 }),
                Opcode::Apply(operator) => operator.evaluate([get(0), get(1), get(2)]),

                Opcode::Copy => get(0),
                Opcode::Constant => u64::from(from[0]) | u64::from(from[1]) << 32,
                Opcode::Operand => addresses[from[0] as usize].expose_provenance() as u64,
                Opcode::Scratch => {
                    memory.wrapping_add((registers + from[0]) as usize).expose_provenance() as u64
                }
                // SAFETY: the address is in the scratch memory, or in an operand that the caller
                // guarantees is valid.
                Opcode::Load { size, offset } => unsafe {
                    match size {
                        8 => address_at(offset).cast::<u64>().read(),
                        4 => address_at(offset).cast::<u32>().read().into(),
                        _ => address_at(offset).read().into(),
                    }
                },
                Opcode::Store { size, offset } => {
                    // SAFETY: the address is in the scratch memory or in an output operand.
                    unsafe {
                        match size {
                            8 => address_at(offset).cast::<u64>().write(get(1)),
                            4 => address_at(offset).cast::<u32>().write(get(1) as u32),
                            _ => address_at(offset).write(get(1) as u8),
                        }
                    }
                    continue;
                }
                Opcode::Jump { when } => {
                    if get(0) == u64::from(when) {
                        remaining = instructions[*to as usize..].iter();
                    }
                    continue;
                }
                Opcode::Check if get(0) == 0 => continue,
                Opcode::Check => {
                    return Err(Failure { fault: *to as usize, detail: get(1) as i64 });
                }
            };
            // SAFETY: `memory` starts with the registers.
            unsafe { memory.add(*to as usize).write(result) };
        }
        Ok(())
    }
}

/// # Safety
/// `registers` must include all that `multiply_adds` references, and those read must be
/// initialized.
#[inline(always)]
unsafe fn run_multiply_adds<T: Add<Output = T> + Mul<Output = T>>(
    multiply_adds: &[[u32; 4]],
    registers: *mut u64,
    from_bits: impl Fn(u64) -> T,
    to_bits: impl Fn(T) -> u64,
) {
    for &[to, a, b, c] in multiply_adds {
        // SAFETY: the caller guarantees that the registers are in bounds and initialized.
        unsafe {
            let get = |register: u32| from_bits(registers.add(register as usize).read());
            registers.add(to as usize).write(to_bits(get(a) * get(b) + get(c)));
        }
    }
}

fn f32_from_bits(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn f32_to_bits(x: f32) -> u64 {
    x.to_bits().into()
}
