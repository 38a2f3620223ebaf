//! `prefix`: before each atom of the text, both sides' distributions over the next atom are compared.
//!
//! Both distributions are renormalised last, so the masses before that need only a common scale.

use std::sync::Arc;

use multiversion::multiversion;

use super::chunk::{Chunk, Terms};
use super::classes::Classes;
use super::divergence::divergence;
use super::pool::Pool;
use super::real::{Real, max, resized, sum};
use super::softmax::{Normalizer, Softmax, through_softmax};
use crate::atoms::{Atoms, REST};
use crate::error::Result;
use crate::parallel;
use crate::walk::{Position, Term, walk};

pub struct PrefixLoss {
    pub atoms: Arc<Atoms>,
    pub beta: f64,
    pub temperatures: [f64; 2],
}

/// What a term reads from a side's latest row: the tokens that begin with what is spelled so far.
#[derive(Default)]
struct Candidates {
    ids: Vec<u32>,
    atoms: Vec<u32>,
    /// Tempered, with the largest at zero.
    logs: Vec<f64>,
    /// How many of the first ids end here and hand their mass to the following row.
    handed_on: usize,
    log_handed_on: f64,
}

impl Candidates {
    fn gather<T: Real>(position: &Position, logits: &[T], width: usize, temperature: f64) -> Self {
        let Some(latest) = position.latest else { return Self::default() };
        let (ids, atoms): (Vec<u32>, Vec<u32>) = latest.branches().unzip();
        let ending = atoms.iter().take_while(|&&atom| atom == REST).count();
        let handed_on = if position.following.is_some() { ending } else { 0 };
        if handed_on == ids.len() {
            // The following row gets all the mass, whatever these logits are.
            return Self::default();
        }
        let row = &logits[latest.row * width..][..width];
        let mut logs = Vec::from_iter(ids.iter().map(|&id| row[id as usize].wide().max(-1e30)));
        let peak = max(&logs);
        logs.iter_mut().for_each(|log| *log = (*log - peak) / temperature);
        let peak = max(&logs[..handed_on]);
        let total: f64 = logs[..handed_on].iter().map(|log| (log - peak).exp()).sum();
        Self { ids, atoms, logs, handed_on, log_handed_on: peak + total.ln() }
    }
}

/// A student row, a term, or a term and the row that follows in it. That term alone writes the row.
struct Task<'a, T> {
    row: Option<(usize, &'a mut [T])>,
    term: Option<(&'a Term<'a>, [Candidates; 2])>,
}

struct Outcome {
    group: usize,
    value: f64,
    /// `(index in the student's logits, gradient)` for the latest row, which another task owns.
    latest_gradient: Vec<(usize, f64)>,
}

#[derive(Default)]
struct Side<T> {
    row: Softmax<T>,
    pool: Pool<T>,
    classes: Softmax<T>,
}

#[derive(Default)]
struct Scratch<T> {
    sides: [Side<T>; 2],
    classes: Classes,
    gradient: Vec<T>,
}

impl PrefixLoss {
    pub fn run<T: Real>(&self, mut chunk: Chunk<'_, T>, threads: usize) -> Result<Terms> {
        let widths = self.atoms.widths();
        chunk.check(widths)?;
        let ids = [chunk.student.ids, chunk.teacher.ids];
        let terms = walk(&self.atoms, ids, chunk.groups, chunk.continues);
        let logits = std::mem::take(&mut chunk.student.logits);

        // Gathered first, because the student's rows are about to become gradients.
        let gather = |term: &Term| {
            let sources = [&*logits, chunk.teacher.logits];
            [0, 1].map(|side| {
                Candidates::gather(
                    &term.sides[side],
                    sources[side],
                    widths[side],
                    self.temperatures[side],
                )
            })
        };
        let candidates = Vec::from_iter(terms.iter().map(gather));
        let rows = logits.chunks_mut(widths[0]).enumerate();
        let mut tasks = Vec::from_iter(rows.map(|row| Task { row: Some(row), term: None }));
        for (term, candidates) in terms.iter().zip(candidates) {
            match term.sides[0].following {
                Some(row) => tasks[row].term = Some((term, candidates)),
                None => tasks.push(Task { row: None, term: Some((term, candidates)) }),
            }
        }

        let work = |scratch: &mut Scratch<T>, task| self.score(&chunk, task, scratch);
        let mut values = vec![[0.0; 2]; chunk.groups.len()];
        for outcome in parallel::map(threads, tasks, Scratch::default, work).into_iter().flatten() {
            values[outcome.group][0] += outcome.value;
            for (index, gradient) in outcome.latest_gradient {
                logits[index] = logits[index] + T::of(gradient).flushed();
            }
        }
        Ok(values)
    }

