//! The JIT executor, which compiles scalar code for the host CPU with Cranelift.

use std::sync::{Arc, Mutex};

use cranelift_codegen::settings::{self, Configurable};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, default_libcall_names};

use super::ScalarExecutor;
use super::code::{Failure, ScalarCode};
use super::emit::{EntryPoint, emit_function};
use super::operator::Operator;

const SETTINGS: [(&str, &str); 5] = [
    // The builder has already done constant folding, CSE and loop-invariant code motion.
    ("opt_level", "none"),
    ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
    ("enable_probestack", "true"),
    ("probestack_strategy", "inline"),
    ("unwind_info", "false"),
];

pub(super) struct JitExecutor {
    entry: EntryPoint,
    scratch_words: usize,
    _memory: CodeMemory,
    _called: Vec<Arc<Operator>>,
}

/// Owns the machine code. The lock is never contended: it only makes the module `Sync`.
struct CodeMemory(Mutex<Option<JITModule>>);

impl Drop for CodeMemory {
    fn drop(&mut self) {
        if let Some(module) = self.0.get_mut().ok().and_then(Option::take) {
            // SAFETY: the only pointer to the code is dropped with this.
            unsafe { module.free_memory() };
        }
    }
}

impl JitExecutor {
    /// Compiles `code`. Returns `None` if the host does not support JIT compilation.
    pub(super) fn new(code: &ScalarCode) -> Option<Self> {
        let mut flags = settings::builder();
        SETTINGS.iter().try_for_each(|(name, value)| flags.set(name, value)).ok()?;
        let isa = cranelift_native::builder().ok()?.finish(settings::Flags::new(flags)).ok()?;
        let builder = JITBuilder::with_isa(isa, default_libcall_names());
        let mut memory = CodeMemory(Mutex::new(Some(JITModule::new(builder))));
        let module = memory.0.get_mut().ok()?.as_mut()?;

        let mut context = module.make_context();
        let called = emit_function(code, &mut context.func, module.target_config());
        let id = module.declare_anonymous_function(&context.func.signature).ok()?;
        module.define_function(id, &mut context).ok()?;
        module.finalize_definitions().ok()?;
        // SAFETY: `emit_function` gives the function this signature.
        let entry = unsafe {
            std::mem::transmute::<*const u8, EntryPoint>(module.get_finalized_function(id))
        };
        Some(Self { entry, scratch_words: code.scratch_words, _memory: memory, _called: called })
    }
}

impl ScalarExecutor for JitExecutor {
    fn name(&self) -> &'static str {
        "compiled"
    }

    fn working_memory_word_count(&self) -> usize {
        self.scratch_words
    }

    unsafe fn run(&self, addresses: &[*mut u8], memory: *mut u64) -> Result<(), Failure> {
        let mut detail = 0;
        // SAFETY: the code accesses only `memory` and `addresses`, which the caller guarantees
        // valid.
        let fault = unsafe { (self.entry)(addresses.as_ptr(), memory, &raw mut detail) };
        usize::try_from(fault).map_or(Ok(()), |fault| Err(Failure { fault, detail }))
    }
}
