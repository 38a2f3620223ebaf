//! What a kernel is given and what it returns.

use super::real::Real;
use super::softmax::{Normalizer, Softmax, write_surprisal_gradient};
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
    /// Whether each group directly follows the one before, in the same completion.
    pub continues: &'a [bool],
    pub group_weights: &'a [f64],
    /// The weight of each student token's cross-entropy.
    pub token_weights: &'a [f64],
    pub needs_gradient: bool,
}

/// For each group, the unweighted divergence and sorted distance.
pub type Terms = Vec<[f64; 2]>;

impl<'a, T> Tokens<'_, &'a [T]> {
    pub(super) fn row(&self, index: usize) -> &'a [T] {
        &self.logits[index * self.width..][..self.width]
    }
}

impl<Logits> Tokens<'_, Logits> {
    pub(super) fn check(&self, logits: usize, width: usize, side: &str) -> Result<()> {
        ensure!(
            self.width == width && width > 0 && logits == self.ids.len() * width,
            "expected {} rows of {width} {side} logits, got {logits} values in rows of {}",
            self.ids.len(),
            self.width
        );
        check_ids(self.ids, width)
    }
}

impl<T: Real> Chunk<'_, T> {
    /// Checks everything that the kernels index by.
    pub(super) fn check(&self, widths: [usize; 2]) -> Result<()> {
        self.student.check(self.student.logits.len(), widths[0], "student")?;
        self.teacher.check(self.teacher.logits.len(), widths[1], "teacher")?;
        ensure!(
            self.group_weights.len() == self.groups.len()
                && self.token_weights.len() == self.student.ids.len(),
            "got {} weights for {} groups and {} weights for {} tokens",
            self.group_weights.len(),
            self.groups.len(),
            self.token_weights.len(),
            self.student.ids.len()
        );
        check_groups([self.student.ids, self.teacher.ids], widths, self.groups, self.continues)
    }

    /// Overwrites student row `index` with the gradient of its cross-entropy, plus that of a
    /// `tempered` surprisal with its own coefficient.
    pub(super) fn write_cross_entropy(
        &self,
        index: usize,
        row: &mut [T],
        tempered: Option<(Normalizer<T>, f64)>,
        scratch: &mut Softmax<T>,
    ) {
        let weight = self.token_weights[index];
        let plain = (weight != 0.0).then(|| (scratch.fill(row, None, 1.0), weight));
        write_surprisal_gradient(row, self.student.ids[index] as usize, [plain, tempered]);
    }
}

fn check_ids(ids: &[i64], width: usize) -> Result<()> {
    for &id in ids {
        ensure!(
            (0..width as i64).contains(&id),
            "token id {id} is outside a head of width {width}"
        );
    }
    Ok(())
}

pub fn check_groups(
    ids: [&[i64]; 2],
    widths: [usize; 2],
    groups: &[Group],
    continues: &[bool],
) -> Result<()> {
    ensure!(
        continues.len() == groups.len(),
        "got {} flags for {} groups",
        continues.len(),
        groups.len()
    );
    for side in 0..2 {
        check_ids(ids[side], widths[side])?;
        let mut previous_end = 0;
        for group in groups {
            let (start, end) = (group[2 * side], group[2 * side + 1]);
            ensure!(
                previous_end <= start && start < end && end <= ids[side].len(),
                "group {group:?} is empty, out of order or outside the chunk"
            );
            previous_end = end;
        }
    }
    Ok(())
}
