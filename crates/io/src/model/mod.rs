//! Parameters and programs in archives: the code that depends on `tensor-graph`.

mod field;
mod legacy_attention;
mod mismatch;
mod ops;
mod params;
mod program;
mod record;

pub use self::mismatch::Mismatch;
pub use self::program::StoredProgram;
