//! Learning rate schedules, as functions of the zero-based step. Any closure also works.
//!
//! [`Scheduled`](super::Scheduled) applies one to an optimizer.

use std::f64::consts::PI;

/// Starts at `learning_rate`, and multiplies it by `factor` every `every` steps (never, for 0).
#[doc(alias = "StepLR")]
pub fn step(learning_rate: f64, every: u64, factor: f64) -> impl Fn(u64) -> f64 + Copy {
    move |step| learning_rate * factor.powf(step.checked_div(every).unwrap_or(0) as f64)
}

/// Moves linearly from `start` to `end` in `steps` steps, and then stays at `end`.
#[doc(alias = "LinearLR")]
pub fn linear(start: f64, end: f64, steps: u64) -> impl Fn(u64) -> f64 + Copy {
    move |step| end + (start - end) * (1.0 - compute_progress(step, steps))
}

/// Decays from `start` to `end` along half a cosine in `steps` steps, and then stays at `end`.
#[doc(alias = "CosineAnnealingLR")]
pub fn cosine(start: f64, end: f64, steps: u64) -> impl Fn(u64) -> f64 + Copy {
    move |step| end + (start - end) * (1.0 + (PI * compute_progress(step, steps)).cos()) / 2.0
}

/// Increases linearly in `steps` steps to `then(0)`, and then follows `then` from its step 0.
#[doc(alias = "warmup")]
pub fn warm_up(steps: u64, then: impl Fn(u64) -> f64) -> impl Fn(u64) -> f64 {
    move |step| match step.checked_sub(steps) {
        Some(later) => then(later),
        None => then(0) * (step + 1) as f64 / steps as f64,
    }
}

/// [Warms up](warm_up) to `decay(0)`, stays there for `stable_steps` steps, and then follows
/// `decay`, such as [`linear`] or [`cosine`], from its step 0.
#[doc(alias = "wsd", alias = "trapezoidal")]
pub fn warmup_stable_decay(
    warmup_steps: u64,
    stable_steps: u64,
    decay: impl Fn(u64) -> f64,
) -> impl Fn(u64) -> f64 {
    warm_up(warmup_steps, move |step| decay(step.saturating_sub(stable_steps)))
}

fn compute_progress(step: u64, steps: u64) -> f64 {
    if step < steps { step as f64 / steps as f64 } else { 1.0 }
}
