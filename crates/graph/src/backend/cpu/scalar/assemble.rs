//! Assembles scalar code into bytecode for the register VM.

use rustc_hash::FxHashMap;
use tensor_core::DType::{F32, F64, I64};

use super::code::{Loop, MemoryOperand, ScalarCode, Source, Statement, Value};
use super::operator::{Operator, scalar_to_bits};
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

/// `to` and `from` are registers, unless the opcode documents otherwise.
pub(super) struct Instruction {
    pub(super) opcode: Opcode,
    pub(super) to: u32,
    pub(super) from: [u32; 3],
}

/// Common operators have a dedicated opcode, so that dispatch takes a single jump.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Opcode {
    /// `from` holds the start and end of a range of [`Bytecode::multiply_adds`].
    MultiplyAdds {
        is_f64: bool,
    },
    DivF64,
    DivF32,
    AddI64,
    MulI64,
    LessI64,
    Select,
    Apply(Operator),
    Copy,
    /// `from` holds the low and high 32 bits.
    Constant,
    /// `from` holds the operand index.
    Operand,
    /// `from` holds the scratch word index.
    Scratch,
    /// `from` holds the address.
    Load {
        size: u8,
        offset: i32,
    },
    /// `from` holds the address and the value.
    Store {
        size: u8,
        offset: i32,
    },
    /// `from` holds the condition, and `to` is the target instruction index.
    Jump {
        when: bool,
    },
    /// `from` holds the condition and the detail, and `to` is the fault index.
    Check,
}

#[derive(Default)]
pub(super) struct Bytecode {
    pub(super) instructions: Vec<Instruction>,
    /// The registers of `to = a * b + c`, with `a * b` rounded. Float add, sub, mul and neg all map
    /// exactly to this form, so a sequence of them has no dispatch branch to mispredict.
    pub(super) multiply_adds: Vec<[u32; 4]>,
    pub(super) registers: u32,
}

/// The first registers hold these constants as `f64`, and the following ones as `f32`.
const PRELOADED_CONSTANTS: [f64; 3] = [1.0, -1.0, -0.0];

pub(super) fn assemble_bytecode(code: &ScalarCode) -> Bytecode {
    let registers = vec![0; code.dtypes.len()];
    let mut assembler = Assembler { code, out: Bytecode::default(), registers };
    for (dtype, number) in
        [F64, F32].into_iter().flat_map(|dtype| PRELOADED_CONSTANTS.map(|x| (dtype, x)))
    {
        let (opcode, from) = encode_constant(scalar_to_bits(number.into(), dtype));
        let to = assembler.out.new_register();
        assembler.out.instructions.push(Instruction { opcode, to, from });
    }
    assembler.assemble_block(&code.statements);
    assembler.out
}

impl Bytecode {
    fn new_register(&mut self) -> u32 {
        self.registers += 1;
        self.registers - 1
    }
}

/// Maps the result of a multiplication to its two operands.
type FusableMultiplies = FxHashMap<Value, [Value; 2]>;

struct Assembler<'a> {
    code: &'a ScalarCode,
    out: Bytecode,
    /// The register of each value that has been defined.
    registers: Vec<u32>,
}

