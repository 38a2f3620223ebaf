//! `prefix`: before each atom of the text, both sides' distributions over the next atom are compared.
//!
//! Both distributions are renormalised last, so the masses before that need only a common scale.

use std::sync::Arc;

use super::chunk::{Chunk, Terms, Tokens};
use super::classes::{BULK, Classes, REALISED};
use super::divergence::divergence;
use super::first_atoms::Layout;
use super::paths::Paths;
use super::pool::Pool;
use super::real::{Real, resized, sum};
use super::softmax::{Normalizer, Softmax, through_softmax};
use crate::atoms::Atoms;
use crate::error::Result;
use crate::parallel;
use crate::walk::{Term, walk};

/// The logarithm of the teacher's chance of a class for which it has no token.
pub const LOG_FLOOR: f64 = -20.0;

pub struct PrefixLoss {
    atoms: Arc<Atoms>,
    layout: Layout,
    beta: f64,
    temperatures: [f64; 2],
}

/// A student row, a term, or a term and the row that follows in it. That term alone writes the row.
struct Task<'a, T> {
    row: Option<(usize, &'a mut [T])>,
    /// The term's index, and each side's logarithms from [`Paths::forward`].
    term: Option<(usize, [Vec<f64>; 2])>,
}

struct Outcome {
    index: usize,
    value: f64,
    /// The teacher's probability of the realised class.
    realised: f64,
    /// The gradient in the student's logarithms from [`Paths::forward`], whose rows other tasks own.
    slopes: Vec<f64>,
}

/// One side of a term, from its following row down to its classes.
#[derive(Default)]
struct Side<T> {
    first_atoms: Pool<T>,
    bulk: Softmax<T>,
    /// The row's bulk and singled-out atoms, to share out the mass that reaches it.
    row: Softmax<T>,
    entries: Pool<T>,
    classes: Softmax<T>,
}

/// The normalizers of a [`Side`], for the parts that the term has.
#[derive(Clone, Copy)]
struct Normalizers<T> {
    bulk: Option<Normalizer<T>>,
    row: Option<Normalizer<T>>,
    classes: Normalizer<T>,
}

#[derive(Default)]
struct Scratch<T> {
    sides: [Side<T>; 2],
    classes: Classes,
    /// Gradients in the student's logarithms.
    of_classes: Vec<T>,
    of_bulk: Vec<T>,
}

/// A term's value, and what its gradient needs.
#[derive(Clone, Copy)]
struct Compared<T> {
    value: f64,
    realised: f64,
    student: Normalizers<T>,
    /// The sum of `of_bulk`.
    bulk_slope: f64,
}

impl PrefixLoss {
    pub fn new(atoms: Arc<Atoms>, beta: f64, temperatures: [f64; 2]) -> Self {
        Self { layout: Layout::new(&atoms), atoms, beta, temperatures }
    }

