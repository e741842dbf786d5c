//! Builds a kernel body, and eliminates common subexpressions meanwhile.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType;

use super::value::{IntoValue, Value};
use super::{Array, Atom, AtomKind, Expression, KernelBody, Memory, Statement, Type};

/// What the device and the plan allow a kernel to assume.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelOptions {
    /// Whether sizes are literals. Otherwise they are arguments, so that the plans of a program with
    /// symbolic dimensions share their kernels.
    pub(crate) has_static_sizes: bool,
    /// The alignment of every buffer in bytes, and the limit on the size of a vector access.
    pub(crate) vector_bytes: usize,
    /// The number of threads that can exchange values without shared memory.
    pub(crate) subgroup_size: usize,
    pub(crate) max_block_size: usize,
    /// Whether three TF32 products on tensor cores are faster than one in f32.
    pub(crate) has_fast_tf32: bool,
    /// Whether f32 exponentials and the functions built on them may have a relative error of 1e-5.
    pub(crate) approximates: bool,
    pub(crate) max_shared_bytes: usize,
    /// Whether the backend chooses among a kernel's alternatives.
    pub(crate) has_autotuning: bool,
    /// Whether one block runs the blocks of the kernel in turn, as in a persistent loop.
    pub(crate) is_single_block: bool,
}

#[cfg(feature = "wgpu")]
impl KernelOptions {
    /// What every WebGPU adapter allows.
    pub(crate) const PORTABLE: Self = Self {
        has_static_sizes: false,
        vector_bytes: 16,
        subgroup_size: 1,
        max_block_size: 256,
        max_shared_bytes: 16_000,
        has_fast_tf32: false,
        approximates: false,
        has_autotuning: false,
        is_single_block: false,
    };
}

#[derive(Default)]
struct Scope {
    statements: Vec<Statement>,
    available: FxHashMap<(Type, Expression), Atom>,
}

#[derive(Default)]
struct State {
    /// From outermost to innermost.
    scopes: Vec<Scope>,
    register_count: usize,
    arguments: Vec<i64>,
    shared_bytes: usize,
    max_index: usize,
}

pub(crate) struct Builder {
    pub(crate) options: KernelOptions,
    /// A kernel loads an input only before it overwrites it, so those loads are pure.
    input_count: usize,
    state: RefCell<State>,
}

/// A mutable register.
#[derive(Clone, Copy)]
pub(crate) struct Variable<'b>(Value<'b>);

impl<'b> Variable<'b> {
    pub(crate) fn get(self) -> Value<'b> {
        self.0.builder.emit_impure(self.0.ty(), Expression::Read(self.0.atom))
    }

    pub(crate) fn set(self, value: impl IntoValue<'b>) {
        self.0.builder.push_statement(Statement::Assign(self.0.atom, self.0.coerce(value).atom));
    }
}

impl Builder {
    pub(crate) fn new(options: KernelOptions, input_count: usize) -> Self {
        let state = State { scopes: vec![Scope::default()], ..State::default() };
        Self { options, input_count, state: state.into() }
    }

    /// Returns the body, and the values of its size arguments.
    pub(crate) fn finish(self) -> (KernelBody, Vec<i64>) {
        let State { mut scopes, arguments, shared_bytes, max_index, .. } = self.state.into_inner();
        (KernelBody { statements: scopes.remove(0).statements, shared_bytes, max_index }, arguments)
    }

