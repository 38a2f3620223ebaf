//! The core of gold: what tokens spell, which of them spell the same text, and the CPU losses.
//!
//! Only the `python` module knows about Python.

pub mod align;
pub mod atoms;
pub mod diff;
pub mod error;
pub mod kernel;
pub mod matches;
pub mod merges;
pub mod parallel;
pub mod scores;
pub mod tokenizer_json;
pub mod vocabulary;
pub mod walk;

#[cfg(feature = "python")]
mod python;