impl Assembler<'_> {
    fn assemble_block(&mut self, statements: &[Statement]) {
        let multiplies = self.find_fusable_multiplies(statements);
        for statement in statements {
            match *statement {
                Statement::Define(value, _) if multiplies.contains_key(&value) => {}
                Statement::Define(value, source) => {
                    match self.match_multiply_add(source, &multiplies) {
                        Some(registers) => self.emit_multiply_add(value, registers),
                        None => {
                            let (opcode, from) = self.select_instruction(value, source);
                            self.emit_definition(value, opcode, from);
                        }
                    }
                }
                Statement::Store(MemoryOperand { address, offset }, value) => {
                    let store = Opcode::Store { size: self.byte_size(value), offset };
                    self.emit_instruction(store, 0, [address, value, value]);
                }
                Statement::Check { failed, fault, detail } => {
                    self.emit_instruction(Opcode::Check, fault as u32, [failed, detail, detail]);
                }
                Statement::Loop(Loop { enter, ref carries, ref body, repeat: again }) => {
                    for carry in carries {
                        self.emit_definition(
                            carry.current,
                            Opcode::Copy,
                            self.get_value_registers([carry.initial; 3]),
                        );
                        self.registers[carry.last.index()] = self.registers[carry.current.index()];
                    }
                    let skip = self.out.instructions.len();
                    self.emit_instruction(Opcode::Jump { when: false }, 0, [enter; 3]);
                    self.assemble_block(body);
                    for carry in carries {
                        self.emit_instruction(
                            Opcode::Copy,
                            self.registers[carry.last.index()],
                            [carry.next; 3],
                        );
                    }
                    self.emit_instruction(Opcode::Jump { when: true }, skip as u32 + 1, [again; 3]);
                    self.out.instructions[skip].to = self.out.instructions.len() as u32;
                }
            }
        }
    }

    /// Finds the multiplications whose only use is an addition that can absorb them.
    fn find_fusable_multiplies(&self, statements: &[Statement]) -> FusableMultiplies {
        let (mut multiplies, mut fused) =
            (FusableMultiplies::default(), FusableMultiplies::default());
        for statement in statements {
            let &Statement::Define(
                value,
                Source::Apply(Operator::Binary(op, F32 | F64), [a, b, _]),
            ) = statement
            else {
                continue;
            };
            match op {
                BinaryOp::Mul if self.code.uses[value.index()] == 1 => {
                    multiplies.insert(value, [a, b]);
                }
                BinaryOp::Add => {
                    fused.extend([b, a].iter().find_map(|x| multiplies.remove_entry(x)))
                }
                _ => {}
            }
        }
        fused
    }

    /// Returns the registers `[a, b, c]` that express `source` as `a * b + c`, if there are any.
    fn match_multiply_add(
        &self,
        source: Source,
        multiplies: &FusableMultiplies,
    ) -> Option<[u32; 3]> {
        let Source::Apply(operator, operands @ [left, right, _]) = source else { return None };
        let [one, minus_one, minus_zero] = match operator.dtype() {
            F64 => [0, 1, 2],
            F32 => [3, 4, 5],
            _ => return None,
        };
        let [a, b, _] = self.get_value_registers(operands);
        Some(match operator {
            Operator::Binary(BinaryOp::Add, _) => {
                match (multiplies.get(&left), multiplies.get(&right)) {
                    (Some(&[x, y]), _) => self.get_value_registers([x, y, right]),
                    (_, Some(&[x, y])) => self.get_value_registers([x, y, left]),
                    _ => [a, one, b],
                }
            }
            Operator::Binary(BinaryOp::Sub, _) => [b, minus_one, a],
            Operator::Binary(BinaryOp::Mul, _) => [a, b, minus_zero],
            Operator::Unary(UnaryOp::Neg, _) => [a, minus_one, minus_zero],
            _ => return None,
        })
    }

    /// Extends or starts a multiply-add sequence. Jump targets follow jumps, so none is inside one.
    fn emit_multiply_add(&mut self, value: Value, [a, b, c]: [u32; 3]) {
        let opcode = Opcode::MultiplyAdds { is_f64: self.code.dtypes[value.index()] == F64 };
        let (to, index) = (self.out.new_register(), self.out.multiply_adds.len() as u32);
        self.registers[value.index()] = to;
        self.out.multiply_adds.push([to, a, b, c]);
        match self.out.instructions.last_mut() {
            Some(previous) if previous.opcode == opcode => previous.from[1] += 1,
            _ => {
                self.out.instructions.push(Instruction { opcode, to, from: [index, index + 1, 0] })
            }
        }
    }

    fn select_instruction(&self, value: Value, source: Source) -> (Opcode, [u32; 3]) {
        match source {
            Source::Constant(bits) => encode_constant(bits),
            Source::Operand(index) => (Opcode::Operand, [index as u32; 3]),
            Source::Scratch(word) => (Opcode::Scratch, [word as u32; 3]),
            Source::Load(MemoryOperand { address, offset }) => (
                Opcode::Load { size: self.byte_size(value), offset },
                self.get_value_registers([address; 3]),
            ),
            Source::Apply(operator, operands) => {
                (select_opcode(operator), self.get_value_registers(operands))
            }
        }
    }

    fn emit_definition(&mut self, value: Value, opcode: Opcode, from: [u32; 3]) {
        let to = self.out.new_register();
        self.registers[value.index()] = to;
        self.out.instructions.push(Instruction { opcode, to, from });
    }

    fn emit_instruction(&mut self, opcode: Opcode, to: u32, from: [Value; 3]) {
        self.out.instructions.push(Instruction {
            opcode,
            to,
            from: self.get_value_registers(from),
        });
    }

    fn get_value_registers(&self, values: [Value; 3]) -> [u32; 3] {
        values.map(|value| self.registers[value.index()])
    }

    fn byte_size(&self, value: Value) -> u8 {
        self.code.dtypes[value.index()].size() as u8
    }
}

fn encode_constant(bits: u64) -> (Opcode, [u32; 3]) {
    (Opcode::Constant, [bits as u32, (bits >> 32) as u32, 0])
}

fn select_opcode(operator: Operator) -> Opcode {
    match operator {
        Operator::Binary(BinaryOp::Div, F64) => Opcode::DivF64,
        Operator::Binary(BinaryOp::Div, F32) => Opcode::DivF32,
        Operator::Binary(BinaryOp::Add, I64) => Opcode::AddI64,
        Operator::Binary(BinaryOp::Mul, I64) => Opcode::MulI64,
        Operator::Compare(CompareOp::Lt, I64) => Opcode::LessI64,
        Operator::Select(_) => Opcode::Select,
        Operator::Cast(from, to) if from == to => Opcode::Copy,
        _ => Opcode::Apply(operator),
    }
}
