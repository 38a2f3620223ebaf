//! `prefix`: before each atom of the text, both sides' distributions over the next atom are compared.
//!
//! Both distributions are renormalised last, so the masses before that need only a common scale.

use std::sync::Arc;

use super::chunk::{Chunk, Terms};
use super::classes::{BULK, Classes};
use super::divergence::divergence;
use super::first_atoms::Layout;
use super::pool::{LOG_ZERO, Pool};
use super::real::{Real, max, resized, sum};
use super::softmax::{Normalizer, Softmax, through_softmax};
use crate::atoms::{Atoms, REST};
use crate::error::Result;
use crate::parallel;
use crate::walk::{Position, Term, walk};

pub struct PrefixLoss {
    atoms: Arc<Atoms>,
    layout: Layout,
    beta: f64,
    temperatures: [f64; 2],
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
        let mut logs = Vec::from_iter(ids.iter().map(|&id| row[id as usize].wide().max(LOG_ZERO)));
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

/// One side of a term, from its following row down to its classes.
#[derive(Default)]
struct Side<T> {
    first_atoms: Pool<T>,
    bulk: Softmax<T>,
    /// The row's bulk and singled-out atoms, to share out the mass that is handed on.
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
struct Compared<T> {
    value: f64,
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
            chunk.write_cross_entropy(*index, row, None, &mut scratch.sides[1].bulk);
        }
        let ((term, [candidates, _]), compared) = task.term.zip(compared)?;
        let mut outcome =
            Outcome { group: term.group, value: compared.value, latest_gradient: Vec::new() };
        if !chunk.needs_gradient {
            return Some(outcome);
        }

        let factor = chunk.group_weights[term.group] / self.temperatures[0];
        let Scratch { sides: [side, _], classes, of_classes, of_bulk } = scratch;
        let of_entries =
            side.entries.backward(&classes.of_entries[0], &mut of_classes[..classes.count]);
        let branches = candidates.ids.len() - candidates.handed_on;
        let (of_row, of_branches) = of_entries.split_at_mut(of_entries.len() - branches);
        let of_handed_on = sum(of_row);
        if let Some((_, row)) = task.row {
            if let Some(normalizer) = compared.student.row {
                let weights = side.row.masses(normalizer, 0.0).weights;
                through_softmax(of_row, of_handed_on, weights, normalizer, 1.0);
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

    /// Leaves the gradients in the student's classes and bulk in `scratch`.
    fn compare<T: Real>(
        &self,
        term: &Term,
        candidates: &[Candidates; 2],
        rows: [Option<&[T]>; 2],
        scratch: &mut Scratch<T>,
    ) -> Compared<T> {
        let Scratch { sides, classes, of_classes, of_bulk } = scratch;
        let branches = candidates.each_ref().map(|side| &side.atoms[side.handed_on..]);
        classes.assign(&self.layout, term, branches);
        let totals =
            [0, 1].map(|at| self.load(at, rows[at], &candidates[at], classes, &mut sides[at]));

        let masses = [0, 1].map(|at| sides[at].classes.masses(totals[at].classes, 0.0));
        let [ours, theirs] = masses.map(|side| side.split_at(BULK as usize + 1));
        let of_classes = resized(of_classes, classes.count);
        let mut value = divergence(self.beta, ours.1, theirs.1, &mut of_classes[1..]);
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
        Compared { value, student: totals[0], bulk_slope }
    }

    /// Pools one side's entries into classes: its following row, then the branches of its latest token.
    fn load<T: Real>(
        &self,
        index: usize,
        row: Option<&[T]>,
        candidates: &Candidates,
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
            if candidates.handed_on > 0 {
                let total = own.insert(side.row.fill(entries, None, 1.0)).log_total();
                let shift = T::of(candidates.log_handed_on - total);
                entries.iter_mut().for_each(|log| *log = *log + shift);
            }
        }
        entries.extend(candidates.logs[candidates.handed_on..].iter().map(|&log| T::of(log)));
        let pooled = side.classes.logits(classes.count);
        side.entries.forward(&classes.of_entries[index], &classes.dropped, pooled);
        Normalizers { bulk, row: own, classes: side.classes.normalize(1.0) }
    }

    fn position(&self, atom: u32) -> usize {
        self.layout.positions[atom as usize] as usize
    }
}
