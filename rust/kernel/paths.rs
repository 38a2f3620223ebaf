//! The probabilities of a term's branches, each reached through the realised tokens before its row.

use std::collections::BTreeMap;

use super::chunk::Tokens;
use super::pool::LOG_ZERO;
use super::real::{Real, max};
use super::softmax::Softmax;
use crate::parallel;
use crate::walk::Position;

/// One side's tempered logits, with the softmax of the few rows that some path passes through.
pub struct Paths<T> {
    temperature: f64,
    /// The logarithm of each such row's total, and its probabilities if a gradient is wanted.
    rows: BTreeMap<usize, (f64, Vec<T>)>,
}

/// The rows that a position's masses are read from, up to the following one.
///
/// All share the first row's total, which therefore cancels.
fn span(position: &Position) -> std::ops::Range<usize> {
    let (Some(first), Some(last)) = (position.branches.first(), position.branches.last()) else {
        return 0..0;
    };
    first.row as usize..position.following.unwrap_or(last.row as usize + 1)
}

/// The `(row, id)` of each branch, and then of the token before the following row.
fn ends<'a>(position: &'a Position, ids: &[i64]) -> impl Iterator<Item = (usize, usize)> + 'a {
    let onward = position.following.filter(|_| !position.branches.is_empty());
    let branches = position.branches.iter().map(|branch| (branch.row as usize, branch.id as usize));
    branches.chain(onward.map(|row| (row - 1, ids[row - 1] as usize)))
}

impl<T: Real> Paths<T> {
    pub fn new<'a>(
        tokens: &Tokens<&[T]>,
        positions: impl Iterator<Item = &'a Position>,
        temperature: f64,
        needs_gradient: bool,
        threads: usize,
    ) -> Self {
        let mut rows = Vec::from_iter(positions.flat_map(|position| span(position).skip(1)));
        rows.sort_unstable();
        rows.dedup();
        let normalise = |softmax: &mut Softmax<T>, row| {
            let normalizer = softmax.fill(tokens.row(row), None, temperature);
            let masses = needs_gradient.then(|| softmax.masses(normalizer, 0.0).values().collect());
            (row, (normalizer.log_total(), masses.unwrap_or_default()))
        };
        let rows = parallel::map(threads, rows, Softmax::default, normalise).into_iter().collect();
        Self { temperature, rows }
    }

    /// The logarithm of each of `position`'s ends, with the largest at zero.
    pub fn forward(&self, tokens: &Tokens<&[T]>, position: &Position) -> Vec<f64> {
        let factor = T::of(self.temperature.recip()).wide();
        let tempered = |row, id: usize| tokens.row(row)[id].wide().max(LOG_ZERO) * factor;
        let rows = span(position);
        let mut reached = vec![0.0];
        for row in rows.clone().skip(1) {
            let before = tempered(row - 1, tokens.ids[row - 1] as usize);
            reached.push(reached[reached.len() - 1] + before - self.rows[&row].0);
        }
        let log = |(row, id): (usize, usize)| reached[row - rows.start] + tempered(row, id);
        let mut logs = Vec::from_iter(ends(position, tokens.ids).map(log));
        let peak = max(&logs);
        logs.iter_mut().for_each(|log| *log -= peak);
        logs
    }

    /// Adds to the rows of `gradient` what `slopes`, those in the logarithms of each position's ends, give.
    pub fn backward<'a>(
        &self,
        gradient: &mut Tokens<&mut [T]>,
        slopes: impl Iterator<Item = (&'a Position, &'a [f64])>,
    ) {
        let (width, ids) = (gradient.width, gradient.ids);
        let mut add = |row: usize, id: usize, slope: f64| {
            let entry = &mut gradient.logits[row * width + id];
            *entry = *entry + T::of(slope / self.temperature).flushed();
        };
        let mut of_totals = BTreeMap::new();
        for (position, slopes) in slopes {
            let rows = span(position);
            let mut by_row = vec![0.0; rows.len()];
            for ((row, id), &slope) in ends(position, ids).zip(slopes) {
                add(row, id, slope);
                by_row[row - rows.start] += slope;
            }
            let mut passing = 0.0;
            for row in rows.clone().skip(1).rev() {
                passing += by_row[row - rows.start];
                *of_totals.entry(row).or_insert(0.0) -= passing;
                add(row - 1, ids[row - 1] as usize, passing);
            }
        }
        for (row, slope) in of_totals {
            let factor = T::of(slope / self.temperature);
            for (entry, &mass) in gradient.logits[row * width..].iter_mut().zip(&self.rows[&row].1)
            {
                *entry = *entry + (mass * factor).flushed();
            }
        }
    }
}
