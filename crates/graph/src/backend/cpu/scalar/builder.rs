//! Builds scalar code, with constant folding, CSE, loop-invariant code motion and a final dead
//! code elimination.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tensor_core::DType::{self, I64};
use tensor_core::Scalar;

use super::code::{Carry, Loop, MemoryOperand, ScalarCode, Source, Statement, Value};
use super::fault::{Fault, FaultKind, Site};
use super::operator::{Operator, scalar_to_bits};
use crate::Result;
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

pub(super) struct CodeBuilder {
    values: Vec<ValueInfo>,
    /// The top-level scope, followed by each loop under construction.
    scopes: Vec<Scope>,
    /// The liveness roots: the values read by stores, checks and loops.
    roots: Vec<Value>,
    scratch_words: usize,
    faults: Vec<Fault>,
    /// The enclosing loops, followed by the node being translated.
    pub(super) sites: Vec<Site>,
    /// Whether the node being translated may give a sum of zeros either sign.
    pub(super) ignores_zero_sign: bool,
}

struct ValueInfo {
    dtype: DType,
    /// The depth of the defining scope.
    depth: usize,
    /// `None` for a carry.
    source: Option<Source>,
    dependencies: SmallVec<Value, 3>,
    may_be_negative_zero: bool,
}

#[derive(Default)]
struct Scope {
    statements: Vec<Statement>,
    interned: FxHashMap<(Source, DType), Value>,
    checked: FxHashSet<Value>,
    /// The outermost scope that values may be hoisted to from this one.
    min_hoist_depth: usize,
}

/// The result of a loop iteration: the next carries, and the condition for another iteration.
pub(super) type IterationResult = Result<(Vec<Value>, Value)>;

impl CodeBuilder {
    pub(super) fn new() -> Self {
        let (values, roots, faults, sites) = Default::default();
        let scopes = vec![Scope::default()];
        Self { values, scopes, roots, scratch_words: 0, faults, sites, ignores_zero_sign: false }
    }

    pub(super) fn dtype(&self, value: Value) -> DType {
        self.values[value.index()].dtype
    }

    /// Returns the bit pattern of `value`, if it is a constant.
    pub(super) fn constant_bits(&self, value: Value) -> Option<u64> {
        match self.values[value.index()].source {
            Some(Source::Constant(bits)) => Some(bits),
            _ => None,
        }
    }

    pub(super) fn constant(&mut self, dtype: DType, number: impl Into<Scalar>) -> Value {
        self.intern_value(Source::Constant(scalar_to_bits(number.into(), dtype)), dtype)
    }

    /// Returns the address of the input or output `index`.
    pub(super) fn operand_address(&mut self, index: usize) -> Value {
        self.intern_value(Source::Operand(index), I64)
    }

    /// Allocates scratch memory. Its address, and loads from it, stay in the current iteration.
    pub(super) fn allocate_scratch(&mut self, bytes: usize) -> Value {
        let start = self.scratch_words;
        self.scratch_words += bytes.div_ceil(size_of::<u64>());
        self.define_value(Source::Scratch(start), I64, self.scopes.len() - 1)
    }

    /// Returns a copy of `address` whose loads execute after the preceding stores.
    pub(super) fn redefine_address(&mut self, address: Value) -> Value {
        let copy = Source::Apply(Operator::Cast(I64, I64), [address; 3]);
        self.define_value(copy, I64, self.scopes.len() - 1)
    }

    pub(super) fn load(&mut self, dtype: DType, memory: MemoryOperand) -> Value {
        self.intern_value(Source::Load(memory), dtype)
    }

    pub(super) fn store(&mut self, memory: MemoryOperand, value: Value) {
        self.roots.extend([memory.address, value]);
        self.current_scope().statements.push(Statement::Store(memory, value));
    }

    /// Makes the current node fail if `failed` is true.
    pub(super) fn emit_failure_check(
        &mut self,
        failed: Value,
        kind: FaultKind,
        detail: impl Into<Option<Value>>,
    ) {
        let is_checked = self.scopes.iter().any(|scope| scope.checked.contains(&failed));
        if is_checked || self.constant_bits(failed) == Some(0) {
            return;
        }
        let detail = detail.into().unwrap_or_else(|| self.constant(I64, 0));
        let fault = self.faults.len();
        self.faults.push(Fault { sites: self.sites.clone(), kind });
        self.roots.extend([failed, detail]);
        self.current_scope().checked.insert(failed);
        self.current_scope().statements.push(Statement::Check { failed, fault, detail });
    }

