//! Which atoms a `prefix` term tells apart, and which it pools or drops.

use crate::atoms::{Atoms, REST};
use crate::walk::Term;

/// The classes of a term in which a side is in mid-token start with these two.
const LEFT_OVER: u32 = 0;
const REALISED: u32 = 1;

#[derive(Default)]
pub struct Classes {
    /// In mid-token, the class of each atom. [`LEFT_OVER`] outside a call.
    slots: Vec<u32>,
    occupied: [Vec<bool>; 2],
    pub count: usize,
    /// The classes for which one side has no token.
    pub dropped: Vec<usize>,
}

impl Classes {
    /// Writes each side's classes: one for every id of its following row, then one for each of
    /// `branches`, the next atoms of its latest token.
    pub fn assign(
        &mut self,
        atoms: &Atoms,
        term: &Term,
        branches: [&[u32]; 2],
        out: [&mut Vec<u32>; 2],
    ) {
        let realised = term.sides.map(|side| side.atom);
        let kept = self.keep_shared_branches(atoms, term, branches);
        for (side, classes) in out.into_iter().enumerate() {
            let table = &atoms.tables[side];
            let row =
                if term.sides[side].following.is_some() { &table.first_atoms[..] } else { &[] };
            let occupied = &mut self.occupied[side];
            classes.clear();
            occupied.clear();
            let unmarked = if kept.is_some() {
                classes.extend(
                    row.iter().chain(branches[side]).map(|&atom| self.slots[atom as usize]),
                );
                occupied.resize(self.count, false);
                &classes[..]
            } else {
                let pooled = |&atom: &u32| if atom == realised[1] { realised[0] } else { atom };
                classes.extend(row.iter().map(pooled));
                classes.extend(branches[side].iter().map(pooled));
                occupied.extend(&table.begins_token);
                occupied[realised[1] as usize] = false;
                occupied[realised[0] as usize] = true;
                &classes[row.len()..]
            };
            unmarked.iter().for_each(|&class| occupied[class as usize] = true);
        }
        kept.into_iter().flatten().for_each(|atom| self.slots[atom as usize] = LEFT_OVER);

        self.dropped.clear();
        let blocks = self.occupied[0].chunks(64).zip(self.occupied[1].chunks(64));
        for (block, (ours, theirs)) in blocks.enumerate() {
            if !ours.iter().zip(theirs).fold(true, |all, (a, b)| all & a & b) {
                let missing = (0..ours.len()).filter(|&index| !(ours[index] && theirs[index]));
                self.dropped.extend(missing.map(|index| block * 64 + index));
            }
        }
    }

    /// In mid-token, gives a slot to each atom that both sides can go on with, and returns them.
    fn keep_shared_branches(
        &mut self,
        atoms: &Atoms,
        term: &Term,
        branches: [&[u32]; 2],
    ) -> Option<Vec<u32>> {
        self.count = atoms.classes;
        let inside = term.sides.iter().position(|side| side.following.is_none())?;
        let other = &term.sides[1 - inside];
        self.slots.resize(atoms.classes, LEFT_OVER);
        let mut kept = Vec::from(term.sides.map(|side| side.atom));
        kept.iter().for_each(|&atom| self.slots[atom as usize] = REALISED);
        self.count = 2;
        for &atom in branches[inside] {
            let is_new = atom != REST && self.slots[atom as usize] == LEFT_OVER;
            if is_new
                && (other.following.is_some()
                    || other.latest.is_some_and(|latest| latest.goes_on_with(atom)))
            {
                self.slots[atom as usize] = self.count as u32;
                self.count += 1;
                kept.push(atom);
            }
        }
        Some(kept)
    }
}
