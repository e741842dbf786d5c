//! Translates scalar code to a Cranelift IR function. All Cranelift hosts have 64-bit addresses.

use std::sync::Arc;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{
    self, AbiParam, BlockArg, Function, InstBuilder, MemFlagsData, SigRef, Signature, types,
};
use cranelift_codegen::isa::TargetFrontendConfig;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use tensor_core::DType::{self, Bool, F32, F64, I32, I64};

use super::code::{Carry, Loop, MemoryOperand, ScalarCode, Source, Statement, Value};
use super::exponential::{
    EXPONENT_SHIFT, ExpArithmetic, MAX_ARGUMENT, TABLE, TABLE_LEN, approximate_exp,
};
use super::operator::{Operator, SAFE_SQUARE_SUMS, evaluate_float_unary};
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

/// Takes the operand addresses, the scratch memory, and an out-parameter for a failure's detail.
/// Returns the fault index, or -1 on success.
pub(super) type EntryPoint = unsafe extern "C" fn(*const *mut u8, *mut u64, *mut i64) -> i64;

/// Evaluates an operator that has no inline lowering. Called from generated code.
extern "C" fn apply_operator(operator: &Operator, a: u64, b: u64) -> u64 {
    operator.evaluate([a, b, b])
}

type DirectFunction = extern "C" fn(f64) -> f64;

/// Returns a function that evaluates a common `op` without the dispatch of [`apply_operator`].
fn find_direct_function(op: UnaryOp) -> Option<DirectFunction> {
    macro_rules! specialize {
        ($($name:ident)*) => {
            match op {
                $(UnaryOp::$name => {
                    extern "C" fn evaluate(x: f64) -> f64 {
                        evaluate_float_unary(UnaryOp::$name, x)
                    }
                    Some(evaluate)
                })*
                _ => None,
            }
        };
    }
    specialize!(Exp Log Log1p Sin Cos Tanh Sigmoid)
}

/// Emits `code` into `function`. Returns the operators that it points to, which must outlive it.
pub(super) fn emit_function(
    code: &ScalarCode,
    function: &mut Function,
    target: TargetFrontendConfig,
) -> Vec<Arc<Operator>> {
    // Both `EntryPoint` and `apply_operator` take three words and return one.
    let mut signature = Signature::new(target.default_call_conv);
    signature.params = vec![AbiParam::new(types::I64); 3];
    signature.returns = vec![AbiParam::new(types::I64)];
    function.signature = signature.clone();

    let mut unary_signature = Signature::new(target.default_call_conv);
    unary_signature.params = vec![AbiParam::new(types::F64)];
    unary_signature.returns = vec![AbiParam::new(types::F64)];

    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(function, &mut context);
    let (start, helper) = (builder.create_block(), builder.import_signature(signature));
    let unary_helper = builder.import_signature(unary_signature);
    builder.append_block_params_for_function_params(start);
    builder.switch_to_block(start);
    let [addresses, scratch, detail] = [0, 1, 2].map(|index| builder.block_params(start)[index]);
    let (values, called_operators) = (vec![None; code.dtypes.len()], Vec::new());
    let mut emitter = Emitter {
        code,
        builder,
        values,
        addresses,
        scratch,
        detail,
        helper,
        unary_helper,
        called_operators,
    };
    emitter.emit_block(&code.statements);
    emitter.emit_return(-1);
    emitter.builder.seal_all_blocks();
    emitter.builder.finalize(target);
    emitter.called_operators
}

struct Emitter<'a> {
    code: &'a ScalarCode,
    builder: FunctionBuilder<'a>,
    /// The Cranelift value of each scalar value that has been defined.
    values: Vec<Option<ir::Value>>,
    addresses: ir::Value,
    scratch: ir::Value,
    detail: ir::Value,
    helper: SigRef,
    unary_helper: SigRef,
    called_operators: Vec<Arc<Operator>>,
}

const TRUSTED: MemFlagsData = MemFlagsData::trusted();