    pub fn run<T: Real>(&self, mut chunk: Chunk<'_, T>, threads: usize) -> Result<Terms> {
        let widths = self.atoms.widths();
        chunk.check(widths)?;
        let ids = [chunk.student.ids, chunk.teacher.ids];
        let terms = walk(&self.atoms, ids, chunk.groups, chunk.continues);
        let logits = std::mem::take(&mut chunk.student.logits);

        // Gathered first, because the student's rows are about to become gradients.
        let student = Tokens { logits: &*logits, width: widths[0], ids: ids[0] };
        let tokens = [&student, &chunk.teacher];
        let paths = [0, 1].map(|side| {
            let positions = terms.iter().map(|term| &term.sides[side]);
            let needs_gradient = chunk.needs_gradient && side == 0;
            Paths::new(tokens[side], positions, self.temperatures[side], needs_gradient, threads)
        });
        let gather =
            |term: &Term| [0, 1].map(|side| paths[side].forward(tokens[side], &term.sides[side]));
        let gathered = Vec::from_iter(terms.iter().map(gather));
        let rows = logits.chunks_mut(widths[0]).enumerate();
        let mut tasks = Vec::from_iter(rows.map(|row| Task { row: Some(row), term: None }));
        for (index, (term, logs)) in terms.iter().zip(gathered).enumerate() {
            match term.sides[0].following {
                Some(row) => tasks[row].term = Some((index, logs)),
                None => tasks.push(Task { row: None, term: Some((index, logs)) }),
            }
        }

        let work = |scratch: &mut Scratch<T>, task| self.score(&chunk, &terms, task, scratch);
        let outcomes = parallel::map(threads, tasks, Scratch::default, work);
        let mut outcomes = Vec::from_iter(outcomes.into_iter().flatten());
        outcomes.sort_unstable_by_key(|outcome| outcome.index);

        // The chain rule: inside a token, a term counts by the teacher's chance of getting there.
        // Such a term has no student row of its own, so none of its gradient is written yet.
        let (mut values, mut reach) = (vec![[0.0; 2]; chunk.groups.len()], 1.0);
        for (term, outcome) in terms.iter().zip(&mut outcomes) {
            reach = if term.depth == 0 { 1.0 } else { reach };
            values[term.group][0] += reach * outcome.value;
            outcome.slopes.iter_mut().for_each(|slope| *slope *= reach);
            reach *= outcome.realised;
        }
        if chunk.needs_gradient {
            let positions = terms.iter().map(|term| &term.sides[0]);
            let slopes = positions.zip(outcomes.iter().map(|outcome| &outcome.slopes[..]));
            paths[0].backward(&mut Tokens { logits, width: widths[0], ids: ids[0] }, slopes);
        }
        Ok(values)
    }

    fn score<T: Real>(
        &self,
        chunk: &Chunk<T>,
        terms: &[Term],
        mut task: Task<T>,
        scratch: &mut Scratch<T>,
    ) -> Option<Outcome> {
        let compared = task.term.as_ref().map(|(index, logs)| {
            let term = &terms[*index];
            let teacher_row = term.sides[1].following.map(|row| chunk.teacher.row(row));
            let rows = [task.row.as_ref().map(|(_, row)| &**row), teacher_row];
            self.compare(term, logs, rows, scratch)
        });
        if let Some((index, row)) = task.row.as_mut().filter(|_| chunk.needs_gradient) {
            chunk.write_cross_entropy(*index, row, None, &mut scratch.sides[1].bulk);
        }
        let ((index, [logs, _]), compared) = task.term.zip(compared)?;
        let (term, Compared { value, realised, .. }) = (&terms[index], compared);
        let mut outcome = Outcome { index, value, realised, slopes: Vec::new() };
        if !chunk.needs_gradient {
            return Some(outcome);
        }

        let weight = chunk.group_weights[term.group];
        let factor = weight / self.temperatures[0];
        let Scratch { sides: [side, _], classes, of_classes, of_bulk } = scratch;
        let of_entries =
            side.entries.backward(&classes.of_entries[0], &mut of_classes[..classes.count]);
        let branches = term.sides[0].branches.len();
        let (of_row, of_branches) = of_entries.split_at_mut(of_entries.len() - branches);
        let of_onward = sum(of_row);
        if let Some((_, row)) = task.row {
            if let Some(normalizer) = compared.student.row {
                let weights = side.row.masses(normalizer, 0.0).weights;
                through_softmax(of_row, of_onward, weights, normalizer, 1.0);
            }
            let gradient = &mut of_bulk[..self.atoms.classes];
            if let Some(normalizer) = compared.student.bulk {
                let total = compared.bulk_slope - of_row[0].wide();
                let weights = side.bulk.masses(normalizer, 0.0).weights;
                through_softmax(gradient, total, weights, normalizer, factor);
            }
            for (&atom, &slope) in classes.atoms.iter().zip(&of_row[1..]) {
                gradient[self.position(atom)] = (slope * T::of(factor)).flushed();
            }
            self.layout.sides[0].backward(gradient, &mut side.first_atoms, row);
        }
        let slopes = of_branches.iter().map(|slope| slope.wide()).chain([of_onward]);
        outcome.slopes = slopes.take(logs.len()).map(|slope| slope * weight).collect();
        Some(outcome)
    }

