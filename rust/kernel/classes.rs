//! Which atoms a `prefix` term tells apart, and which it pools or drops.
//!
//! A term singles out a few atoms: the realised ones, those that a branch goes on with, and
//! those that a side has no token for. All the others are the *bulk*, which is one entry here.

use super::first_atoms::Layout;
use crate::atoms::REST;
use crate::walk::Term;

/// The class of the bulk where both sides are between tokens. It is then compared atom by atom.
pub const BULK: u32 = 0;
const LEFT_OVER: u32 = 1;
pub const REALISED: u32 = 2;

/// In `marks`, above one bit for each side that can go on with the atom.
const SINGLED_OUT: u32 = 4;

#[derive(Default)]
pub struct Classes {
    /// For each atom, first its flags and then its class. Zero outside a call.
    marks: Vec<u32>,
    /// The atoms outside the bulk.
    pub atoms: Vec<u32>,
    /// The one atom of each class after [`REALISED`].
    pub sole_atoms: Vec<u32>,
    /// Each side's classes: the bulk's and those of `atoms` if it has a following row, then its branches'.
    pub of_entries: [Vec<u32>; 2],
    pub count: usize,
    /// For each side, the classes in which it gets no mass: the student has no token, or it has none.
    pub empty: [Vec<usize>; 2],
    /// The classes for which only the student has a token.
    pub student_only: Vec<usize>,
    occupied: Vec<u8>,
}

impl Classes {
    /// The atoms in `realised` share the class [`REALISED`].
    pub fn assign(&mut self, layout: &Layout, term: &Term, realised: &[u32]) {
        let atom_count = layout.positions.len();
        let branches = |side: usize| term.sides[side].branches.iter().map(|branch| &branch.atom);
        self.marks.resize(atom_count, 0);
        self.atoms.clear();
        let flagged = |side| branches(side).map(move |atom| (atom, 1 << side));
        let always = layout.lacking.iter().chain(realised).map(|atom| (atom, 0));
        // A side in mid-token goes first, so that the other's branches leave the classes' order alone.
        let first = usize::from(term.sides[0].following.is_some());
        always.chain(flagged(first)).chain(flagged(1 - first)).for_each(|(&atom, flag)| {
            let mark = &mut self.marks[atom as usize];
            if *mark == 0 {
                self.atoms.push(atom);
            }
            *mark |= SINGLED_OUT | flag;
        });

        let in_mid_token = |side: usize| u32::from(term.sides[side].following.is_none()) << side;
        let needed = in_mid_token(0) | in_mid_token(1);
        self.sole_atoms.clear();
        for &atom in &self.atoms {
            let mark = &mut self.marks[atom as usize];
            *mark = if realised.contains(&atom) {
                REALISED
            } else if atom == REST || *mark & needed != needed {
                LEFT_OVER
            } else {
                self.sole_atoms.push(atom);
                REALISED + self.sole_atoms.len() as u32
            };
        }
        self.count = REALISED as usize + 1 + self.sole_atoms.len();

        self.occupied.clear();
        self.occupied.resize(self.count, 0);
        for (side, classes) in self.of_entries.iter_mut().enumerate() {
            classes.clear();
            let mut add = |class: u32, has_token: bool| {
                self.occupied[class as usize] |= u8::from(has_token) << side;
                classes.push(class);
            };
            let class_of = |&atom: &u32| self.marks[atom as usize];
            if term.sides[side].following.is_some() {
                add(if needed == 0 { BULK } else { LEFT_OVER }, self.atoms.len() < atom_count);
                self.atoms
                    .iter()
                    .for_each(|atom| add(class_of(atom), layout.begins_token(side, *atom)));
            }
            let of_row = classes.len();
            classes.extend(branches(side).map(class_of));
            classes[of_row..].iter().for_each(|&class| self.occupied[class as usize] |= 1 << side);
        }
        let select = |classes: &mut Vec<usize>, wanted: fn(u8) -> bool| {
            classes.clear();
            classes.extend((0..self.count).filter(|&class| wanted(self.occupied[class])));
        };
        select(&mut self.empty[0], |sides| sides & 0b01 == 0);
        select(&mut self.empty[1], |sides| sides != 0b11);
        select(&mut self.student_only, |sides| sides == 0b01);
        self.atoms.iter().for_each(|&atom| self.marks[atom as usize] = 0);
    }
}
