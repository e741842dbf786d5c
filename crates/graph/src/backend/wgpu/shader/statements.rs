//! Renders the statements of a kernel or of a function.

use std::fmt::{Display, Write};

use tensor_core::DType;

use super::memory::BoundPage;
use super::values::{
    decode_words, encode_words, format_atom, format_binary, format_comparison, format_conversion,
    format_shift, format_unary, get_dtype,
};
use crate::backend::gpu::ir::{Atom, AtomKind, Expression, Statement};
use crate::backend::wgpu::adapter::Capabilities;

/// Returns `statements` and all statements nested in them.
pub(super) fn flatten_statements(statements: &[Statement]) -> Vec<&Statement> {
    let mut flattened: Vec<_> = statements.iter().collect();
    let mut index = 0;
    while let Some(&statement) = flattened.get(index) {
        if let Statement::If(_, body) | Statement::For { body, .. } | Statement::Loop(body) =
            statement
        {
            flattened.extend(body);
        }
        index += 1;
    }
    flattened
}

pub(super) fn has_barrier(statements: &[Statement]) -> bool {
    flatten_statements(statements).into_iter().any(|x| matches!(x, Statement::Barrier))
}

pub(super) struct BodyWriter<'a> {
    pub(super) capabilities: &'a Capabilities,
    /// The pages of each operand. Those of the status come last.
    pub(super) operands: &'a [Vec<BoundPage>],
    pub(super) code: String,
    /// The factor by which shared memory grows, because each element takes at least a word.
    pub(super) shared_expansion: usize,
    temporary_count: usize,
}

impl<'a> BodyWriter<'a> {
    pub(super) fn new(capabilities: &'a Capabilities, operands: &'a [Vec<BoundPage>]) -> Self {
        Self {
            capabilities,
            operands,
            code: String::new(),
            shared_expansion: 1,
            temporary_count: 0,
        }
    }

    pub(super) fn write_line(&mut self, line: impl Display) {
        _ = writeln!(self.code, "{line}");
    }

    pub(super) fn declare_temporary(&mut self, value: String) -> String {
        self.temporary_count += 1;
        let name = format!("t{}", self.temporary_count);
        self.write_line(format_args!("let {name} = {value};"));
        name
    }

    /// Formats `atom` as a run-time value. Overflow is an error in a constant expression.
    pub(super) fn format_runtime_atom(&mut self, atom: Atom) -> String {
        match atom.kind {
            AtomKind::Integer(_) | AtomKind::Float(_) => self.declare_temporary(format_atom(atom)),
            _ => format_atom(atom),
        }
    }

    /// Returns `value`, an i32 that is equal in all threads, in a form that WGSL's uniformity analysis
    /// accepts as a condition for a barrier.
    pub(super) fn declare_uniform(&mut self, value: String) -> String {
        self.write_line(format_args!("if thread == 0i {{ uniform_value = {value}; }}"));
        self.declare_temporary("workgroupUniformLoad(&uniform_value)".into())
    }

    pub(super) fn write_statements(&mut self, statements: &[Statement]) {
        statements.iter().for_each(|statement| self.write_statement(statement));
    }

    fn write_block(&mut self, header: String, body: &[Statement]) {
        self.write_line(format_args!("{header} {{"));
        self.write_statements(body);
        self.write_line("}");
    }

