//! `jsd`, `uld` and `hybrid`: each side's group becomes one vector, and the two are compared.

use std::ops::Range;

use super::chunk::{Chunk, Terms};
use super::divergence::divergence;
use super::real::{Real, resized, sum};
use super::softmax::{Normalizer, Softmax, through_softmax};
use super::sorted_l1::SortedL1;
use crate::error::{Result, ensure};
use crate::parallel;

/// Which entries meet by identity, under the divergence. The others meet by rank.
pub struct Pairing {
    widths: [usize; 2],
    /// How many ids of each head enter the softmax.
    used: [usize; 2],
    /// Each side's ids with the matched ones first, unless they already are.
    orders: [Option<Vec<u32>>; 2],
    matched: usize,
    /// The weights of the matched and the unmatched part.
    weights: [f64; 2],
}

impl Pairing {
    /// Only ids that both heads have count. Each meets itself, but the two `stops` change places.
    pub fn by_id(widths: [usize; 2], stops: Option<[usize; 2]>) -> Result<Self> {
        let matched = widths[0].min(widths[1]);
        let mut order = None;
        if let Some([student, teacher]) = stops {
            ensure!(student.max(teacher) < matched, "stop ids {stops:?} are out of range");
            order.insert(Vec::from_iter(0..matched as u32)).swap(student, teacher);
        }
        Ok(Self { widths, used: [matched; 2], orders: [None, order], matched, weights: [1.0, 0.0] })
    }

    /// The `[student id, teacher id]` pairs in `matches` meet each other, and the rest by rank.
    pub fn by_matches(
        widths: [usize; 2],
        matches: &[[usize; 2]],
        weights: [f64; 2],
    ) -> Result<Self> {
        let order = |side: usize| {
            let mut unmatched = vec![true; widths[side]];
            for id in matches.iter().map(|pair| pair[side]) {
                ensure!(
                    unmatched.get(id) == Some(&true),
                    "matched id {id} repeats or is out of range"
                );
                unmatched[id] = false;
            }
            let rest = (0..widths[side]).filter(|&id| unmatched[id]);
            let ids = matches.iter().map(|pair| pair[side]).chain(rest);
            Ok((!matches.is_empty()).then(|| ids.map(|id| id as u32).collect()))
        };
        let orders = [order(0)?, order(1)?];
        Ok(Self { widths, used: widths, orders, matched: matches.len(), weights })
    }
}

pub struct MergedLoss {
    pub pairing: Pairing,
    pub beta: f64,
    pub temperatures: [f64; 2],
    /// Whether a group's last row gives the full distribution, instead of its first.
    pub bayesian: bool,
}

/// The rows of one group, or one student row that is in no group.
struct Task<'a, T> {
    logits: &'a mut [T],
    rows: Range<usize>,
    group: Option<usize>,
}

#[derive(Default)]
struct Scratch<T: Real> {
    student: Softmax<T>,
    teacher: Softmax<T>,
    gradient: Vec<T>,
    sorted_l1: SortedL1<T>,
}

/// One side of a group after the merge.
struct Merged<T> {
    /// The row that gives the full distribution.
    base: usize,
    normalizers: Vec<Normalizer<T>>,
    /// The log-probability of the other rows' tokens.
    log_factor: f64,
}

impl MergedLoss {
    pub fn run<T: Real>(&self, mut chunk: Chunk<'_, T>, threads: usize) -> Result<Terms> {
        chunk.check(self.pairing.widths)?;
        let mut unclaimed = std::mem::take(&mut chunk.student.logits);
        let mut groups = chunk.groups.iter().enumerate().peekable();
        let (mut tasks, mut row) = (Vec::new(), 0);
        while row < chunk.student.ids.len() {
            let group = groups.next_if(|(_, group)| group[0] == row);
            let rows = row..group.map_or(row + 1, |(_, group)| group[1]);
            let logits;
            (logits, unclaimed) = unclaimed.split_at_mut(rows.len() * chunk.student.width);
            row = rows.end;
            tasks.push(Task { logits, rows, group: group.map(|(index, _)| index) });
        }
        let work = |scratch: &mut Scratch<T>, task| self.score(&chunk, task, scratch);
        Ok(parallel::map(threads, tasks, Scratch::default, work).into_iter().flatten().collect())
    }