    /// Makes the current node fail unless `index` is in `0..len`. Returns an index that is safe to
    /// load from, even if the load is hoisted above the check.
    pub(super) fn check_index(&mut self, index: Value, len: usize) -> Value {
        let ValueInfo { source, depth, .. } = self.values[index.index()];
        if let Some(Source::Apply(Operator::Binary(BinaryOp::And, _), [_, mask, _])) = source
            && self.constant_bits(mask).is_some_and(|mask| mask < len as u64)
        {
            return index;
        }
        let [zero, end] = [0, len].map(|number| self.constant(I64, number));
        let failed = self.apply_operator(Operator::IsOutOfRange, [index, end, end]);
        self.emit_failure_check(failed, FaultKind::Index(len), index);
        let follows_check = depth + 1 == self.scopes.len() && self.constant_bits(index).is_none();
        if follows_check { index } else { self.select(failed, zero, index) }
    }

    pub(super) fn unary(&mut self, op: UnaryOp, x: Value) -> Value {
        let dtype = self.dtype(x);
        match op {
            UnaryOp::Neg if let Some(x) = self.match_negation(x) => x,
            UnaryOp::Square => self.binary(BinaryOp::Mul, x, x),
            UnaryOp::Recip | UnaryOp::Rsqrt => {
                let x = if op == UnaryOp::Rsqrt { self.unary(UnaryOp::Sqrt, x) } else { x };
                let one = self.constant(dtype, 1);
                self.binary(BinaryOp::Div, one, x)
            }
            _ => self.apply_operator(Operator::Unary(op, dtype), [x; 3]),
        }
    }

