//! Special functions that are composed of other ops, and have a custom derivative rule.

mod beta;
mod normal_quantile;