    /// Leaves the gradients in the student's classes and bulk in `scratch`.
    fn compare<T: Real>(
        &self,
        term: &Term,
        logs: &[Vec<f64>; 2],
        rows: [Option<&[T]>; 2],
        scratch: &mut Scratch<T>,
    ) -> Compared<T> {
        let Scratch { sides, classes, of_classes, of_bulk } = scratch;
        classes.assign(&self.layout, term, &term.sides.each_ref().map(|side| side.atom));
        let totals = [0, 1].map(|at| self.load(at, rows[at], &logs[at], classes, &mut sides[at]));

        let masses = [0, 1].map(|at| sides[at].classes.masses(totals[at].classes, 0.0));
        let [student_masses, teacher_masses] = masses.map(|side| side.split_at(BULK as usize + 1));
        let of_classes = resized(of_classes, classes.count);
        let mut value =
            divergence(self.beta, student_masses.1, teacher_masses.1, &mut of_classes[1..]);
        let of_bulk = resized(of_bulk, self.atoms.classes);
        let mut bulk_slope = 0.0;
        if let [Some(our_total), Some(their_total)] = totals.map(|side| side.bulk) {
            let share = |at: usize| (masses[at].logs[BULK as usize] + masses[at].shift).wide();
            let student = sides[0].bulk.masses(our_total, share(0));
            let teacher = sides[1].bulk.masses(their_total, share(1));
            value += divergence(self.beta, student, teacher, of_bulk);
            bulk_slope = sum(of_bulk);
        } else if rows[0].is_some() {
            of_bulk.fill(T::zero());
        }
        of_classes[BULK as usize] = T::of(bulk_slope);
        let total = sum(of_classes);
        through_softmax(of_classes, total, masses[0].weights, totals[0].classes, 1.0);
        let realised = (masses[1].weights[REALISED as usize] * masses[1].scale).wide();
        Compared { value, realised, student: totals[0], bulk_slope }
    }

    /// Pools one side's entries into classes: its following row, then its branches.
    fn load<T: Real>(
        &self,
        index: usize,
        row: Option<&[T]>,
        mut branches: &[f64],
        classes: &Classes,
        side: &mut Side<T>,
    ) -> Normalizers<T> {
        let (mut bulk, mut own) = (None, None);
        let entries = &mut side.entries.logs;
        entries.clear();
        if let Some(row) = row {
            let logs = side.bulk.logits(self.atoms.classes);
            let sources = &self.layout.sides[index];
            sources.forward(row, self.temperatures[index], &mut side.first_atoms, logs);
            let mut take =
                |&atom| std::mem::replace(&mut logs[self.position(atom)], T::neg_infinity());
            entries.push(T::neg_infinity());
            entries.extend(classes.atoms.iter().map(&mut take));
            if classes.atoms.len() < self.atoms.classes {
                entries[0] = T::of(bulk.insert(side.bulk.normalize(1.0)).log_total());
            }
            // Only a row that shares its side's mass with other tokens needs its own total.
            if let Some((onward, others)) = branches.split_last() {
                branches = others;
                let total = own.insert(side.row.fill(entries, None, 1.0)).log_total();
                let shift = T::of(onward - total);
                entries.iter_mut().for_each(|log| *log = *log + shift);
            }
        }
        entries.extend(branches.iter().map(|&log| T::of(log)));
        let pooled = side.classes.logits(classes.count);
        side.entries.forward(&classes.of_entries[index], &classes.empty[index], pooled);
        if index == 1 && !classes.student_only.is_empty() {
            let floor = T::of(side.row.fill(pooled, None, 1.0).log_total() + LOG_FLOOR);
            classes.student_only.iter().for_each(|&class| pooled[class] = floor);
        }
        Normalizers { bulk, row: own, classes: side.classes.normalize(1.0) }
    }

    fn position(&self, atom: u32) -> usize {
        self.layout.positions[atom as usize] as usize
    }
}
