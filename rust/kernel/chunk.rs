//! What a kernel is given and what it returns.

use crate::align::Group;
use crate::error::{Result, ensure};

/// One model's side of a chunk: row `i` of `logits` predicts `ids[i]`.
pub struct Tokens<'a, Logits> {
    pub logits: Logits,
    pub width: usize,
    pub ids: &'a [i64],
}

pub struct Chunk<'a, T> {
    /// On return, holds the gradient of the weighted sum of terms and surprisals.
    pub student: Tokens<'a, &'a mut [T]>,
    pub teacher: Tokens<'a, &'a [T]>,
    pub groups: &'a [Group],
    pub group_weights: &'a [f64],
    /// The weight of each student token's cross-entropy.
    pub token_weights: &'a [f64],
    pub needs_gradient: bool,
}

/// Unweighted results for a chunk.
#[derive(Debug, Default)]
pub struct Scores {
    /// The objective at each group.
    pub terms: Vec<f64>,
    /// −ln P(token) at temperature 1 for each student token.
    pub student_surprisals: Vec<f64>,
}

impl<Logits> Tokens<'_, Logits> {
    fn check(&self, logits: usize, width: usize, side: &str) -> Result<()> {
        ensure!(
            self.width == width && width > 0 && logits == self.ids.len() * width,
            "expected {} rows of {width} {side} logits, got {logits} values in rows of {}",
            self.ids.len(),
            self.width
        );
        for &id in self.ids {
            ensure!(
                (0..width as i64).contains(&id),
                "{side} token id {id} is out of range for a head of width {width}"
            );
        }
        Ok(())
    }
}

impl<T> Chunk<'_, T> {
    /// Checks everything that the kernels index by.
    pub(super) fn check(&self, widths: [usize; 2]) -> Result<()> {
        self.student.check(self.student.logits.len(), widths[0], "student")?;
        self.teacher.check(self.teacher.logits.len(), widths[1], "teacher")?;
        let rows = [self.student.ids.len(), self.teacher.ids.len()];
        ensure!(
            self.group_weights.len() == self.groups.len() && self.token_weights.len() == rows[0],
            "got {} weights for {} groups and {} weights for {} tokens",
            self.group_weights.len(),
            self.groups.len(),
            self.token_weights.len(),
            rows[0]
        );
        let mut ends = [0, 0];
        for group in self.groups {
            for (side, span) in group.chunks(2).enumerate() {
                ensure!(
                    ends[side] <= span[0] && span[0] < span[1] && span[1] <= rows[side],
                    "group {group:?} is empty, out of order or outside the {rows:?} rows"
                );
                ends[side] = span[1];
            }
        }
        Ok(())
    }
}