    fn write_statement(&mut self, statement: &Statement) {
        let atom = |atom: &Atom| format_atom(*atom);
        match statement {
            Statement::Let(result, expression) => self.write_let(*result, expression),
            Statement::Declare(variable, value) => {
                self.write_line(format_args!("var {} = {};", atom(variable), atom(value)));
            }
            Statement::Assign(variable, value) => {
                self.write_line(format_args!("{} = {};", atom(variable), atom(value)));
            }
            Statement::Store { array, index, values } => self.write_store(*array, *index, values),
            Statement::If(condition, body) => {
                self.write_block(format!("if {}", atom(condition)), body)
            }
            Statement::For { counter, start, end, step, body, .. } => {
                let may_be_loaded = matches!(end.kind, AtomKind::Register(_));
                let [counter, start, mut end, step] = [counter, start, end, step].map(atom);
                if may_be_loaded && has_barrier(body) {
                    end = self.declare_uniform(end);
                }
                let header = format!(
                    "for (var {counter} = {start}; {counter} < {end}; {counter} += {step})"
                );
                self.write_block(header, body);
            }
            Statement::Loop(body) => self.write_block("loop".into(), body),
            Statement::Break => self.write_line("break;"),
            Statement::Barrier => self.write_line("workgroupBarrier();"),
            Statement::CopyAsync { .. } | Statement::WaitForCopies(_) | Statement::Call { .. } => {
                unreachable!("wgpu's kernel options rule out {statement:?}")
            }
            Statement::Fail(value) => {
                let status = self.operands[self.operands.len() - 1][0];
                let [check, low, high] = ["0u", "2u", "3u"].map(|word| status.format_word(word));
                let value = self.format_runtime_atom(*value);
                // The first thread to make the word nonzero reports. The 1 is no larger than its check.
                self.write_line(format_args!(
                    "if atomicMax(&{check}, 1u) == 0u {{ atomicMax(&{check}, check); \
                     atomicStore(&{low}, {value}.x); atomicStore(&{high}, {value}.y); }}"
                ));
            }
        }
    }

    fn write_let(&mut self, result: Atom, expression: &Expression) {
        let (name, dtype, device) = (format_atom(result), get_dtype(result.ty), self.capabilities);
        let value = match *expression {
            Expression::Unary(op, x) => {
                format_unary(op, dtype, &self.format_runtime_atom(x), device)
            }
            Expression::Binary(op, a, b) => format_binary(
                op,
                result.ty,
                [&self.format_runtime_atom(a), &format_atom(b)],
                device,
            ),
            Expression::Compare(op, a, b) => format_comparison(op, [a, b]),
            Expression::Select(operands) => {
                let [condition, if_true, if_false] = operands.map(format_atom);
                format!("select({if_false}, {if_true}, {condition})")
            }
            Expression::ShiftLeft(x, count) | Expression::ShiftRight(x, count) => {
                let is_left = matches!(expression, Expression::ShiftLeft(..));
                format_shift(is_left, dtype, [&self.format_runtime_atom(x), &format_atom(count)])
            }
            Expression::MultiplyAdd([a, b, c]) => {
                let function = if dtype == DType::F32 { "fma" } else { "f64_fma" };
                let a = self.format_runtime_atom(a);
                format!("{function}({a}, {}, {})", format_atom(b), format_atom(c))
            }
            Expression::Convert(x) if device.has_f16 && x.ty == DType::F16.into() => {
                format!("unpack2x16float({}).x", self.format_runtime_atom(x))
            }
            Expression::Convert(x) => {
                format_conversion([get_dtype(x.ty), dtype], &self.format_runtime_atom(x))
            }
            Expression::BitCast(x) => {
                decode_words(dtype, &encode_words(get_dtype(x.ty), &self.format_runtime_atom(x)))
            }
            Expression::Load { array, index, width, predicate } => {
                let mut lanes = self.write_load(array, index, width, predicate);
                if width > 1 {
                    for (lane, value) in lanes.iter().enumerate() {
                        self.write_line(format_args!("let {name}_{lane} = {value};"));
                    }
                    return;
                }
                lanes.remove(0)
            }
            Expression::Extract(vector, lane) => format!("{}_{lane}", format_atom(vector)),
            Expression::ShuffleXor { value, mask, .. } => {
                let words = encode_words(dtype, &self.format_runtime_atom(value));
                let shuffle = |word| format!("subgroupShuffleXor({word}, {mask}u)");
                decode_words(dtype, &words.into_iter().map(shuffle).collect::<Vec<_>>())
            }
            Expression::Read(variable) => format_atom(variable),
            Expression::Approximate(..) | Expression::MultiplyTf32Fragments(_) => {
                unreachable!("wgpu's kernel options rule out {expression:?}")
            }
        };
        self.write_line(format_args!("let {name} = {value};"));
    }
}
