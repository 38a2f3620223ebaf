//! Sums a row of logits by first atom.
//!
//! Most atoms begin one token a side, and only need copying. The others come first, and are pooled.

use super::pool::{LOG_ZERO, Pool};
use super::real::{Real, max};
use crate::atoms::Atoms;

/// An order of the atoms that both sides share.
pub struct Layout {
    /// Where each atom stands.
    pub positions: Vec<u32>,
    /// The atoms that begin no token on some side.
    pub lacking: Vec<u32>,
    pub sides: [Sources; 2],
}

/// The ids that one side's atoms are summed from.
pub struct Sources {
    pooled_atoms: usize,
    pooled_ids: Vec<u32>,
    pooled_positions: Vec<u32>,
    /// The only id of each later atom.
    sole_ids: Vec<u32>,
    /// The positions of the atoms that begin no token.
    absent: Vec<usize>,
}

impl Layout {
    pub fn new(atoms: &Atoms) -> Self {
        let counts = atoms.tables.each_ref().map(|table| {
            let mut counts = vec![0u32; atoms.classes];
            table.first_atoms.iter().for_each(|&atom| counts[atom as usize] += 1);
            counts
        });
        let (sole, pooled): (Vec<usize>, Vec<usize>) =
            (0..atoms.classes).partition(|&atom| counts.iter().all(|side| side[atom] == 1));
        let mut positions = vec![0; atoms.classes];
        pooled.iter().chain(&sole).zip(0..).for_each(|(&atom, index)| positions[atom] = index);

        let sides = [0, 1].map(|side| {
            let mut sources = Sources {
                pooled_atoms: pooled.len(),
                pooled_ids: Vec::new(),
                pooled_positions: Vec::new(),
                sole_ids: vec![0; sole.len()],
                absent: (0..pooled.len()).filter(|&at| counts[side][pooled[at]] == 0).collect(),
            };
            for (&atom, id) in atoms.tables[side].first_atoms.iter().zip(0..) {
                let position = positions[atom as usize];
                match (position as usize).checked_sub(pooled.len()) {
                    Some(index) => sources.sole_ids[index] = id,
                    None => {
                        sources.pooled_ids.push(id);
                        sources.pooled_positions.push(position);
                    }
                }
            }
            sources
        });
        let is_lacking = |&atom: &u32| counts.iter().any(|side| side[atom as usize] == 0);
        Self { positions, lacking: (0..atoms.classes as u32).filter(is_lacking).collect(), sides }
    }

    pub fn begins_token(&self, side: usize, atom: u32) -> bool {
        !self.sides[side].absent.contains(&(self.positions[atom as usize] as usize))
    }
}

impl Sources {
    /// Writes the logarithm of each atom's mass, up to a constant, in the layout's order.
    pub fn forward<T: Real>(&self, row: &[T], temperature: f64, pool: &mut Pool<T>, out: &mut [T]) {
        let (peak, inverse_temperature) = (max(row), T::of(temperature.recip()));
        let tempered = |&id: &u32| {
            let log = (row[id as usize] - peak) * inverse_temperature;
            if log < T::of(LOG_ZERO) { T::of(LOG_ZERO) } else { log }
        };
        let (pooled, sole) = out.split_at_mut(self.pooled_atoms);
        sole.iter_mut().zip(&self.sole_ids).for_each(|(log, id)| *log = tempered(id));
        pool.logs.clear();
        pool.logs.extend(self.pooled_ids.iter().map(tempered));
        pool.forward(&self.pooled_positions, &self.absent, pooled);
    }

    /// Adds to `row` the gradient that `gradient`, in the atoms' logarithms, gives its tempered logits.
    pub fn backward<T: Real>(&self, gradient: &mut [T], pool: &mut Pool<T>, row: &mut [T]) {
        let (pooled, sole) = gradient.split_at_mut(self.pooled_atoms);
        let members = pool.backward(&self.pooled_positions, pooled);
        for (ids, slopes) in [(&self.pooled_ids, members), (&self.sole_ids, sole)] {
            for (&id, &slope) in ids.iter().zip(&*slopes) {
                row[id as usize] = row[id as usize] + slope;
            }
        }
    }
}
