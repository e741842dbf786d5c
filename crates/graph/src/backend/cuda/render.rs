//! Renders the kernel IR as CUDA C. `kernels/prelude.cu` defines the types and helpers that it uses.

use std::fmt::{self, Display, Formatter, from_fn};

use tensor_core::DType;

use crate::backend::gpu::ir::{
    Array, Atom, AtomKind, Expression, KernelBody, Memory, Statement, Type,
};
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

pub(super) const PRELUDE: &str = include_str!("kernels/prelude.cu");
pub(super) const WARP_SIZE: usize = 32;
/// Up to this magnitude, sums of a few indices still fit in an i32.
const MAX_I32_INDEX: usize = 1 << 29;

/// One kernel body in a `__global__` function. The function's parameters are `status`, `key`, the
/// operands `p0`, `p1` and so on, and the sizes `a0`, `a1` and so on. It declares `block` and `shared`.
pub(super) struct RenderedBody<'a> {
    pub(super) body: &'a KernelBody,
    pub(super) first_operand: usize,
    pub(super) first_argument: usize,
    /// The number that a failed check reports.
    pub(super) check: usize,
}

impl Display for RenderedBody<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bits = if self.body.max_index > MAX_I32_INDEX { 64 } else { 32 };
        writeln!(f, "using Index = i{bits};\nusing Size = u{bits};")?;
        self.write_statements(f, &self.body.statements)
    }
}

/// Declares the operands and the sizes of a function, each after a comma.
pub(super) fn format_parameters(operand_count: usize, size_count: usize) -> String {
    let operands = (0..operand_count).map(|index| format!(", void* p{index}"));
    operands.chain((0..size_count).map(|index| format!(", i64 a{index}"))).collect()
}

fn format_type(ty: Type) -> impl Display {
    from_fn(move |f| match ty {
        Type::Index => f.write_str("Index"),
        Type::Scalar(dtype) => dtype.fmt(f),
    })
}

