//! Loss kernels: values and gradients for one chunk of logits.
//!
//! A kernel overwrites the student's logits with the gradient, so a chunk needs no second buffer.
//! Loops are written for the compiler to vectorise, and AVX-512 or AVX2 is chosen at run time.

mod chunk;
mod classes;
mod device_plan;
mod divergence;
mod first_atoms;
mod merged;
mod paths;
mod pool;
mod prefix;
mod radix;
mod real;
mod softmax;
mod sorted_l1;
mod statistics;
mod tail;

pub use chunk::{Chunk, Terms, Tokens, check_groups};
pub use device_plan::{DevicePlan, PlannedChunk, Planner};
pub use merged::{MergedLoss, Pairing};
pub use prefix::{LOG_FLOOR, PrefixLoss};
pub use real::Real;
pub use statistics::row_statistics;
pub use tail::{Listed, TAIL_FLOOR, Tail};