    pub(super) fn wrap_atom(&self, ty: impl Into<Type>, kind: AtomKind) -> Value<'_> {
        Value { builder: self, atom: Atom { ty: ty.into(), kind } }
    }

    pub(crate) fn integer(&self, ty: impl Into<Type>, value: i64) -> Value<'_> {
        match ty.into() {
            ty @ Type::Scalar(DType::F32 | DType::F64) => self.float(ty, value as f64),
            ty => self.wrap_atom(ty, AtomKind::Integer(value)),
        }
    }

    pub(crate) fn float(&self, ty: impl Into<Type>, value: f64) -> Value<'_> {
        self.wrap_atom(ty, AtomKind::Float(value.to_bits()))
    }

    pub(crate) fn boolean(&self, value: bool) -> Value<'_> {
        self.integer(DType::Bool, value.into())
    }

    /// Returns a literal index, which must not depend on a symbolic dimension.
    pub(crate) fn index(&self, value: usize) -> Value<'_> {
        self.integer(Type::Index, value as i64)
    }

    /// Returns an index that may depend on a symbolic dimension.
    pub(crate) fn size(&self, value: usize) -> Value<'_> {
        self.offset(isize::try_from(value).unwrap_or(isize::MAX))
    }

    /// Like [`size`](Self::size), for a signed value.
    pub(crate) fn offset(&self, value: isize) -> Value<'_> {
        self.reserve_index(value.unsigned_abs());
        if self.options.has_static_sizes {
            return self.integer(Type::Index, value as i64);
        }
        let arguments = &mut self.state.borrow_mut().arguments;
        arguments.push(value as i64);
        self.wrap_atom(Type::Index, AtomKind::Argument(arguments.len() - 1))
    }

    /// Like [`offset`](Self::offset), but 0 and 1 are literals: they describe a layout, not a size.
    pub(crate) fn stride(&self, value: isize) -> Value<'_> {
        if matches!(value, 0 | 1) { self.index(value as usize) } else { self.offset(value) }
    }

    /// Declares that an index can have this magnitude.
    pub(crate) fn reserve_index(&self, magnitude: usize) {
        let state = &mut *self.state.borrow_mut();
        state.max_index = state.max_index.max(magnitude);
    }

    /// Returns whether `index` is below `len`, given that it is below the next multiple of `step`.
    pub(crate) fn check_tail<'b>(&'b self, index: Value<'b>, len: usize, step: usize) -> Value<'b> {
        match self.options.has_static_sizes && len.is_multiple_of(step) {
            true => self.boolean(true),
            false => index.less(self.size(len)),
        }
    }

    /// Returns a parameter of a body that is a function.
    #[cfg(feature = "wgpu")]
    pub(crate) fn parameter(&self, dtype: DType, index: usize) -> Value<'_> {
        self.wrap_atom(dtype, AtomKind::Argument(index))
    }

    pub(crate) fn thread(&self) -> Value<'_> {
        self.wrap_atom(Type::Index, AtomKind::Thread)
    }

    pub(crate) fn block(&self) -> Value<'_> {
        self.wrap_atom(Type::Index, AtomKind::Block)
    }

    pub(crate) fn key_word(&self, index: usize) -> Value<'_> {
        self.wrap_atom(DType::U32, AtomKind::KeyWord(index))
    }

    /// Returns disjoint arrays in shared memory. They overlap those of every other call.
    pub(crate) fn shared_arrays<const N: usize>(
        &self,
        dtype: DType,
        lens: [usize; N],
    ) -> [Array; N] {
        let mut end = 0;
        let arrays = lens.map(|len| {
            let start = end;
            end += (len * dtype.size()).next_multiple_of(32);
            Array { memory: Memory::Shared(start), dtype }
        });
        let state = &mut *self.state.borrow_mut();
        state.shared_bytes = state.shared_bytes.max(end);
        arrays
    }

    fn create_register(&self, ty: Type) -> Value<'_> {
        let count = &mut self.state.borrow_mut().register_count;
        *count += 1;
        self.wrap_atom(ty, AtomKind::Register(*count - 1))
    }

    fn with_innermost_scope(&self, change: impl FnOnce(&mut Scope)) {
        change(self.state.borrow_mut().scopes.last_mut().expect("the outermost scope stays open"));
    }

    fn push_statement(&self, statement: Statement) {
        self.with_innermost_scope(|scope| scope.statements.push(statement));
    }

    pub(super) fn emit_impure(&self, ty: Type, expression: Expression) -> Value<'_> {
        let result = self.create_register(ty);
        self.push_statement(Statement::Let(result.atom, expression));
        result
    }

    /// Evaluates `expression`, unless this scope or an enclosing one already has.
    pub(super) fn emit(&self, ty: Type, expression: Expression) -> Value<'_> {
        let key = (ty, expression);
        let state = self.state.borrow();
        if let Some(&atom) = state.scopes.iter().find_map(|scope| scope.available.get(&key)) {
            return Value { builder: self, atom };
        }
        drop(state);
        let result = self.emit_impure(ty, key.1.clone());
        self.with_innermost_scope(|scope| _ = scope.available.insert(key, result.atom));
        result
    }

    pub(crate) fn variable<'b>(&'b self, initial: Value<'b>) -> Variable<'b> {
        let variable = self.create_register(initial.ty());
        self.push_statement(Statement::Declare(variable.atom, initial.atom));
        Variable(variable)
    }

    /// Loads `width` consecutive elements. See [`Expression::Load`].
    pub(crate) fn load_vector<'b>(
        &'b self,
        array: Array,
        index: Value<'b>,
        width: usize,
        predicate: Value<'b>,
    ) -> Vec<Value<'b>> {
        let ty = array.dtype.into();
        let load = Expression::Load { array, index: index.atom, width, predicate: predicate.atom };
        let loaded = match array.memory {
            Memory::Operand(operand) if operand < self.input_count => self.emit(ty, load),
            _ => self.emit_impure(ty, load),
        };
        match width {
            1 => vec![loaded],
            _ => (0..width)
                .map(|lane| self.emit(ty, Expression::Extract(loaded.atom, lane)))
                .collect(),
        }
    }

    pub(crate) fn load<'b>(&'b self, array: Array, index: Value<'b>) -> Value<'b> {
        self.load_vector(array, index, 1, self.boolean(true))[0]
    }

    /// Converts `values` to the dtype of `array`, and stores them. See [`Statement::Store`].
    pub(crate) fn store<'b>(&'b self, array: Array, index: Value<'b>, values: &[Value<'b>]) {
        let values = values.iter().map(|value| value.convert(array.dtype).atom).collect();
        self.push_statement(Statement::Store { array, index: index.atom, values });
    }

    /// Runs the straight-line `build` for each of `predicates`, and moves all stores after all loads,
    /// whose latencies then overlap. A store is skipped if its predicate is false.
    pub(crate) fn batch_stores(&self, predicates: &[Value<'_>], build: impl Fn(usize)) {
        let build_and_take_stores = |index| {
            let (mut start, mut stores) = (0, Vec::new());
            self.with_innermost_scope(|scope| start = scope.statements.len());
            build(index);
            let is_store = |statement: &mut _| matches!(statement, Statement::Store { .. });
            self.with_innermost_scope(|scope| {
                stores.extend(scope.statements.extract_if(start.., is_store));
            });
            stores
        };
        let batches: Vec<_> = (0..predicates.len()).map(build_and_take_stores).collect();
        for (&predicate, stores) in predicates.iter().zip(batches) {
            self.run_if(predicate, || stores.into_iter().for_each(|x| self.push_statement(x)));
        }
    }

    /// See [`Statement::CopyAsync`]. A copy that must convert its elements is synchronous.
    pub(crate) fn copy_to_shared<'b>(
        &'b self,
        source: (Array, Value<'b>),
        destination: (Array, Value<'b>),
        width: usize,
        predicate: Value<'b>,
    ) {
        if source.0.dtype != destination.0.dtype {
            let values = self.load_vector(source.0, source.1, width, predicate);
            return self.store(destination.0, destination.1, &values);
        }
        let [source, destination] = [source, destination].map(|(array, index)| (array, index.atom));
        let predicate = predicate.atom;
        self.push_statement(Statement::CopyAsync { source, destination, width, predicate });
    }

    /// See [`Statement::WaitForCopies`].
    pub(crate) fn wait_for_copies(&self, pending_group_count: usize) {
        self.push_statement(Statement::WaitForCopies(pending_group_count));
    }

    /// See [`Expression::MultiplyTf32Fragments`].
    pub(crate) fn multiply_tf32_fragments<'b>(
        &'b self,
        left: [Value<'b>; 4],
        right: [Value<'b>; 2],
        sums: [Value<'b>; 4],
    ) -> [Value<'b>; 4] {
        let (operands, ty) = ([&left[..], &right, &sums].concat(), DType::F32.into());
        let operands = Box::new(std::array::from_fn(|index| operands[index].atom));
        let result = self.emit_impure(ty, Expression::MultiplyTf32Fragments(operands));
        std::array::from_fn(|lane| self.emit(ty, Expression::Extract(result.atom, lane)))
    }

    /// See [`Statement::Call`].
    pub(crate) fn call_kernel<'b>(
        &'b self,
        (body, arguments): (&Arc<KernelBody>, &[i64]),
        block: Value<'b>,
        operands: &[(Array, Value<'b>)],
    ) {
        self.push_statement(Statement::Call {
            body: body.clone(),
            block: block.atom,
            operands: operands.iter().map(|&(array, index)| (array, index.atom)).collect(),
            arguments: arguments.iter().map(|&value| self.offset(value as isize).atom).collect(),
        });
    }

    pub(crate) fn barrier(&self) {
        self.push_statement(Statement::Barrier);
    }

    /// Fails the run with `value` unless `condition` holds.
    pub(crate) fn require(&self, condition: Value<'_>, value: Value<'_>) {
        self.run_if(!condition, || {
            self.push_statement(Statement::Fail(value.convert(DType::I64).atom));
        });
    }

    fn build_scope(&self, build: impl FnOnce()) -> Vec<Statement> {
        self.state.borrow_mut().scopes.push(Scope::default());
        build();
        self.state.borrow_mut().scopes.pop().expect("the scope was just opened").statements
    }

    pub(crate) fn run_if(&self, condition: Value<'_>, build: impl FnOnce()) {
        match condition.as_integer() {
            Some(0) => {}
            Some(_) => build(),
            None => {
                let body = self.build_scope(build);
                self.push_statement(Statement::If(condition.atom, body));
            }
        }
    }

    /// Runs `build` for every `step`th index of `range`. See [`Statement::For`].
    pub(crate) fn run_for<'b>(
        &'b self,
        range: Range<Value<'b>>,
        step: impl IntoValue<'b>,
        unroll: usize,
        build: impl FnOnce(Value<'b>),
    ) {
        let counter = self.create_register(Type::Index);
        let [start, end, step] = [range.start, range.end, counter.coerce(step)].map(|x| x.atom);
        let body = self.build_scope(|| build(counter));
        self.push_statement(Statement::For {
            counter: counter.atom,
            start,
            end,
            step,
            unroll,
            body,
        });
    }

    pub(crate) fn run_while<'b>(
        &'b self,
        condition: impl FnOnce() -> Value<'b>,
        build: impl FnOnce(),
    ) {
        let body = self.build_scope(|| {
            self.run_if(!condition(), || self.push_statement(Statement::Break));
            build();
        });
        self.push_statement(Statement::Loop(body));
    }
}