impl RenderedBody<'_> {
    fn format_atom(&self, Atom { ty, kind }: Atom) -> impl Display {
        let (name, first_argument) = (format_type(ty), self.first_argument);
        from_fn(move |f| match kind {
            AtomKind::Integer(0) => write!(f, "{name}{{}}"),
            AtomKind::Integer(value @ ..0) => write!(f, "{name}(~{}ll)", !value),
            AtomKind::Integer(value) => write!(f, "{name}({value})"),
            AtomKind::Float(bits) => match f64::from_bits(bits) {
                value if value.is_finite() => write!(f, "{name}({value:e})"),
                _ => write!(f, "{name}(__longlong_as_double({bits:#x}))"),
            },
            AtomKind::Argument(index) => write!(f, "Index(a{})", first_argument + index),
            AtomKind::Thread => f.write_str("Index(threadIdx.x)"),
            AtomKind::Block => f.write_str("Index(block)"),
            AtomKind::KeyWord(index) => write!(f, "key[{index}]"),
            AtomKind::Register(index) => write!(f, "r{index}"),
        })
    }

    fn format_address(&self, Array { memory, dtype }: Array, index: Atom) -> impl Display {
        let index = self.format_atom(index);
        from_fn(move |f| match memory {
            Memory::Operand(operand) => {
                write!(f, "({dtype}*)p{} + {index}", self.first_operand + operand)
            }
            Memory::Shared(offset) => write!(f, "({dtype}*)(shared + {offset}) + {index}"),
        })
    }

    fn write_statements(&self, f: &mut Formatter<'_>, statements: &[Statement]) -> fmt::Result {
        statements.iter().try_for_each(|statement| self.write_statement(f, statement))
    }

    fn write_statement(&self, f: &mut Formatter<'_>, statement: &Statement) -> fmt::Result {
        let atom = |atom: &Atom| self.format_atom(*atom);
        let block = |body| from_fn(move |f| self.write_statements(f, body));
        match statement {
            Statement::Let(result, expression) => {
                let value = from_fn(|f| self.write_expression(f, result.ty, expression));
                match expression {
                    Expression::Load { width: 2.., .. } | Expression::MultiplyTf32Fragments(_) => {
                        writeln!(f, "auto {} = {value};", atom(result))
                    }
                    _ => writeln!(f, "{} {} = {value};", format_type(result.ty), atom(result)),
                }
            }
            Statement::Declare(variable, value) => {
                writeln!(f, "{} {} = {};", format_type(variable.ty), atom(variable), atom(value))
            }
            Statement::Assign(variable, value) => {
                writeln!(f, "{} = {};", atom(variable), atom(value))
            }
            Statement::Store { array, index, values } => {
                let address = self.format_address(*array, *index);
                let values: Vec<_> = values.iter().map(|value| atom(value).to_string()).collect();
                match values.len() {
                    1 => writeln!(f, "*({address}) = {};", values[0]),
                    width => {
                        writeln!(f, "store<{width}>({address}, {{{{{}}}}});", values.join(", "))
                    }
                }
            }
            Statement::CopyAsync { source, destination, width, predicate } => {
                let [source, destination] =
                    [source, destination].map(|&(array, index)| self.format_address(array, index));
                writeln!(f, "copy_async<{width}>({destination}, {source}, {});", atom(predicate))
            }
            Statement::WaitForCopies(pending_count) => {
                writeln!(f, "commit_and_wait_for_copies<{pending_count}>();")
            }
            Statement::If(condition, body) => {
                writeln!(f, "if ({}) {{\n{}}}", atom(condition), block(body))
            }
            Statement::For { counter, start, end, step, unroll, body } => {
                let [counter, start, end, step] = [counter, start, end, step].map(atom);
                writeln!(f, "#pragma unroll {unroll}")?;
                writeln!(
                    f,
                    "for (Index {counter} = {start}; {counter} < {end}; {counter} += {step}) {{\n{}}}",
                    block(body)
                )
            }
            Statement::Call { body, block, operands, arguments } => {
                let parameters = format_parameters(operands.len(), arguments.len());
                let body = RenderedBody { body, first_operand: 0, first_argument: 0, check: 0 };
                write!(f, "[&](u32 block{parameters}) {{\n{body}}}({}", atom(block))?;
                for &(array, index) in operands {
                    write!(f, ", {}", self.format_address(array, index))?;
                }
                arguments.iter().try_for_each(|argument| write!(f, ", {}", atom(argument)))?;
                writeln!(f, ");")
            }
            Statement::Loop(body) => writeln!(f, "for (;;) {{\n{}}}", block(body)),
            Statement::Break => writeln!(f, "break;"),
            Statement::Barrier => writeln!(f, "__syncthreads();"),
            Statement::Fail(value) => {
                let check = self.check;
                writeln!(
                    f,
                    "if (atomicCAS(&status->failed_check, 0ull, {check}ull) == 0) status->value = {};",
                    atom(value)
                )
            }
        }
    }

    fn write_expression(
        &self,
        f: &mut Formatter<'_>,
        ty: Type,
        expression: &Expression,
    ) -> fmt::Result {
        let (atom, name) = (|atom| self.format_atom(atom), format_type(ty));
        match *expression {
            Expression::Unary(UnaryOp::Not, x) if ty == DType::Bool.into() => {
                write!(f, "!{}", atom(x))
            }
            Expression::Unary(op, x) => write!(f, "{}({})", get_unary_name(op), atom(x)),
            Expression::Binary(op, a, b) => match (get_operator(op, ty), op) {
                // Unsigned division is cheaper.
                (Some(symbol @ ('/' | '%')), _) if ty == Type::Index => {
                    write!(f, "Size({}) {symbol} Size({})", atom(a), atom(b))
                }
                (Some(symbol), _) => write!(f, "{} {symbol} {}", atom(a), atom(b)),
                (None, BinaryOp::Rem) => write!(f, "fmod({}, {})", atom(a), atom(b)),
                (None, _) => write!(f, "{}({}, {})", op.name(), atom(a), atom(b)),
            },
            Expression::Compare(op, a, b) => {
                write!(f, "{} {} {}", atom(a), get_comparison_symbol(op), atom(b))
            }
            Expression::Select([condition, a, b]) => {
                write!(f, "{} ? {} : {}", atom(condition), atom(a), atom(b))
            }
            Expression::ShiftLeft(x, bits) => write!(f, "{} << {}", atom(x), atom(bits)),
            Expression::ShiftRight(x, bits) => write!(f, "{} >> {}", atom(x), atom(bits)),
            Expression::MultiplyAdd([a, b, c]) => {
                write!(f, "fma({}, {}, {})", atom(a), atom(b), atom(c))
            }
            Expression::Approximate(op, x) => write!(f, "approximate_{}({})", op.name(), atom(x)),
            Expression::MultiplyTf32Fragments(ref operands) => {
                let operands = operands.map(|x| atom(x).to_string()).join(", ");
                write!(f, "multiply_tf32_fragments({{{{{operands}}}}})")
            }
            Expression::Convert(x) => match (x.ty, ty) {
                (Type::Scalar(from), _) if from.is_half() => write!(f, "upcast({})", atom(x)),
                (_, Type::Scalar(to)) if to.is_half() => write!(f, "round_to_{to}({})", atom(x)),
                _ => write!(f, "{name}({})", atom(x)),
            },
            Expression::BitCast(x) => write!(f, "bit_cast<{name}>({})", atom(x)),
            Expression::Load { array, index, width, predicate } => {
                let address = self.format_address(array, index);
                match (width, predicate.kind) {
                    (1, AtomKind::Integer(1)) => write!(f, "*({address})"),
                    (1, _) => write!(f, "{} ? *({address}) : {name}{{}}", atom(predicate)),
                    _ => write!(f, "load<{width}>({address}, {})", atom(predicate)),
                }
            }
            Expression::Extract(vector, lane) => write!(f, "{}.at[{lane}]", atom(vector)),
            Expression::ShuffleXor { value, mask, width } => {
                let (lanes, first_lane_mask) = (u32::MAX >> (WARP_SIZE - width), WARP_SIZE - width);
                write!(
                    f,
                    "__shfl_xor_sync({lanes:#x}u << (threadIdx.x & {first_lane_mask}), +{}, {mask})",
                    atom(value)
                )
            }
            Expression::Read(variable) => atom(variable).fmt(f),
        }
    }
}

fn get_unary_name(op: UnaryOp) -> &'static str {
    match op {
        UnaryOp::Not => "~",
        UnaryOp::Neg => "-",
        UnaryOp::Abs => "fabs",
        UnaryOp::Round => "rint",
        _ => op.name(),
    }
}

fn get_operator(op: BinaryOp, ty: Type) -> Option<char> {
    Some(match op {
        BinaryOp::Add => '+',
        BinaryOp::Sub => '-',
        BinaryOp::Mul => '*',
        BinaryOp::Div => '/',
        BinaryOp::Rem if !ty.is_float() => '%',
        BinaryOp::And => '&',
        BinaryOp::Or => '|',
        BinaryOp::Xor => '^',
        _ => return None,
    })
}

fn get_comparison_symbol(op: CompareOp) -> &'static str {
    match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
        CompareOp::Gt => ">",
        CompareOp::Ge => ">=",
    }
}
