//! Loss kernels: values and gradients for one chunk of logits.
//!
//! A kernel overwrites the student's logits with the gradient, so a chunk needs no second buffer.
//! Loops are written for the compiler to vectorise, and AVX2 is chosen at run time.

mod chunk;
mod divergence;
mod merged;
mod real;
mod softmax;
mod sorted_l1;

pub use chunk::{Chunk, Scores, Tokens};
pub use merged::{MergedLoss, Pairing};
pub use real::Real;