    fn score<T: Real>(
        &self,
        chunk: &Chunk<T>,
        mut task: Task<T>,
        scratch: &mut Scratch<T>,
    ) -> Option<Outcome> {
        let compared = task.term.as_ref().map(|(term, candidates)| {
            let teacher_row = term.sides[1].following.map(|row| chunk.teacher.row(row));
            let rows = [task.row.as_ref().map(|(_, row)| &**row), teacher_row];
            self.compare(term, candidates, rows, scratch)
        });
        if let Some((index, row)) = task.row.as_mut().filter(|_| chunk.needs_gradient) {
            chunk.write_cross_entropy(*index, row, None, &mut scratch.sides[1].row);
        }
        let ((term, [candidates, _]), (value, normalizer)) = task.term.zip(compared)?;
        let mut outcome = Outcome { group: term.group, value, latest_gradient: Vec::new() };
        if !chunk.needs_gradient {
            return Some(outcome);
        }

        let factor = chunk.group_weights[term.group] / self.temperatures[0];
        let Side { row: softmax, pool, .. } = &mut scratch.sides[0];
        let gradient = pool.backward(&mut scratch.gradient[..scratch.classes.count]);
        let (of_row, of_branches) =
            gradient.split_at_mut(task.row.as_ref().map_or(0, |(_, row)| row.len()));
        let mut of_handed_on = 0.0;
        if let Some(normalizer) = normalizer {
            of_handed_on = sum(of_row);
            let weights = softmax.masses(normalizer, 0.0).weights;
            through_softmax(of_row, of_handed_on, weights, normalizer, 1.0);
        }
        if let Some((_, row)) = task.row {
            add_scaled(row, of_row, T::of(factor));
        }
        if let Some(latest) = term.sides[0].latest {
            let shares = candidates.logs[..candidates.handed_on]
                .iter()
                .map(|log| (log - candidates.log_handed_on).exp());
            let slopes = shares
                .map(|share| share * of_handed_on)
                .chain(of_branches.iter().map(|slope| slope.wide()));
            let indices =
                candidates.ids.iter().map(|&id| latest.row * chunk.student.width + id as usize);
            outcome.latest_gradient = indices.zip(slopes.map(|slope| slope * factor)).collect();
        }
        Some(outcome)
    }

    /// Returns the term and, if the student's following row had to be normalised, its normalizer.
    /// Leaves the gradient in the student's pooled logarithms in `scratch`.
    fn compare<T: Real>(
        &self,
        term: &Term,
        candidates: &[Candidates; 2],
        rows: [Option<&[T]>; 2],
        scratch: &mut Scratch<T>,
    ) -> (f64, Option<Normalizer<T>>) {
        let branches = candidates.each_ref().map(|side| &side.atoms[side.handed_on..]);
        let out = scratch.sides.each_mut().map(|side| &mut side.pool.classes);
        scratch.classes.assign(&self.atoms, term, branches, out);
        let Classes { count, ref dropped, .. } = scratch.classes;

        let [(ours, row_normalizer), (theirs, _)] = [0, 1].map(|index| {
            let side = &mut scratch.sides[index];
            let row_normalizer =
                side.load(rows[index], &candidates[index], self.temperatures[index]);
            (side.classes.fill(side.pool.forward(count, dropped), None, 1.0), row_normalizer)
        });
        let student = scratch.sides[0].classes.masses(ours, 0.0);
        let teacher = scratch.sides[1].classes.masses(theirs, 0.0);
        let gradient = resized(&mut scratch.gradient, count);
        let value = divergence(self.beta, student, teacher, gradient);
        let total = sum(gradient);
        through_softmax(gradient, total, student.weights, ours, 1.0);
        (value, row_normalizer)
    }
}

impl<T: Real> Side<T> {
    /// Fills the pool's logarithms: the following row, then the branches of the latest token.
    fn load(
        &mut self,
        row: Option<&[T]>,
        candidates: &Candidates,
        temperature: f64,
    ) -> Option<Normalizer<T>> {
        let logs = &mut self.pool.logs;
        let width = row.map_or(0, <[T]>::len);
        logs.resize(width, T::zero());
        let mut normalizer = None;
        if let Some(row) = row {
            temper(row, T::of(temperature.recip()), logs);
            // Only a row that shares its side's mass with other tokens needs its own total.
            if candidates.handed_on > 0 {
                let own = *normalizer.insert(self.row.fill(logs, None, 1.0));
                let shift = self.row.masses(own, candidates.log_handed_on).shift;
                logs.iter_mut().for_each(|log| *log = *log + shift);
            }
        }
        logs.extend(candidates.logs[candidates.handed_on..].iter().map(|&log| T::of(log)));
        normalizer
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn temper<T: Real>(logits: &[T], inverse_temperature: T, logs: &mut [T]) {
    let peak = max(logits);
    for (log, &logit) in logs.iter_mut().zip(logits) {
        *log = (logit - peak) * inverse_temperature;
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_scaled<T: Real>(row: &mut [T], values: &[T], factor: T) {
    for (entry, &value) in row.iter_mut().zip(values) {
        *entry = *entry + (value * factor).flushed();
    }
}