    /// Simplifies like the graph optimizer: float `x + 0` must turn -0 into +0, and float `x * 0`
    /// must propagate NaN.
    pub(super) fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        use BinaryOp::{Add, And, Div, Mul, Or, Pow, Sub};
        let dtype = self.dtype(a);
        // Canonicalize a constant to the right-hand side.
        let rank = |x: Value| (self.constant_bits(x).is_some(), x);
        let commutes = matches!(op, Add | Mul | And | Or);
        let (a, b) = if commutes && rank(a) > rank(b) { (b, a) } else { (a, b) };
        let rhs_equals =
            |number: i64| self.constant_bits(b) == Some(scalar_to_bits(number.into(), dtype));
        match op {
            Add if rhs_equals(0) && (self.ignores_zero_sign || !self.may_be_negative_zero(a)) => a,
            Sub | Or if rhs_equals(0) => a,
            Mul | Div | Pow if rhs_equals(1) => a,
            And if rhs_equals(-1) => a,
            Mul if rhs_equals(0) && !dtype.is_float() => b,
            Mul if rhs_equals(-1) => self.unary(UnaryOp::Neg, a),
            Add if let Some(b) = self.match_negation(b) => self.binary(Sub, a, b),
            Add if let Some(a) = self.match_negation(a) => self.binary(Sub, b, a),
            Sub if let Some(b) = self.match_negation(b) => self.binary(Add, a, b),
            _ => self.apply_operator(Operator::Binary(op, dtype), [a, b, b]),
        }
    }

    pub(super) fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Value {
        self.apply_operator(Operator::Compare(op, self.dtype(a)), [a, b, b])
    }

    pub(super) fn select(&mut self, condition: Value, if_true: Value, if_false: Value) -> Value {
        match self.constant_bits(condition) {
            Some(0) => if_false,
            None if if_true != if_false => self.apply_operator(
                Operator::Select(self.dtype(if_true)),
                [condition, if_true, if_false],
            ),
            _ => if_true,
        }
    }

    pub(super) fn cast(&mut self, x: Value, to: DType) -> Value {
        let from = self.dtype(x);
        if from == to { x } else { self.apply_operator(Operator::Cast(from, to), [x; 3]) }
    }

    /// Builds a loop that runs if `enter` is true, and returns its final carries. If `is_branch`,
    /// nothing is hoisted out of it.
    pub(super) fn build_loop(
        &mut self,
        enter: Value,
        initial_values: &[Value],
        is_branch: bool,
        step: impl FnOnce(&mut Self, &[Value]) -> IterationResult,
    ) -> Result<Vec<Value>> {
        if self.constant_bits(enter) == Some(0) {
            return Ok(initial_values.to_vec());
        }
        let depth = self.scopes.len();
        let min_hoist_depth = if is_branch { depth } else { self.current_scope().min_hoist_depth };
        self.scopes.push(Scope { min_hoist_depth, ..Scope::default() });
        let currents: Vec<_> =
            initial_values.iter().map(|&x| self.create_value(self.dtype(x), depth, None)).collect();
        let (nexts, repeat) = step(self, &currents)?;

        let copy_if_carry =
            |builder: &mut Self, x: Value| match (builder.dtype(x), currents.binary_search(&x)) {
                (dtype, Ok(_)) => builder.apply_operator(Operator::Cast(dtype, dtype), [x; 3]),
                _ => x,
            };
        let (repeat, mut carries) = (copy_if_carry(self, repeat), Vec::new());
        for ((&initial, &current), next) in initial_values.iter().zip(&currents).zip(nexts) {
            let (next, last) = (
                copy_if_carry(self, next),
                self.create_value(self.dtype(initial), depth - 1, None),
            );
            self.values[current.index()].dependencies = SmallVec::from([initial, next]);
            self.values[last.index()].dependencies = SmallVec::from([current]);
            carries.push(Carry { initial, current, next, last });
        }
        let final_values = carries.iter().map(|carry| carry.last).collect();
        let body = self.scopes.pop().unwrap_or_default().statements;
        self.roots.extend([enter, repeat]);
        self.current_scope().statements.push(Statement::Loop(Loop {
            enter,
            carries,
            body,
            repeat,
        }));
        Ok(final_values)
    }

    pub(super) fn finish(mut self) -> (ScalarCode, Vec<Fault>) {
        let mut uses = vec![0; self.values.len()];
        while let Some(value) = self.roots.pop() {
            uses[value.index()] += 1;
            if uses[value.index()] == 1 {
                self.roots.extend(&self.values[value.index()].dependencies);
            }
        }
        let mut statements = std::mem::take(&mut self.current_scope().statements);
        eliminate_dead_code(&mut statements, &uses);
        let dtypes = self.values.iter().map(|info| info.dtype).collect();
        (ScalarCode { statements, dtypes, uses, scratch_words: self.scratch_words }, self.faults)
    }

    fn current_scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the top-level scope is never popped")
    }

    fn may_be_negative_zero(&self, value: Value) -> bool {
        self.values[value.index()].may_be_negative_zero
    }

    /// Returns `x` if `value` is `-x`.
    fn match_negation(&self, value: Value) -> Option<Value> {
        match self.values[value.index()].source {
            Some(Source::Apply(Operator::Unary(UnaryOp::Neg, _), [x, ..])) => Some(x),
            _ => None,
        }
    }

    fn apply_operator(&mut self, operator: Operator, operands: [Value; 3]) -> Value {
        let source = match operands.map(|x| self.constant_bits(x)) {
            [Some(a), Some(b), Some(c)] => Source::Constant(operator.evaluate([a, b, c])),
            _ => Source::Apply(operator, operands),
        };
        self.intern_value(source, operator.dtype())
    }

    /// Returns an equal value that is in scope, or defines one in the outermost valid scope.
    fn intern_value(&mut self, source: Source, dtype: DType) -> Value {
        let deepest =
            collect_source_operands(source).iter().map(|x| self.values[x.index()].depth).max();
        let visible_scopes = &self.scopes[deepest.unwrap_or(0)..];
        if let Some(&value) =
            visible_scopes.iter().find_map(|scope| scope.interned.get(&(source, dtype)))
        {
            return value;
        }
        let depth = deepest.map_or(0, |depth| depth.max(self.current_scope().min_hoist_depth));
        let value = self.define_value(source, dtype, depth);
        self.scopes[depth].interned.insert((source, dtype), value);
        value
    }

    fn define_value(&mut self, source: Source, dtype: DType, depth: usize) -> Value {
        let value = self.create_value(dtype, depth, Some(source));
        self.scopes[depth].statements.push(Statement::Define(value, source));
        value
    }

    fn create_value(&mut self, dtype: DType, depth: usize, source: Option<Source>) -> Value {
        let dependencies = source.map(collect_source_operands).unwrap_or_default();
        let may_be_negative_zero = match source {
            _ if !dtype.is_float() => false,
            Some(Source::Constant(bits)) => bits == scalar_to_bits((-0.0_f64).into(), dtype),
            Some(Source::Apply(Operator::Unary(UnaryOp::Abs | UnaryOp::Exp, _), _)) => false,
            Some(Source::Apply(Operator::Binary(BinaryOp::Mul, _), [a, b, _])) => a != b,
            Some(Source::Apply(Operator::Binary(BinaryOp::Add, _), [a, b, _])) => {
                self.may_be_negative_zero(a) && self.may_be_negative_zero(b)
            }
            _ => true,
        };
        self.values.push(ValueInfo { dtype, depth, source, dependencies, may_be_negative_zero });
        Value(self.values.len() as u32 - 1)
    }
}

fn collect_source_operands(source: Source) -> SmallVec<Value, 3> {
    match source {
        Source::Constant(_) | Source::Operand(_) | Source::Scratch(_) => SmallVec::new(),
        Source::Load(memory) => SmallVec::from([memory.address]),
        Source::Apply(Operator::Unary(..) | Operator::Cast(..), [x, ..]) => SmallVec::from([x]),
        Source::Apply(
            Operator::Binary(..) | Operator::Compare(..) | Operator::IsOutOfRange,
            [a, b, _],
        ) => SmallVec::from([a, b]),
        Source::Apply(Operator::Select(_), operands) => operands.into(),
    }
}

fn eliminate_dead_code(statements: &mut Vec<Statement>, uses: &[u32]) {
    statements.retain_mut(|statement| match statement {
        Statement::Define(value, _) => uses[value.index()] > 0,
        Statement::Loop(Loop { carries, body, .. }) => {
            carries.retain(|carry| uses[carry.current.index()] > 0);
            eliminate_dead_code(body, uses);
            true
        }
        Statement::Store(..) | Statement::Check { .. } => true,
    });
}
