//! The scheduler against a fake device.

mod behavior;
mod fairness;
mod random;
mod simulation;
