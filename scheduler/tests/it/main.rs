//! The scheduler against a fake device.

mod behavior;
mod random;
mod simulation;