    fn score<T: Real>(
        &self,
        chunk: &Chunk<T>,
        task: Task<T>,
        scratch: &mut Scratch<T>,
    ) -> Option<[f64; 2]> {
        let Some(group) = task.group else {
            if chunk.needs_gradient {
                chunk.write_cross_entropy(task.rows.start, task.logits, None, &mut scratch.student);
            }
            return None;
        };
        let [_, _, start, end] = chunk.groups[group];
        let teacher_logits =
            &chunk.teacher.logits[start * chunk.teacher.width..end * chunk.teacher.width];
        let student =
            self.merge(0, task.logits, &chunk.student.ids[task.rows.clone()], &mut scratch.student);
        let teacher =
            self.merge(1, teacher_logits, &chunk.teacher.ids[start..end], &mut scratch.teacher);
        let terms = self.compare(&student, &teacher, scratch);
        if !chunk.needs_gradient {
            return Some(terms);
        }

        let (weight, normalizer) = (chunk.group_weights[group], student.normalizers[student.base]);
        let gradient = &mut scratch.gradient[..self.pairing.used[0]];
        let total = sum(gradient);
        through_softmax(
            gradient,
            total,
            scratch.student.masses(normalizer, 0.0).weights,
            normalizer,
            weight,
        );
        for (index, row) in task.logits.chunks_mut(chunk.student.width).enumerate() {
            // Each other row's token scales the whole vector, so its slope is the gradient's sum.
            let scalar =
                (index != student.base).then(|| (student.normalizers[index], -total * weight));
            chunk.write_cross_entropy(task.rows.start + index, row, scalar, &mut scratch.student);
            if index == student.base {
                add_unpermuted(row, gradient, self.pairing.orders[0].as_deref());
            }
        }
        Some(terms)
    }

    /// Normalises each row of one side, and leaves the base row in `softmax`.
    fn merge<T: Real>(
        &self,
        side: usize,
        logits: &[T],
        ids: &[i64],
        softmax: &mut Softmax<T>,
    ) -> Merged<T> {
        let (width, used) = (self.pairing.widths[side], self.pairing.used[side]);
        let temperature = self.temperatures[side];
        let base = if self.bayesian { ids.len() - 1 } else { 0 };
        let (mut normalizers, mut log_factor) = (Vec::with_capacity(ids.len()), 0.0);
        for (index, row) in logits.chunks(width).enumerate().filter(|&(index, _)| index != base) {
            let normalizer = softmax.fill(&row[..used], None, temperature);
            log_factor += normalizer.log_probability(row[ids[index] as usize]);
            normalizers.push(normalizer);
        }
        let order = self.pairing.orders[side].as_deref();
        normalizers.insert(base, softmax.fill(&logits[base * width..][..used], order, temperature));
        Merged { base, normalizers, log_factor }
    }

    /// Returns both terms, and leaves the gradient of their weighted sum in the student's logarithms in `scratch`.
    fn compare<T: Real>(
        &self,
        student_vector: &Merged<T>,
        teacher_vector: &Merged<T>,
        scratch: &mut Scratch<T>,
    ) -> [f64; 2] {
        let Pairing { matched, weights, used, .. } = self.pairing;
        let student = scratch
            .student
            .masses(student_vector.normalizers[student_vector.base], student_vector.log_factor);
        let teacher = scratch
            .teacher
            .masses(teacher_vector.normalizers[teacher_vector.base], teacher_vector.log_factor);
        let (student, teacher) = (student.split_at(matched), teacher.split_at(matched));
        let gradient = resized(&mut scratch.gradient, used[0]).split_at_mut(matched);
        let mut terms = [divergence(self.beta, student.0, teacher.0, gradient.0), 0.0];
        if used != [matched; 2] {
            terms[1] = scratch.sorted_l1.distance(student.1, teacher.1, gradient.1);
        }
        for (part, weight) in [(gradient.0, weights[0]), (gradient.1, weights[1])] {
            if weight != 1.0 {
                part.iter_mut().for_each(|entry| *entry = *entry * T::of(weight));
            }
        }
        terms
    }
}

fn add_unpermuted<T: Real>(row: &mut [T], values: &[T], order: Option<&[u32]>) {
    match order {
        Some(order) => {
            for (&id, &value) in order.iter().zip(values) {
                row[id as usize] = row[id as usize] + value;
            }
        }
        None => row.iter_mut().zip(values).for_each(|(entry, &value)| *entry = *entry + value),
    }
}