impl Emitter<'_> {
    fn ir_value(&self, value: Value) -> ir::Value {
        self.values[value.index()].expect("a value is defined before it is read")
    }

    fn value_type(&self, value: Value) -> ir::Type {
        to_ir_type(self.code.dtypes[value.index()])
    }

    fn emit_return(&mut self, fault: i64) {
        let fault = self.builder.ins().iconst(types::I64, fault);
        self.builder.ins().return_(&[fault]);
    }

    fn emit_block(&mut self, statements: &[Statement]) {
        for statement in statements {
            match *statement {
                Statement::Define(value, source) => {
                    self.values[value.index()] =
                        Some(self.emit_source(source, self.value_type(value)));
                }
                Statement::Store(MemoryOperand { address, offset }, value) => {
                    let [address, value] = [address, value].map(|x| self.ir_value(x));
                    self.builder.ins().store(TRUSTED, value, address, offset);
                }
                Statement::Check { failed, fault, detail } => {
                    let [failed, detail] = [failed, detail].map(|x| self.ir_value(x));
                    let [failure, success] = [(); 2].map(|()| self.builder.create_block());
                    self.builder.ins().brif(failed, failure, &[], success, &[]);
                    self.builder.set_cold_block(failure);
                    self.builder.switch_to_block(failure);
                    self.builder.ins().store(TRUSTED, detail, self.detail, 0);
                    self.emit_return(fault as i64);
                    self.builder.switch_to_block(success);
                }
                Statement::Loop(Loop { enter, ref carries, ref body, repeat: again }) => {
                    let blocks @ [step, after] = [(); 2].map(|()| self.builder.create_block());
                    for &Carry { current, last, .. } in carries {
                        for (block, value) in [(step, current), (after, last)] {
                            let param =
                                self.builder.append_block_param(block, self.value_type(value));
                            self.values[value.index()] = Some(param);
                        }
                    }
                    self.emit_branch(enter, blocks, carries.iter().map(|carry| carry.initial));
                    self.builder.switch_to_block(step);
                    self.emit_block(body);
                    self.emit_branch(again, blocks, carries.iter().map(|carry| carry.next));
                    self.builder.switch_to_block(after);
                }
            }
        }
    }

    fn emit_branch(
        &mut self,
        condition: Value,
        [then_block, else_block]: [ir::Block; 2],
        arguments: impl Iterator<Item = Value>,
    ) {
        let (condition, arguments) =
            (self.ir_value(condition), arguments.map(|x| self.ir_value(x).into()));
        let arguments: Vec<BlockArg> = arguments.collect();
        self.builder.ins().brif(condition, then_block, &arguments, else_block, &arguments);
    }

    fn emit_source(&mut self, source: Source, ty: ir::Type) -> ir::Value {
        match source {
            Source::Constant(bits) => match ty {
                types::F64 => self.builder.ins().f64const(f64::from_bits(bits)),
                types::F32 => self.builder.ins().f32const(f32::from_bits(bits as u32)),
                _ => self.builder.ins().iconst(ty, bits as i64),
            },
            Source::Operand(index) => {
                self.builder.ins().load(ty, TRUSTED, self.addresses, 8 * index as i32)
            }
            Source::Scratch(word) => {
                let bytes = self.builder.ins().iconst(ty, 8 * word as i64);
                self.builder.ins().iadd(self.scratch, bytes)
            }
            Source::Load(MemoryOperand { address, offset }) => {
                let address = self.ir_value(address);
                self.builder.ins().load(ty, TRUSTED, address, offset)
            }
            Source::Apply(operator, operands) => {
                let operands = operands.map(|x| self.ir_value(x));
                self.try_emit_inline_operator(operator, operands)
                    .unwrap_or_else(|| self.emit_call(operator, operands))
            }
        }
    }

    /// Inlines a common operator whose instructions are bit-identical to `Operator::evaluate`.
    fn try_emit_inline_operator(
        &mut self,
        operator: Operator,
        [a, b, c]: [ir::Value; 3],
    ) -> Option<ir::Value> {
        use Operator::{Binary, Cast, Compare, Select, Unary};
        let ins = self.builder.ins();
        Some(match operator {
            Unary(UnaryOp::Neg, F32 | F64) => ins.fneg(a),
            Unary(UnaryOp::Abs, F32 | F64) => ins.fabs(a),
            Unary(UnaryOp::Sqrt, _) => ins.sqrt(a),
            Unary(UnaryOp::Floor, F32 | F64) => ins.floor(a),
            Unary(UnaryOp::Ceil, F32 | F64) => ins.ceil(a),
            Unary(UnaryOp::Round, F32 | F64) => ins.nearest(a),
            Unary(UnaryOp::Neg, I32 | I64) => ins.ineg(a),
            Unary(op, dtype @ (F32 | F64)) if let Some(function) = find_direct_function(op) => {
                let x = if dtype == F32 { ins.fpromote(types::F64, a) } else { a };
                let y = match op {
                    UnaryOp::Exp => self.emit_exp(x, function),
                    _ => self.emit_direct_call(x, function),
                };
                if dtype == F32 { self.builder.ins().fdemote(types::F32, y) } else { y }
            }
            Unary(UnaryOp::Relu, dtype @ (F32 | F64)) => {
                let zero = self.emit_source(Source::Constant(0), to_ir_type(dtype));
                let is_negative = self.builder.ins().fcmp(FloatCC::LessThan, a, zero);
                self.builder.ins().select(is_negative, zero, a)
            }
            Unary(UnaryOp::Not, Bool) => {
                let one = ins.iconst(types::I8, 1);
                self.builder.ins().bxor(a, one)
            }

            Binary(BinaryOp::Add, F32 | F64) => ins.fadd(a, b),
            Binary(BinaryOp::Sub, F32 | F64) => ins.fsub(a, b),
            Binary(BinaryOp::Mul, F32 | F64) => ins.fmul(a, b),
            Binary(BinaryOp::Div, F32 | F64) => ins.fdiv(a, b),
            Binary(op @ (BinaryOp::Min | BinaryOp::Max), F32 | F64) => {
                let [low, high] = if op == BinaryOp::Min { [a, b] } else { [b, a] };
                let is_less = ins.fcmp(FloatCC::LessThan, low, high);
                let selected = self.builder.ins().select(is_less, a, b);
                let is_nan = self.builder.ins().fcmp(FloatCC::Unordered, a, a);
                self.builder.ins().select(is_nan, a, selected)
            }
            Binary(BinaryOp::Hypot, F64) => self.emit_hypot([a, b]),
            Binary(BinaryOp::Add, _) => ins.iadd(a, b),
            Binary(BinaryOp::Sub, _) => ins.isub(a, b),
            Binary(BinaryOp::Mul, _) => ins.imul(a, b),
            Binary(op @ (BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod), I64) => {
                self.emit_integer_division(op, [a, b])
            }
            Binary(BinaryOp::Min, _) => ins.smin(a, b),
            Binary(BinaryOp::Max, _) => ins.smax(a, b),
            Binary(BinaryOp::And, _) => ins.band(a, b),
            Binary(BinaryOp::Or, _) => ins.bor(a, b),
            Binary(BinaryOp::Xor, _) => ins.bxor(a, b),

            Operator::IsOutOfRange => ins.icmp(IntCC::UnsignedGreaterThanOrEqual, a, b),
            Compare(op, F32 | F64) => ins.fcmp(to_condition_codes(op).0, a, b),
            Compare(op, _) => ins.icmp(to_condition_codes(op).1, a, b),
            // On x86-64, a select of floats is a branch, which random data would mispredict.
            Select(dtype @ (F32 | F64)) => {
                let (float_type, flags) = (to_ir_type(dtype), MemFlagsData::new());
                let [b, c] =
                    [b, c].map(|x| self.builder.ins().bitcast(float_type.as_int(), flags, x));
                let selected = self.builder.ins().select(a, b, c);
                self.builder.ins().bitcast(float_type, flags, selected)
            }
            Select(_) => ins.select(a, b, c),

            Cast(from, to) if from == to => a,
            Cast(F32, F64) => ins.fpromote(types::F64, a),
            Cast(F64, F32) => ins.fdemote(types::F32, a),
            Cast(F32 | F64, to @ (I32 | I64)) => ins.fcvt_to_sint_sat(to_ir_type(to), a),
            Cast(Bool | I32 | I64, to @ (F32 | F64)) => ins.fcvt_from_sint(to_ir_type(to), a),
            Cast(Bool | I32, to @ (I32 | I64)) => ins.sextend(to_ir_type(to), a),
            _ => return None,
        })
    }

    fn emit_direct_call(&mut self, x: ir::Value, function: DirectFunction) -> ir::Value {
        let address = (function as *const ()).expose_provenance();
        let function = self.builder.ins().iconst(types::I64, address as i64);
        let call = self.builder.ins().call_indirect(self.unary_helper, function, &[x]);
        self.builder.inst_results(call)[0]
    }

    /// Inlines the exponential, and calls `fallback` for a huge or NaN `x`.
    fn emit_exp(&mut self, x: ir::Value, fallback: DirectFunction) -> ir::Value {
        let (magnitude, limit) = (self.builder.ins().fabs(x), self.create_constant(MAX_ARGUMENT));
        let is_in_range = self.builder.ins().fcmp(FloatCC::LessThan, magnitude, limit);
        self.emit_fast_path(
            is_in_range,
            |this| approximate_exp(this, x),
            |this| this.emit_direct_call(x, fallback),
        )
    }

    fn emit_hypot(&mut self, [a, b]: [ir::Value; 2]) -> ir::Value {
        let [a_square, b_square] = [a, b].map(|x| self.multiply(x, x));
        let square = self.add(a_square, b_square);
        let [min, max] =
            [SAFE_SQUARE_SUMS.start(), SAFE_SQUARE_SUMS.end()].map(|&x| self.create_constant(x));
        let [is_above, is_below] = [(min, square), (square, max)]
            .map(|(low, high)| self.builder.ins().fcmp(FloatCC::LessThanOrEqual, low, high));
        let is_in_range = self.builder.ins().band(is_above, is_below);
        self.emit_fast_path(
            is_in_range,
            |this| this.builder.ins().sqrt(square),
            |this| this.emit_call(Operator::Binary(BinaryOp::Hypot, F64), [a, b, b]),
        )
    }

    /// Returns the f64 of `emit_fast` if `condition` holds, and otherwise that of a cold block.
    fn emit_fast_path(
        &mut self,
        condition: ir::Value,
        emit_fast: impl Fn(&mut Self) -> ir::Value,
        emit_slow: impl Fn(&mut Self) -> ir::Value,
    ) -> ir::Value {
        let [fast, slow, after] = [(); 3].map(|()| self.builder.create_block());
        let result = self.builder.append_block_param(after, types::F64);
        self.builder.ins().brif(condition, fast, &[], slow, &[]);
        self.builder.set_cold_block(slow);
        for block in [slow, fast] {
            self.builder.switch_to_block(block);
            let y = if block == fast { emit_fast(self) } else { emit_slow(self) };
            self.builder.ins().jump(after, &[BlockArg::from(y)]);
        }
        self.builder.switch_to_block(after);
        result
    }

    /// Emits an i64 `Div`, `Rem` or `Mod` without the traps of the divisors 0 and -1.
    fn emit_integer_division(&mut self, op: BinaryOp, [a, b]: [ir::Value; 2]) -> ir::Value {
        let builder = &mut self.builder;
        let [zero, one] = [0, 1].map(|number| builder.ins().iconst(types::I64, number));
        let successor = builder.ins().iadd(b, one);
        let can_trap = builder.ins().icmp(IntCC::UnsignedLessThanOrEqual, successor, one);
        let divisor = builder.ins().select(can_trap, one, b);
        if op == BinaryOp::Div {
            let (product, quotient) = (builder.ins().imul(a, b), builder.ins().sdiv(a, divisor));
            return builder.ins().select(can_trap, product, quotient);
        }
        let remainder = builder.ins().srem(a, divisor);
        if op == BinaryOp::Rem {
            return remainder;
        }
        let sign_difference = builder.ins().bxor(remainder, b);
        let signs_differ = builder.ins().icmp(IntCC::SignedLessThan, sign_difference, zero);
        let correction = builder.ins().select(signs_differ, b, zero);
        let corrected = builder.ins().iadd(remainder, correction);
        builder.ins().select(remainder, corrected, zero)
    }

    fn emit_call(&mut self, operator: Operator, [a, b, _]: [ir::Value; 3]) -> ir::Value {
        let [a, b] = [a, b].map(|x| {
            let value_type = self.builder.func.dfg.value_type(x);
            let x = if value_type.is_float() {
                self.builder.ins().bitcast(value_type.as_int(), MemFlagsData::new(), x)
            } else {
                x
            };
            if value_type.bits() < 64 { self.builder.ins().uextend(types::I64, x) } else { x }
        });
        let operator_address = Arc::as_ptr(self.called_operators.push_mut(Arc::new(operator)));
        let [function, operator_address] = [apply_operator as *const (), operator_address.cast()]
            .map(|pointer| {
                self.builder.ins().iconst(types::I64, pointer.expose_provenance() as i64)
            });
        let call =
            self.builder.ins().call_indirect(self.helper, function, &[operator_address, a, b]);
        let (x, value_type) = (self.builder.inst_results(call)[0], to_ir_type(operator.dtype()));
        let x = if value_type.bits() < 64 {
            self.builder.ins().ireduce(value_type.as_int(), x)
        } else {
            x
        };
        if value_type.is_float() {
            self.builder.ins().bitcast(value_type, MemFlagsData::new(), x)
        } else {
            x
        }
    }
}

