//! Running plans on a GPU.

mod executor;
mod inputs;
mod launch;
mod loaded;
mod loop_step;
mod loops;
mod outputs;
mod parameters;
mod ranks;
mod weight_cache;

pub(crate) use self::executor::Executor;
pub(super) use self::loaded::LoadedPlan;