impl ExpArithmetic for Emitter<'_> {
    type Value = ir::Value;

    fn create_constant(&mut self, value: f64) -> ir::Value {
        self.builder.ins().f64const(value)
    }

    fn add(&mut self, a: ir::Value, b: ir::Value) -> ir::Value {
        self.builder.ins().fadd(a, b)
    }

    fn multiply(&mut self, a: ir::Value, b: ir::Value) -> ir::Value {
        self.builder.ins().fmul(a, b)
    }

    fn look_up_power(&mut self, biased: ir::Value) -> ir::Value {
        let (builder, table) = (&mut self.builder, TABLE.as_ptr().expose_provenance());
        let [table, mask, index_shift, exponent_shift] =
            [table, TABLE_LEN - 1, 3, EXPONENT_SHIFT as usize]
                .map(|number| builder.ins().iconst(types::I64, number as i64));
        let bits = builder.ins().bitcast(types::I64, MemFlagsData::new(), biased);
        let index = builder.ins().band(bits, mask);
        let offset = builder.ins().ishl(index, index_shift);
        let address = builder.ins().iadd(table, offset);
        let exponent = builder.ins().ishl(bits, exponent_shift);
        let entry = builder.ins().load(types::I64, TRUSTED, address, 0);
        let power = builder.ins().iadd(entry, exponent);
        builder.ins().bitcast(types::F64, MemFlagsData::new(), power)
    }
}

fn to_ir_type(dtype: DType) -> ir::Type {
    match dtype {
        F64 => types::F64,
        F32 => types::F32,
        I32 => types::I32,
        Bool => types::I8,
        _ => types::I64,
    }
}

fn to_condition_codes(op: CompareOp) -> (FloatCC, IntCC) {
    match op {
        CompareOp::Eq => (FloatCC::Equal, IntCC::Equal),
        CompareOp::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
        CompareOp::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
        CompareOp::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
        CompareOp::Gt => (FloatCC::GreaterThan, IntCC::SignedGreaterThan),
        CompareOp::Ge => (FloatCC::GreaterThanOrEqual, IntCC::SignedGreaterThanOrEqual),
    }
}
